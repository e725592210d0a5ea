/* Loading the driver, and making a context on a GPU when its first engine attaches. */
#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/sysfs.h"
#include "base/thread.h"
#include "sidecar/copy/cuda/internal.h"

struct gpus *gpus_create(const struct gpu_config *config, struct pool *pool)
{
    struct gpus *gpus = malloc(sizeof *gpus);
    _Atomic bool *slab_pinned =
        calloc(divide_up(pool_bytes(pool), SLAB_BYTES), sizeof *slab_pinned);
    if (!gpus || !slab_pinned) {
        free(gpus);
        free((void *)slab_pinned);
        return NULL;
    }
    *gpus = (struct gpus){
        .config = *config,
        .pool = pool,
        .loading = PTHREAD_MUTEX_INITIALIZER,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
        .pinning = PTHREAD_MUTEX_INITIALIZER,
        .slab_pinned = slab_pinned,
    };
    TAILQ_INIT(&gpus->activities);
    return gpus;
}

/* The contexts and registrations go with the process. */
bool gpus_stop(struct gpus *gpus, int64_t timeout_ns)
{
    pthread_mutex_lock(&gpus->lock);
    gpus->stopping = true;
    pthread_cond_broadcast(&gpus->changed);
    pthread_mutex_unlock(&gpus->lock);
    if (gpus->has_pinner && !thread_join_within(gpus->pinner, timeout_ns))
        return false;
    if (gpus->has_watchdog)
        pthread_join(gpus->watchdog, NULL);
    for (uint32_t i = 0; i < gpus->count; i++) {
        if (!gpu_worker_stop(&gpus->all[i]->workers[COPY_LOAD], timeout_ns) ||
            !gpu_worker_stop(&gpus->all[i]->workers[COPY_SAVE], timeout_ns))
            return false;
        gpu_profiles_free(gpus->all[i]);
        free(gpus->all[i]);
    }
    free((void *)gpus->slab_pinned);
    free(gpus);
    return true;
}

static int load_driver(struct gpus *gpus, struct error *error)
{
    int code = 0;
    pthread_mutex_lock(&gpus->loading);
    gpus->loading_since_ns = clock_now_ns();
    if (!gpus->loaded && (code = cuda_load(&gpus->cuda, false, error)) == 0)
        code = CUDA_TRY(&gpus->cuda, error, cuInit, 0);
    gpus->loaded = code == 0;
    gpus->loading_since_ns = 0;
    pthread_mutex_unlock(&gpus->loading);
    return code;
}

static void write_label(char *label, const uint8_t *uuid)
{
    label = stpcpy(label, "GPU");
    for (unsigned i = 0; i < sizeof(CUuuid); i++)
        label += sprintf(label, "%s%02x", i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-" : "",
                         uuid[i]);
}

static int find_device(const struct cuda *cuda, const uint8_t *uuid, CUdevice *device,
                       struct error *error)
{
    int count;
    CUuuid found;
    if (CUDA_TRY(cuda, error, cuDeviceGetCount, &count))
        return -EIO;
    for (int ordinal = 0; ordinal < count; ordinal++) {
        if (CUDA_TRY(cuda, error, cuDeviceGet, device, ordinal) ||
            CUDA_TRY(cuda, error, cuDeviceGetUuid, &found, *device))
            return -EIO;
        if (memcmp(&found, uuid, sizeof found) == 0)
            return 0;
    }
    return FAIL(error, ENXIO, "it is not among the %d that kvringd can see; give kvringd every GPU",
                count);
}

static struct gpu *find_or_add(struct gpus *gpus, const uint8_t *uuid, CUdevice device)
{
    struct gpu *gpu = NULL;
    pthread_mutex_lock(&gpus->lock);
    for (uint32_t i = 0; i < gpus->count; i++)
        gpu = gpus->all[i]->handle == device ? gpus->all[i] : gpu;
    if (!gpu && gpus->count < MAX_GPUS && (gpu = calloc(1, sizeof *gpu))) {
        gpu->gpus = gpus;
        gpu->handle = device;
        write_label(gpu->label, uuid);
        TAILQ_INIT(&gpu->profiles);
        pthread_mutex_init(&gpu->opening, NULL);
        gpus->all[gpus->count++] = gpu;
    }
    pthread_mutex_unlock(&gpus->lock);
    return gpu;
}

