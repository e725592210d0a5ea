/* A build without cuda.h finds no device, so nothing else here is ever reached. */
#include "client/device.h"

#include <errno.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"
// NOLINTBEGIN(misc-unused-parameters, readability-non-const-parameter)

int device_find(const struct attach_spec *engine, struct device **device, struct error *error)
{
    *device = NULL;
    return 0;
}

void device_free(struct device *device)
{
}

int device_export(struct device *device, struct attach_spec *wire, int *fds, uint32_t *fd_count,
                  struct error *error)
{
    return -ENOTSUP;
}

void device_close_chunks(struct device *device)
{
}

int device_record_fence(struct device *device, uint32_t slot, void *stream, struct error *error)
{
    return -ENOTSUP;
}

int device_fence_reached(struct device *device, uint32_t slot)
{
    return -EIO;
}

int device_prepare_staging(struct device *device, const struct attach_spec *engine,
                           struct device_staging buffer, struct error *slower, struct error *error)
{
    return -ENOTSUP;
}

bool device_carry_begin(struct device *device, bool to_device)
{
    return false;
}

void device_carry(struct device *device, const struct run_spec *run, uint32_t block, char *staged)
{
}

bool device_carry_end(struct device *device)
{
    return false;
}

// NOLINTEND(misc-unused-parameters, readability-non-const-parameter)
