#include "base/cuda/driver.h"

#include <dlfcn.h>
#include <errno.h>
#include <string.h>

#include "base/util.h"

void *cuda_find(const struct cuda *cuda, const char *name, int version)
{
    /* An unknown name is success with NULL; a version beyond the driver's is an error. */
    void *function = NULL;
    CUresult result =
        cuda->cuGetProcAddress(name, &function, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, NULL);
    return result == CUDA_SUCCESS ? function : NULL;
}

int cuda_load(struct cuda *cuda, bool only_if_loaded, struct error *error)
{
    /* Never closed: the driver has threads of its own. */
    void *library = dlopen("libcuda.so.1", RTLD_NOW | (only_if_loaded ? RTLD_NOLOAD : 0));
    if (!library)
        return FAIL(error, ENOENT, "the CUDA driver, libcuda.so.1, cannot be loaded");
    cuda->cuGetProcAddress = dlsym(library, "cuGetProcAddress_v2");
    if (!cuda->cuGetProcAddress)
        return FAIL(error, ENOTSUP, "the CUDA driver is older than 12.0; upgrade it");
    const struct {
        const char *name;
        int version;
        void *field;
    } calls[] = {
#define X(name, version) {#name, version, &cuda->name},
        CUDA_CALLS(X)
#undef X
    };
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        void *function = cuda_find(cuda, calls[i].name, calls[i].version);
        if (!function)
            return FAIL(error, ENOTSUP, "the CUDA driver lacks %s", calls[i].name);
        memcpy(calls[i].field, &function, sizeof function);
    }
    cuda->cuMemcpyBatchAsync = cuda_find(cuda, "cuMemcpyBatchAsync", 12080);
    return 0;
}

const char *cuda_error_name(const struct cuda *cuda, CUresult result)
{
    const char *name = NULL;
    return cuda->cuGetErrorName(result, &name) == CUDA_SUCCESS && name ? name : "an unknown error";
}

int cuda_check(const struct cuda *cuda, CUresult result, const char *call, struct error *error)
{
    if (result == CUDA_SUCCESS)
        return 0;
    return FAIL(error, EIO, "%s gave %s (%d)", call, cuda_error_name(cuda, result), (int)result);
}

int cuda_enter(const struct cuda *cuda, CUcontext context, CUstreamCaptureMode *saved,
               struct error *error)
{
    int code = CUDA_TRY(cuda, error, cuCtxPushCurrent, context);
    *saved = CU_STREAM_CAPTURE_MODE_RELAXED;
    if (code == 0)
        cuda->cuThreadExchangeStreamCaptureMode(saved);
    return code;
}

void cuda_leave(const struct cuda *cuda, CUstreamCaptureMode saved)
{
    CUcontext left;
    cuda->cuThreadExchangeStreamCaptureMode(&saved);
    cuda->cuCtxPopCurrent(&left);
}
