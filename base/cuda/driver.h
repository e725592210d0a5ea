/*
 * The CUDA driver, loaded at run time. Each call is asked for at the version whose signature we
 * use, so one binary serves 12.x and 13.x drivers. A loaded table is constant; any thread uses it.
 */
#pragma once

#include <cudaTypedefs.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

#define CUDA_CALLS(X)                                                                              \
    X(cuInit, 2000)                                                                                \
    X(cuGetErrorName, 6000)                                                                        \
    X(cuDeviceGetCount, 2000)                                                                      \
    X(cuDeviceGet, 2000)                                                                           \
    X(cuDeviceGetUuid, 11040)                                                                      \
    X(cuDeviceGetName, 2000)                                                                       \
    X(cuDeviceGetPCIBusId, 4010)                                                                   \
    X(cuDeviceGetAttribute, 2000)                                                                  \
    X(cuDevicePrimaryCtxRetain, 7000)                                                              \
    X(cuDevicePrimaryCtxRelease, 11000)                                                            \
    X(cuCtxPushCurrent, 4000)                                                                      \
    X(cuCtxPopCurrent, 4000)                                                                       \
    X(cuThreadExchangeStreamCaptureMode, 10010)                                                    \
    X(cuPointerGetAttributes, 7000)                                                                \
    X(cuMemGetInfo, 3020)                                                                          \
    X(cuMemAlloc, 3020)                                                                            \
    X(cuMemFree, 3020)                                                                             \
    X(cuMemGetAddressRange, 3020)                                                                  \
    X(cuIpcGetMemHandle, 4010)                                                                     \
    X(cuIpcOpenMemHandle, 11000)                                                                   \
    X(cuIpcCloseMemHandle, 4010)                                                                   \
    X(cuMemRetainAllocationHandle, 11000)                                                          \
    X(cuMemExportToShareableHandle, 10020)                                                         \
    X(cuMemImportFromShareableHandle, 10020)                                                       \
    X(cuMemRelease, 10020)                                                                         \
    X(cuMemAddressReserve, 10020)                                                                  \
    X(cuMemAddressFree, 10020)                                                                     \
    X(cuMemMap, 10020)                                                                             \
    X(cuMemUnmap, 10020)                                                                           \
    X(cuMemSetAccess, 10020)                                                                       \
    X(cuMemHostRegister, 6050)                                                                     \
    X(cuMemHostUnregister, 4000)                                                                   \
    X(cuStreamCreate, 2000)                                                                        \
    X(cuStreamDestroy, 4000)                                                                       \
    X(cuStreamIsCapturing, 10000)                                                                  \
    X(cuEventCreate, 2000)                                                                         \
    X(cuEventDestroy, 4000)                                                                        \
    X(cuEventRecord, 2000)                                                                         \
    X(cuEventQuery, 2000)                                                                          \
    X(cuEventSynchronize, 2000)                                                                    \
    X(cuMemcpyHtoDAsync, 3020)                                                                     \
    X(cuMemcpyDtoHAsync, 3020)                                                                     \
    X(cuMemcpy2DAsync, 3020)

/* Waiting on such an event sleeps, where the default would spin. */
#define CUDA_EVENT_FLAGS (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING)

struct cuda {
#define X(name, version) PFN_##name##_v##version name;
    CUDA_CALLS(X)
#undef X
    PFN_cuMemcpyBatchAsync_v12080 cuMemcpyBatchAsync; /* NULL before 12.8 */
    PFN_cuGetProcAddress_v12000 cuGetProcAddress;
};

/* With `only_if_loaded`, gives -ENOENT unless the process has loaded the driver itself. */
int cuda_load(struct cuda *cuda, bool only_if_loaded, struct error *error);

/* NULL if the driver lacks it. */
void *cuda_find(const struct cuda *cuda, const char *name, int version);

const char *cuda_error_name(const struct cuda *cuda, CUresult result);

/* 0, or -EIO with the call's name and the driver's word for what went wrong. */
int cuda_check(const struct cuda *cuda, CUresult result, const char *call, struct error *error);

#define CUDA_TRY(cuda, error, name, ...) cuda_check(cuda, (cuda)->name(__VA_ARGS__), #name, error)

/*
 * Makes the context current, and keeps this thread's calls from breaking a graph capture that
 * another thread has under way. cuda_leave() puts back both as they were.
 */
int cuda_enter(const struct cuda *cuda, CUcontext context, CUstreamCaptureMode *saved,
               struct error *error);
void cuda_leave(const struct cuda *cuda, CUstreamCaptureMode saved);
