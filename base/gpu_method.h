/* The ways to copy between host and GPU memory, as --gpu-copy names them. */
#pragma once

#define GPU_COPY_NAMES "auto|batch|2d|plain"

/* From the one that makes the fewest driver calls to the one that makes the most. */
enum gpu_method {
    GPU_COPY_AUTO,
    GPU_COPY_BATCH,
    GPU_COPY_2D,
    GPU_COPY_PLAIN,
    GPU_METHODS,
};

static inline const char *gpu_method_name(enum gpu_method method)
{
    static const char *const names[GPU_METHODS] = {"auto", "batch", "2d", "plain"};
    return names[method];
}
