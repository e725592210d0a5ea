/* Start-up, devices, contexts, planted faults, and finding calls by name. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/util.h"
#include "tests/cuda/stand_in.h"

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
CUresult sticky_error;

static _Atomic bool initialised;
static struct CUctx_st contexts[DEVICE_COUNT] = {{0}, {1}};
static _Thread_local CUcontext context_stack[256];
static _Thread_local unsigned context_depth;
static _Thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

long setting(const char *name, long fallback)
{
    const char *text = getenv(name);
    return text ? strtol(text, NULL, 10) : fallback;
}

int open_in_faults(const char *name, int flags)
{
    char path[512];
    const char *folder = getenv("STAND_IN_FAULTS");
    snprintf(path, sizeof path, "%s/%.*s", folder ? folder : "", (int)strcspn(name, "_"), name);
    return folder ? open(path, flags | O_CLOEXEC, 0600) : -1;
}

CUresult meet_fault(const char *name)
{
    for (int fd; (fd = open_in_faults(name, O_RDONLY)) >= 0; clock_sleep(MILLISECOND)) {
        char text[16] = "";
        bool blocks = read(fd, text, sizeof text - 1) <= 0 || strcmp(text, "block") == 0;
        close(fd);
        if (strncmp(text, "slow ", 5) == 0) {
            clock_sleep(strtol(text + 5, NULL, 10) * MILLISECOND);
            break;
        }
        if (!blocks)
            return (CUresult)strtol(text, NULL, 10);
    }
    return CUDA_SUCCESS;
}

void log_call(const char *name)
{
    int log = open_in_faults("calls", O_WRONLY | O_CREAT | O_APPEND);
    if (log >= 0) {
        dprintf(log, "%.*s\n", (int)strcspn(name, "_"), name);
        close(log);
    }
}

CUresult admit(const char *name, bool needs_context)
{
    log_call(name);
    if (!initialised)
        return CUDA_ERROR_NOT_INITIALIZED;
    if (needs_context && !current_context())
        return CUDA_ERROR_INVALID_CONTEXT;
    CUresult planted = meet_fault(name);
    pthread_mutex_lock(&lock);
    return unlock_with(needs_context && sticky_error ? sticky_error : planted);
}

CUresult cuInit(unsigned flags)
{
    CUresult result = flags ? CUDA_ERROR_INVALID_VALUE : meet_fault("cuInit");
    initialised |= result == CUDA_SUCCESS;
    return admit("cuInit", false) == CUDA_SUCCESS ? CUDA_SUCCESS : result;
}

CUresult cuGetErrorName(CUresult error, const char **name)
{
    switch (error) {
#define NAME(code)                                                                                 \
    case code:                                                                                     \
        *name = #code;                                                                             \
        return CUDA_SUCCESS;
        NAME(CUDA_SUCCESS)
        NAME(CUDA_ERROR_INVALID_VALUE)
        NAME(CUDA_ERROR_NOT_INITIALIZED)
        NAME(CUDA_ERROR_STUB_LIBRARY)
        NAME(CUDA_ERROR_DEVICE_UNAVAILABLE)
        NAME(CUDA_ERROR_NO_DEVICE)
        NAME(CUDA_ERROR_INVALID_DEVICE)
        NAME(CUDA_ERROR_MAP_FAILED)
        NAME(CUDA_ERROR_INVALID_HANDLE)
        NAME(CUDA_ERROR_NOT_FOUND)
        NAME(CUDA_ERROR_NOT_READY)
        NAME(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)
        NAME(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED)
        NAME(CUDA_ERROR_NOT_PERMITTED)
        NAME(CUDA_ERROR_NOT_SUPPORTED)
        NAME(CUDA_ERROR_ILLEGAL_STATE)
        NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        NAME(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
        NAME(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
        NAME(CUDA_ERROR_OUT_OF_MEMORY)
        NAME(CUDA_ERROR_INVALID_CONTEXT)
        NAME(CUDA_ERROR_ILLEGAL_ADDRESS)
    default:
        *name = NULL;
        return CUDA_ERROR_INVALID_VALUE;
    }
}

/* ---- Devices, which CUDA_VISIBLE_DEVICES hides and reorders ---- */

static const char *visible(void)
{
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    return list ? list : "0,1";
}

int device_of(int ordinal)
{
    return ordinal >= 0 && 2 * (size_t)ordinal < strlen(visible()) ? visible()[2 * ordinal] - '0'
                                                                   : -1;
}

int ordinal_of(int device)
{
    const char *at = strchr(visible(), '0' + device);
    return at ? (int)(at - visible()) / 2 : -1;
}

CUresult cuDeviceGetCount(int *count)
{
    ENTER(false);
    *count = (int)(strlen(visible()) + 1) / 2;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    ENTER(false);
    *device = ordinal;
    return device_of(ordinal) < 0 ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}

