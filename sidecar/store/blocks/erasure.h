/*
 * An erasure ends all blocks of a namespace, a tenant or a tag that were saved before it. A list of
 * them only grows, and its length is its **era**. A list has no lock.
 */
#pragma once

#include "sidecar/store/blocks/table.h"

enum erasure_kind {
    ERASE_NAMESPACE = 1,
    ERASE_TENANT,
    ERASE_TAG,
};

#define ERASURE_IS_LOCAL 1U   /* other hosts are not told of it */
#define ERASURE_OVERWRITES 2U /* the bytes are destroyed too */

/* Stored and sent as it lies. What it does not use is zero. */
struct erasure {
    uint8_t id[16];     /* random */
    int64_t made_ms;    /* by the clock of the host that was given the command */
    int64_t applied_ms; /* here: no block that this host held by then was saved later */
    uint32_t flags;
    uint32_t kind;
    union {
        struct namespace_id namespace_id;
        char tenant[TENANT_NAME_BYTES];
        uint64_t tag;
    };
};

_Static_assert(sizeof(struct erasure) == 104, "part of the stored formats");

/* Starts zeroed. */
struct erasure_list {
    struct erasure *all;
    uint32_t count, capacity;
    void *by_id, *by_target; /* trees */
};

/* The latest of each over the erasures that match. All are 0 if none does. */
struct erasure_match {
    uint32_t era; /* that it began: what comes from an earlier one is erased */
    int64_t made_ms, applied_ms;
};

/* For one from a file or another host. */
bool erasure_is_sound(const struct erasure *erasure);

/* False if memory ran out. The list does not have it yet. */
bool erasure_list_add(struct erasure_list *list, const struct erasure *erasure);
bool erasure_list_has(const struct erasure_list *list, const struct erasure *erasure);

/* A NULL, or a tag of 0, matches nothing. */
struct erasure_match erasure_list_match(const struct erasure_list *list,
                                        const struct namespace_id *id, const char *tenant,
                                        uint64_t tag);
void erasure_list_free(struct erasure_list *list);
