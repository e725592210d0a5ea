/*
 * The engine's GPU, as the client uses it: exporting its memory, fencing its streams, and copying
 * on the staged route. cuda/ implements this, and no_cuda/ in a build without cuda.h.
 * Each call makes the engine's context current, and puts the thread's own back.
 */
#pragma once

#include "shmipc/attach.h"

struct device;

/* `*device` is NULL if the runs lie in host memory. Memory of several places is an error. */
int device_find(const struct attach_spec *engine, struct device **device, struct error *error);
void device_free(struct device *device);

/*
 * Fills in the regions, and turns each run's address into a place in one. The descriptors that it
 * appends to `fds` stay the device's. -ENOTSUP, with the reason, if the memory must be staged.
 */
int device_export(struct device *device, struct attach_spec *wire, int *fds, uint32_t *fd_count,
                  struct error *error);

/* Closes those descriptors, each of which keeps its memory allocated. */
void device_close_chunks(struct device *device);

/* On the caller's thread, with the client's lock: marks what the stream has been given so far. */
int device_record_fence(struct device *device, uint32_t slot, void *stream, struct error *error);

/* 1 once the stream has passed that mark, 0 before, or -EIO. */
int device_fence_reached(struct device *device, uint32_t slot);

/* ---- The staged route ---- */

struct device_staging {
    char *start;
    uint64_t bytes;
};

/*
 * Once, before the staging thread starts: pins the buffer and chooses the copy method. If the
 * copies cannot be batched, `slower` says why.
 */
int device_prepare_staging(struct device *device, const struct attach_spec *engine,
                           struct device_staging buffer, struct error *slower, struct error *error);

/* The rest is for the staging thread. Runs are gathered from the start, and copied by the end. */
bool device_carry_begin(struct device *device, bool to_device);

/* `run` is one of the engine's, as device_prepare_staging() saw them. */
void device_carry(struct device *device, const struct run_spec *run, uint32_t block, char *staged);

/* True once every byte has arrived. */
bool device_carry_end(struct device *device);
