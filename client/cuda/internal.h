/* What the files of this folder share. */
#pragma once

#include "base/cuda/driver.h"
#include "client/device.h"

struct device {
    struct cuda cuda;
    CUdevice handle;
    CUcontext context;
    bool retained; /* VMM memory names no context, so the primary one was taken */
    int max_pitch;
    int *chunk_fds;
    uint32_t chunk_fd_count;
    CUevent fences[IPC_RING_SLOTS];
    struct staging *staging; /* NULL on the other routes */
};

/* Zeroes for an address that the driver does not know. */
struct pointer_facts {
    CUcontext context;
    uint64_t memory_type, ordinal, managed, ipc_capable, buffer_id;
};

struct pointer_facts device_pointer_facts(const struct cuda *cuda, uint64_t address);

void device_end_staging(struct device *device);
