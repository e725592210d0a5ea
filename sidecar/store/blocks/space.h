/*
 * Namespaces, the tenants that own them, and the tenants' shares of the pool. The struct is `space`
 * because tools that also parse C++ trip over the full word. For the control thread.
 */
#pragma once

#include "sidecar/store/blocks/erasure.h"

#define MAX_TENANTS 32
#define COMMON_SHARE 0
#define REMEMBERED_SAVES 64

_Static_assert(MAX_GROUPS == 1 << GROUP_BITS && MAX_NAMESPACES << GROUP_BITS <= UINT16_MAX + 1,
               "a kind fits 16 bits");

struct tenant_config {
    char name[TENANT_NAME_BYTES];
    uint32_t quota_pages; /* 0 for none. All together leave some of the pool. */
    int64_t ttl_ms;       /* its own or the sidecar's, whichever is shorter; 0 for none */
    uint64_t ssd_bytes;   /* of the SSD that is its alone; 0 for none */
    uint32_t keep_pages; /* the most that its keeps hold. A share's add up to at most half of it. */
};

/*
 * A quota is a share of its own, and all tenants without one have the rest in common. Any page may
 * serve any share, but a full share evicts only its own blocks, so none is short because of
 * another.
 */
struct share {
    uint32_t number;
    uint32_t pages, page_limit;
    uint32_t pinned_pages; /* each page once, however many pins it has */
};

struct tenant {
    const char *name;
    struct share *share;
    int64_t ttl_ms;
    uint32_t spaces;
    uint64_t evicted_blocks;
};

/* It lives while an instance uses it or a slot of the table names it. */
struct space {
    struct namespace_record *record;
    struct tenant *tenant; /* NULL if it is from a pool file, and no longer has a socket */
    struct share *share;
    struct geometry *geometry; /* NULL until an instance enters it */
    uint16_t first_kind;
    uint32_t instances;
    uint32_t slots;
    uint64_t blocks, pages; /* published */
    uint64_t annex_pages;
    uint64_t left_at; /* when its last instance went, in departures */

    uint32_t drops;
    bool is_dropping;  /* its blocks are misses, and are being removed */
    bool is_displaced; /* that drop makes room for another namespace */
    bool is_retired;   /* an engine said that none will enter it again */
    bool wants_sweep, is_in_sweep;
    bool asked_for_sweep; /* the one under way; else it is swept only for stale blocks */

    int64_t ttl_ms;
    int64_t first_expiry_ms; /* no block expires before */
    int64_t next_expiry_ms;  /* the same, as the sweep works it out anew */
    bool has_tags;
    bool was_oversized; /* a block of it was larger than its share, and that has been said */
    /* The size of each group's blocks from before its geometry: 0 for none, UINT32_MAX if they
     * differ. */
    uint32_t restored_pages[MAX_GROUPS];
    bool has_misshapen;                   /* those are not all the sizes that its geometry gives */
    struct erasure_match erased_at_start; /* of it or its tenant */

    /* The last keys of saves that found no room: what follows them could never hit. */
    struct key cut_saves[REMEMBERED_SAVES];
    /* The first blocks of saves that came before their parents. */
    struct orphan {
        struct key parent, key;
        uint16_t kind;
    } orphans[REMEMBERED_SAVES];
};

struct blocks;

static inline uint32_t space_position(const struct space *space)
{
    return space->first_kind >> GROUP_BITS;
}

static inline uint16_t space_kind(const struct space *space, uint32_t group)
{
    return (uint16_t)(space->first_kind + group);
}

struct space *space_find(const struct blocks *blocks, const struct namespace_id *id);
uint32_t spaces_per_tenant(const struct blocks *blocks);

/* Takes up those that the table names. False if memory ran out. */
bool spaces_restore(struct blocks *blocks);

/* False if the tenant, or the table, has no room for another. */
bool space_can_be_added(const struct blocks *blocks, const struct tenant *tenant);

/* The one to give up so that the tenant can add another. NULL if all are in use. */
struct space *space_to_displace(const struct blocks *blocks, const struct tenant *tenant);

/* NULL if there is none. */
struct tenant *blocks_find_tenant(struct blocks *blocks, const char *name);

/* One that is not there yet, without a geometry. NULL if there is no room or no memory. */
struct space *space_add(struct blocks *blocks, struct tenant *tenant, const struct namespace_id *id,
                        const char *label);

/* Finds or adds it, and takes the sealed geometry. NULL if there is no room or no memory. */
struct space *space_enter(struct blocks *blocks, struct tenant *tenant,
                          const struct namespace_id *id, struct geometry *geometry);
void space_name(struct blocks *blocks, struct space *space, const char *model_name);
void space_leave(struct blocks *blocks, struct space *space);
void space_free_if_unused(struct blocks *blocks, struct space *space);
void space_free(struct blocks *blocks, struct space *space);
