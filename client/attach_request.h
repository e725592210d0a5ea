/*
 * From the caller's attach options to the message that the sidecar gets: finds where the runs lie,
 * and chooses between sharing that memory and staging it. Only attach_request_stage() changes it
 * later.
 */
#pragma once

#include "client/device.h"
#include "client/include/kvring.h"
#include "client/memory.h"
#include "shmipc/attach.h"

#define STAGING_HALVES 2

struct attach_request {
    /* The caller's layout, in which a run's offset is its address. Its texts are not kept. */
    struct attach_spec engine;
    char instance[MAX_NAME_BYTES + 1];
    uint32_t key_step;
    uint32_t layer_count;

    struct device *device; /* NULL for host memory */
    enum kvr_route route;
    struct error staged_because;
    /* The staging buffer has group after group. Each has two halves of `staging_keys` keys. */
    struct allocation *staging;
    uint32_t staging_keys;

    struct allocation *allocations[MAX_REGIONS];
    uint32_t allocation_count;

    struct writer message;
    int *fds; /* borrowed */
    uint32_t fd_count;
};

/* `process_fd` may be -1. After a failure too, call attach_request_free(). */
int attach_request_create(struct attach_request *attach, const struct kvr_attach_options *options,
                          int bell_fd, int process_fd, struct error *error);
void attach_request_free(struct attach_request *attach);

/* With the client's lock, and nothing in flight: turns to the staged route for good. */
int attach_request_stage(struct attach_request *attach, const char *reason, struct error *error);

/* The bytes of one block of a group, in this shard. */
uint64_t group_bytes(const struct group_spec *group);
