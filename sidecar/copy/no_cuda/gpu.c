/* A build without cuda.h opens no GPU, so every client with one stages its memory. */
#include "sidecar/copy/gpu.h"

#include <errno.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"
// NOLINTBEGIN(misc-unused-parameters)

struct gpus *gpus_create(const struct gpu_config *config, struct pool *pool)
{
    static char nothing;
    return (struct gpus *)&nothing;
}

bool gpus_stop(struct gpus *gpus, int64_t timeout_ns)
{
    return true;
}

int gpu_open(struct gpus *gpus, const uint8_t *uuid, struct gpu_route *route, struct error *error)
{
    return FAIL(error, ENXIO, "kvringd was built without cuda.h");
}

int gpu_import(struct gpu *gpu, const struct attach_spec *spec, uint32_t number,
               const struct message *message, struct region *region, struct error *error)
{
    return -ENXIO;
}

void gpu_unimport(struct gpu *gpu, const struct attach_spec *spec, uint32_t number,
                  const struct region *region)
{
}

struct gpu_profile *gpu_profile_open(const struct layout *layout)
{
    return NULL;
}

void gpu_profile_close(struct gpu_profile *profile)
{
}

json_t *gpus_report(struct gpus *gpus, json_t *problems, json_t *warnings)
{
    return json_array();
}

json_t *gpus_report_copies(struct gpus *gpus)
{
    return json_array();
}

// NOLINTEND(misc-unused-parameters)