static int numa_node_of(const struct gpu *gpu)
{
    char bus[32] = "";
    gpu->gpus->cuda.cuDeviceGetPCIBusId(bus, sizeof bus, gpu->handle);
    for (char *at = bus; *at; at++)
        *at = (char)tolower((unsigned char)*at);
    return (int)sysfs_number(-1, "/sys/bus/pci/devices/%s/numa_node", bus);
}

static int start_shared_threads(struct gpu *gpu, struct error *error)
{
    struct gpus *gpus = gpu->gpus;
    int code = 0;
    pthread_mutex_lock(&gpus->lock);
    if (!gpus->has_watchdog)
        code = thread_start(&gpus->watchdog, "gpu-watchdog", gpus_watchdog, gpus, error);
    gpus->has_watchdog = code == 0;
    if (code == 0 && !gpus->has_pinner) {
        code = thread_start(&gpus->pinner, "gpu-pinner", gpu_pinner, gpu, error);
        gpus->has_pinner = code == 0;
    }
    pthread_mutex_unlock(&gpus->lock);
    return code;
}

/* After a failure the next engine tries again, from where this one stopped. */
static int make_ready(struct gpu *gpu, struct error *error)
{
    const struct cuda *cuda = &gpu->gpus->cuda;
    CUstreamCaptureMode mode;
    if (!gpu->context &&
        CUDA_TRY(cuda, error, cuDevicePrimaryCtxRetain, &gpu->context, gpu->handle))
        return FAIL(
            error, EIO,
            "%s; kvringd needs some 600MiB of its memory, and a compute mode that is not exclusive",
            error->text);
    if (cuda_enter(cuda, gpu->context, &mode, error))
        return -EIO;
    pool_mark_devices(gpu->gpus->pool, true);
    cuda->cuDeviceGetName(gpu->name, sizeof gpu->name, gpu->handle);
    gpu->numa_node = numa_node_of(gpu);
    unsigned method = gpu->gpus->config.method;
    gpu->batch_obstacle = cuda_batch_obstacle(cuda, gpu->handle, method == GPU_COPY_BATCH);
    bool failed = CUDA_TRY(cuda, error, cuDeviceGetAttribute, &gpu->max_pitch,
                           CU_DEVICE_ATTRIBUTE_MAX_PITCH, gpu->handle) ||
                  gpu_pin_slab(gpu, 0, error) || gpu_worker_start(gpu, COPY_LOAD, error) ||
                  gpu_worker_start(gpu, COPY_SAVE, error) || start_shared_threads(gpu, error);
    cuda_leave(cuda, mode);
    if (failed)
        return -EIO;
    if (gpu->batch_obstacle && method <= GPU_COPY_BATCH)
        log_warning("%s makes no batched copies, since %s; %s", gpu->label, gpu->batch_obstacle,
                    method == GPU_COPY_BATCH ? "it uses 2d" : "it chooses between 2d and plain");
    log_info("%s (%s, NUMA node %d) is in use", gpu->label, gpu->name, gpu->numa_node);
    gpu->ready = true;
    return 0;
}

static int open_gpu(struct gpus *gpus, const uint8_t *uuid, struct gpu **opened,
                    struct error *error)
{
    CUdevice device;
    if (gpus->pinning_failed)
        return FAIL(error, ENXIO,
                    "part of its pool cannot be pinned; restart it with a smaller --pool-size");
    if (load_driver(gpus, error) || find_device(&gpus->cuda, uuid, &device, error))
        return -EIO;
    struct gpu *gpu = *opened = find_or_add(gpus, uuid, device);
    if (!gpu)
        return FAIL_MEMORY(error);
    struct activity activity = {gpu, "making a context"};
    activity_begin(&activity);
    pthread_mutex_lock(&gpu->opening);
    int code = gpu->ready ? 0 : make_ready(gpu, error);
    if (code != 0)
        gpu_note_error(gpu, error);
    pthread_mutex_unlock(&gpu->opening);
    activity_end(&activity);
    return code;
}

int gpu_open(struct gpus *gpus, const uint8_t *uuid, struct gpu_route *route, struct error *error)
{
    struct gpu *gpu;
    if (open_gpu(gpus, uuid, &gpu, error) != 0) {
        char label[sizeof gpu->label];
        write_label(label, uuid);
        return FAIL(error, ENXIO, "kvringd cannot use %s: %s", label, error->text);
    }
    *route = (struct gpu_route){gpu,
                                {[COPY_LOAD] = &gpu->workers[COPY_LOAD].queue,
                                 [COPY_SAVE] = &gpu->workers[COPY_SAVE].queue},
                                gpu->numa_node};
    return 0;
}