#undef cuDeviceGetUuid
CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device); // NOLINT: cuda.h 12 and 13 differ here
CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device)
{
    ENTER(false);
    memset(uuid, 0xa0 + device_of(device), sizeof *uuid);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int capacity, CUdevice device)
{
    snprintf(name, (size_t)capacity, "stand-in %d", device_of(device));
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *id, int capacity, CUdevice device)
{
    snprintf(id, (size_t)capacity, "FFFF:F%d:00.0", device_of(device));
    return CUDA_SUCCESS;
}

bool host_pointers_work(void)
{
    return setting("STAND_IN_HOST_POINTERS", 1);
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    ENTER(false);
    if (attribute == CU_DEVICE_ATTRIBUTE_MAX_PITCH)
        *value = MAX_PITCH;
    else if (attribute == CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM)
        *value = host_pointers_work();
    else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        *value = (int)setting("STAND_IN_CAPABILITY", 9);
    else if (attribute > 0 && attribute < CU_DEVICE_ATTRIBUTE_MAX)
        *value = attribute == CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING ||
                 attribute == CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED ||
                 attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED ||
                 attribute == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED;
    else
        return CUDA_ERROR_INVALID_VALUE;
    return device_of(device) < 0 ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}

/* ---- Contexts ---- */

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    ENTER(false);
    if (device_of(device) < 0)
        return CUDA_ERROR_INVALID_DEVICE;
    CUcontext primary = &contexts[device_of(device)];
    pthread_mutex_lock(&lock);
    if (primary->retains == 0 && !budget_charge(primary->device, CONTEXT_BYTES))
        return unlock_with(CUDA_ERROR_OUT_OF_MEMORY);
    primary->retains++;
    *context = primary;
    return unlock_with(CUDA_SUCCESS);
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device)
{
    if (device_of(device) < 0)
        return CUDA_ERROR_INVALID_DEVICE;
    CUcontext primary = &contexts[device_of(device)];
    pthread_mutex_lock(&lock);
    if (primary->retains == 0)
        return unlock_with(CUDA_ERROR_INVALID_CONTEXT);
    if (--primary->retains == 0)
        budget_charge(primary->device, -CONTEXT_BYTES);
    return unlock_with(CUDA_SUCCESS);
}

CUcontext current_context(void)
{
    return context_depth ? context_stack[context_depth - 1] : NULL;
}

CUresult cuCtxPushCurrent(CUcontext context)
{
    if (!context || context_depth == COUNT_OF(context_stack))
        return CUDA_ERROR_INVALID_CONTEXT;
    context_stack[context_depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context)
{
    if (context)
        *context = current_context();
    if (context_depth == 0)
        return CUDA_ERROR_INVALID_CONTEXT;
    context_depth--;
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    CUstreamCaptureMode previous = capture_mode;
    capture_mode = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}

bool is_relaxed(void)
{
    return capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED;
}

/* ---- Finding calls. No version is given a form that is newer than itself. ---- */

static void *exported(const char *name, int version)
{
    static const struct {
        const char *name;
        int since;
    } second_forms[] = {
        {"cuDeviceGetUuid", 11040},     {"cuDevicePrimaryCtxRelease", 11000},
        {"cuCtxPushCurrent", 4000},     {"cuCtxPopCurrent", 4000},
        {"cuMemAlloc", 3020},           {"cuMemFree", 3020},
        {"cuMemGetAddressRange", 3020}, {"cuIpcOpenMemHandle", 11000},
        {"cuMemHostRegister", 6050},    {"cuStreamDestroy", 4000},
        {"cuEventDestroy", 4000},       {"cuMemcpyHtoDAsync", 3020},
        {"cuMemcpyDtoHAsync", 3020},    {"cuMemcpy2DAsync", 3020},
        {"cuMemGetInfo", 3020},         {"cuMemcpyHtoD", 3020},
        {"cuMemcpyDtoH", 3020},         {"cuStreamBeginCapture", 10010},
    };
    char symbol[96];
    snprintf(symbol, sizeof symbol, "%s", name);
    for (size_t i = 0; i < COUNT_OF(second_forms); i++) {
        if (strcmp(name, second_forms[i].name) == 0 && version >= second_forms[i].since)
            snprintf(symbol, sizeof symbol, "%s_v2", name);
    }
    return dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), symbol);
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status)
{
    (void)flags;
    if (version > setting("STAND_IN_VERSION", 13000))
        return CUDA_ERROR_INVALID_VALUE;
    bool is_batch = strcmp(name, "cuMemcpyBatchAsync") == 0;
    if (is_batch && version >= 13000)
        *function = batch_copy_13000;
    else if (is_batch)
        *function = version >= 12080 ? batch_copy_12080 : NULL;
    else
        *function = exported(name, version);
    if (status)
        *status = *function  ? CU_GET_PROC_ADDRESS_SUCCESS
                  : is_batch ? CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT
                             : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}
