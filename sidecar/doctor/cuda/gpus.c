/* On each GPU one process exports memory, as an engine does, and this one copies it out. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/cuda/driver.h"
#include "base/mapping.h"
#include "sidecar/doctor/checks.h"

#define TRIAL_BYTES HUGE_PAGE_BYTES
#define HOST_PID_NAMESPACE 0xeffffffcU /* the inode that the kernel fixes for it */

struct exported {
    int code;
    struct error error;
    CUipcMemHandle handle;
};

struct trial {
    struct cuda cuda;
    unsigned char *pinned;
    CUstream stream;
    CUevent event;
};

static int start_driver(struct trial *trial, int *count, struct error *error)
{
    const struct cuda *cuda = &trial->cuda;
    int code = cuda_load(&trial->cuda, false, error);
    if (code != 0 || (code = CUDA_TRY(cuda, error, cuInit, 0)) != 0)
        return code;
    return CUDA_TRY(cuda, error, cuDeviceGetCount, count);
}

static int enter_gpu(struct trial *trial, int ordinal, struct error *error)
{
    const struct cuda *cuda = &trial->cuda;
    CUdevice device;
    CUcontext context;
    int fd = mapping_create_sealed("doctor", TRIAL_BYTES, 0, error);
    if (fd < 0 || !(trial->pinned = mapping_share(fd, 0, TRIAL_BYTES)))
        return FAIL_MEMORY(error);
    return CUDA_TRY(cuda, error, cuDeviceGet, &device, ordinal) ||
           CUDA_TRY(cuda, error, cuDevicePrimaryCtxRetain, &context, device) ||
           CUDA_TRY(cuda, error, cuCtxPushCurrent, context) ||
           CUDA_TRY(cuda, error, cuMemHostRegister, trial->pinned, TRIAL_BYTES,
                    CU_MEMHOSTREGISTER_PORTABLE) ||
           CUDA_TRY(cuda, error, cuStreamCreate, &trial->stream, CU_STREAM_NON_BLOCKING) ||
           CUDA_TRY(cuda, error, cuEventCreate, &trial->event, CUDA_EVENT_FLAGS);
}

static int await_copy(const struct trial *trial, struct error *error)
{
    return CUDA_TRY(&trial->cuda, error, cuEventRecord, trial->event, trial->stream) ||
           CUDA_TRY(&trial->cuda, error, cuEventSynchronize, trial->event);
}

static unsigned char pattern(size_t at, int ordinal)
{
    return (unsigned char)mix64(at + (size_t)ordinal);
}

static int export_pattern(struct trial *trial, int ordinal, CUipcMemHandle *handle,
                          struct error *error)
{
    const struct cuda *cuda = &trial->cuda;
    PFN_cuMemAlloc_v3020 allocate = cuda_find(cuda, "cuMemAlloc", 3020);
    CUdeviceptr memory;
    if (!allocate)
        return FAIL(error, ENOTSUP, "the CUDA driver lacks cuMemAlloc");
    if (enter_gpu(trial, ordinal, error) ||
        cuda_check(cuda, allocate(&memory, TRIAL_BYTES), "cuMemAlloc", error))
        return -EIO;
    for (size_t at = 0; at < TRIAL_BYTES; at++)
        trial->pinned[at] = pattern(at, ordinal);
    return CUDA_TRY(cuda, error, cuMemcpyHtoDAsync, memory, trial->pinned, TRIAL_BYTES,
                    trial->stream) ||
           await_copy(trial, error) || CUDA_TRY(cuda, error, cuIpcGetMemHandle, handle, memory);
}

/* Exports memory on each GPU whose number it is sent, and keeps it until the socket closes. */
__attribute__((noreturn)) static void play_engine(int fd)
{
    struct trial trial;
    struct exported start = {0};
    int count, ordinal;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    start.code = start_driver(&trial, &count, &start.error);
    while (read(fd, &ordinal, sizeof ordinal) == sizeof ordinal) {
        struct exported exported = start;
        if (exported.code == 0)
            exported.code = export_pattern(&trial, ordinal, &exported.handle, &exported.error);
        if (write(fd, &exported, sizeof exported) < 0)
            break;
    }
    _exit(0);
}

static int import_pattern(struct trial *trial, int ordinal, int engine_fd, struct error *error)
{
    const struct cuda *cuda = &trial->cuda;
    struct exported exported;
    CUdeviceptr memory;
    if (write(engine_fd, &ordinal, sizeof ordinal) < 0 ||
        read(engine_fd, &exported, sizeof exported) != sizeof exported)
        return FAIL(error, EIO, "the exporting process died");
    if (exported.code != 0)
        return FAIL(error, EIO, "exporting: %s", exported.error.text);
    if (enter_gpu(trial, ordinal, error) ||
        CUDA_TRY(cuda, error, cuIpcOpenMemHandle, &memory, exported.handle,
                 CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) ||
        CUDA_TRY(cuda, error, cuMemcpyDtoHAsync, trial->pinned, memory, TRIAL_BYTES,
                 trial->stream) ||
        await_copy(trial, error) || CUDA_TRY(cuda, error, cuIpcCloseMemHandle, memory))
        return FAIL(error, EIO, "importing: %s", error->text);
    for (size_t at = 0; at < TRIAL_BYTES; at++) {
        if (trial->pinned[at] != pattern(at, ordinal))
            return FAIL(error, EIO, "byte %zu of the imported memory is wrong", at);
    }
    return 0;
}

static void try_gpu(struct trial *trial, int ordinal, int engine_fd)
{
    char subject[24], name[128] = "";
    struct error error;
    CUdevice device;
    snprintf(subject, sizeof subject, "GPU %d", ordinal);
    if (trial->cuda.cuDeviceGet(&device, ordinal) == CUDA_SUCCESS)
        trial->cuda.cuDeviceGetName(name, sizeof name, device);
    if (import_pattern(trial, ordinal, engine_fd, &error) == 0)
        doctor_note(subject, VERDICT_OK, NULL, "%s: another process's memory was copied", name);
    else
        doctor_note(subject, VERDICT_FAILED,
                    "set its compute mode to default (nvidia-smi -c 0), and leave 600MiB of it "
                    "free for kvringd and as much for this check",
                    "%s: %s", name, error.text);
}

void check_gpus(const struct doctor_config *config)
{
    (void)config;
    struct trial trial;
    struct error error;
    struct stat pids;
    int fds[2] = {-1, -1}, count = 0;
    /* Before the driver starts, which does not survive a fork. */
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, fds) == 0 && fork() == 0) {
        close(fds[0]);
        play_engine(fds[1]);
    }
    close(fds[1]);
    int code = start_driver(&trial, &count, &error);
    bool has_gpu = access("/dev/nvidiactl", F_OK) == 0;
    if (code != 0 || count == 0)
        doctor_note("GPU", has_gpu ? VERDICT_FAILED : VERDICT_SKIPPED,
                    has_gpu ? "install a 12.x or 13.x driver; a container needs NVIDIA's runtime"
                            : NULL,
                    "%s", code ? error.text : "the driver shows none");
    for (int ordinal = 0; ordinal < count; ordinal++)
        try_gpu(&trial, ordinal, fds[0]);
    if (count > 0 && stat("/proc/self/ns/pid", &pids) == 0 && pids.st_ino != HOST_PID_NAMESPACE)
        doctor_note("GPU", VERDICT_WARNING, "run kvringd with --pid host, or hostPID: true",
                    "in a PID namespace of its own, CUDA IPC fails with an engine of the same PID");
}
