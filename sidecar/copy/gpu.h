/*
 * The host's GPUs, as the rest of the sidecar sees them. cuda/ implements this, and no_cuda/ in a
 * build without cuda.h. Nothing touches the driver until an engine attaches GPU memory.
 */
#pragma once

#include <jansson.h>

#include "base/gpu_method.h"
#include "sidecar/copy/queue.h"
#include "sidecar/pool/pool.h"

#define EXIT_GPU_FAILURE 3

struct gpu_config {
    unsigned method;
    uint64_t timeout_ns;
};

struct gpus;

/* For the main thread. NULL if memory ran out. */
struct gpus *gpus_create(const struct gpu_config *config, struct pool *pool);

/* Every client has left. False if the driver is still pinning the pool after the timeout. */
bool gpus_stop(struct gpus *gpus, int64_t timeout_ns);

/* What a client's layout needs of its GPU. */
struct gpu_route {
    struct gpu *gpu;
    struct copy_queue *queues[COPY_DIRECTIONS];
    int numa_node;
};

/*
 * These block in the driver, so they are for a connection's thread. -ENXIO tells the client to
 * stage its memory instead.
 */
int gpu_open(struct gpus *gpus, const uint8_t *uuid, struct gpu_route *route, struct error *error);
int gpu_import(struct gpu *gpu, const struct attach_spec *spec, uint32_t number,
               const struct message *message, struct region *region, struct error *error);
void gpu_unimport(struct gpu *gpu, const struct attach_spec *spec, uint32_t number,
                  const struct region *region);

/*
 * How a mapped layout is to be copied. The first of its geometry on a GPU is timed, which takes
 * the connection's thread a moment. NULL if memory ran out.
 */
struct gpu_profile *gpu_profile_open(const struct layout *layout);
void gpu_profile_close(struct gpu_profile *profile);

/*
 * Describes each GPU in use. Appends what is wrong to `problems`, and what only makes copies slower
 * to `warnings`. Neither call blocks for long.
 */
json_t *gpus_report(struct gpus *gpus, json_t *problems, json_t *warnings);

/* A row for each GPU, geometry and kind of copy. */
json_t *gpus_report_copies(struct gpus *gpus);
