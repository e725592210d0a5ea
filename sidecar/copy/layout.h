/*
 * A client's memory as the sidecar reaches it: its checked description, and each region mapped.
 * Opening and closing may block, so the connection's own thread does both. Any thread may read it.
 */
#pragma once

#include "shmipc/attach.h"
#include "shmipc/message.h"

struct region {
    uint64_t address; /* in this process */
    uint64_t bytes;
};

struct gpu;
struct gpu_profile;

struct layout {
    const struct attach_spec *spec; /* borrowed; its runs have passed attach_check_bounds() */
    struct region *regions;
    uint32_t layer_count;
    struct gpu *gpu; /* NULL for host memory, as is the next */
    struct gpu_profile *gpu_profile;
};

/* Measures every region itself. The message keeps its descriptors. */
int layout_open(struct layout *layout, const struct attach_spec *spec, struct gpu *gpu,
                const struct message *message, struct error *error);
void layout_close(struct layout *layout);

/*
 * Fills this process's page tables for the next part of the memory, so that first copies take no
 * faults. `*done_bytes` starts at 0. False when nothing is left.
 */
bool layout_warm(const struct layout *layout, uint64_t *done_bytes);

uint64_t layout_mapped_bytes(const struct layout *layout);
