/*
 * The real store with no payload, thread or clock behind it: every copy ends at once. Its SSD is a
 * model that is never late. One thread uses it, and bare_close() frees it.
 */
#pragma once

#include "sidecar/store/store.h"

struct bare_plan {
    uint32_t page_count;
    uint64_t ssd_bytes;    /* the room for records, with the tenants' own */
    uint32_t header_bytes; /* of each record */
    unsigned eviction, write_mode;
    const struct tenant_config *tenants; /* copied. NULL for a single one */
    uint32_t tenant_count;
    bool has_huge_pages; /* under its table, as a sidecar has */
};

/* A namespace whose every key has one block. */
struct bare_space {
    uint64_t id;
    uint32_t tenant, block_pages;
};

struct bare;

/* NULL if memory ran out. */
struct bare *bare_open(const struct bare_plan *plan);
void bare_close(struct bare *bare);

/* The room for records on a real SSD of this size. */
uint64_t bare_ssd_room(uint64_t ssd_bytes);

static inline struct key bare_key(uint64_t id)
{
    return (struct key){mix64(id + 1), id};
}

/* Chooses the namespace of the lookups and saves that follow. */
int bare_enter(struct bare *bare, struct bare_space space, struct error *error);

/*
 * Takes a lease and releases it. Returns the hit, and adds its blocks to `by_source`, if given.
 * Then it saves what it missed of the first `saved` keys.
 */
uint32_t bare_lookup(struct bare *bare, const struct key *keys, uint32_t count, uint32_t saved,
                     uint64_t *by_source);

/* With `chained`, keys[-1] is the parent. */
void bare_save(struct bare *bare, const struct key *keys, uint32_t count, bool chained);

/* Whether the tenant has lost a block for lack of room, in RAM and on its SSD if there is one. */
bool bare_has_filled(const struct bare *bare, uint32_t tenant);

uint64_t bare_memory_bytes(const struct bare *bare);
