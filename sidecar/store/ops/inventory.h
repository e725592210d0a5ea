/*
 * What a drain has to move: the host's blocks by name, the most valuable first. It pins nothing, so
 * a block may be gone when its turn comes.
 *
 * One thread owns an inventory. It lends it to the control thread for the calls that take a store,
 * each of which is one short step.
 */
#pragma once

#include "sidecar/store/blocks/blocks.h"

#define NO_PARENT UINT32_MAX

struct store;

enum item_state {
    ITEM_PENDING,
    ITEM_UNDER_WAY,
    ITEM_MOVED,
    ITEM_PRESENT, /* it was there already */
    ITEM_GONE,    /* evicted, erased or expired since it was listed */
    ITEM_FAILED,
    ITEM_STATES,
};

struct item {
    struct key key;
    uint64_t parent_key_low; /* of the block before it in its group, or 0 if that is not known */
    uint64_t used_at; /* equal for the blocks that one request used last, or on the SSD, saved */
    float value;
    union {
        uint32_t slot;      /* in RAM */
        uint32_t written_s; /* only on the SSD: the date of its record */
    };
    uint32_t parent; /* its place in the inventory, or NO_PARENT */
    uint32_t pages;
    uint32_t space; /* its place in `spaces` */
    uint8_t group, state;
};

/* All that a host with no engine of a namespace must know of it. */
struct space_description {
    struct namespace_id id;
    char tenant[TENANT_NAME_BYTES];
    char label[LABEL_BYTES];
    uint32_t pages[MAX_GROUPS]; /* of each group's blocks; 0 if it has none */
};

struct inventory {
    struct item *items;
    uint32_t count, capacity;
    struct space_description **spaces;
    uint32_t space_count;
    uint64_t blocks[ITEM_STATES], pages[ITEM_STATES];
    bool has_failed; /* for lack of memory */

    uint32_t places[MAX_NAMESPACES]; /* in `spaces`, of what last had each position in the store */
    struct item *by_name;            /* the items of RAM */
    uint32_t ram_count;
};

/* ---- Making one, in this order. It starts zeroed, and a failure sticks. ---- */

uint32_t store_slot_count(const struct store *store);
void inventory_reserve(struct inventory *inventory, uint32_t count);

/* Lists some of RAM, up to the slots that were reserved. True while there is more. */
bool store_list_blocks(struct store *store, struct inventory *inventory);

/* A block follows its parent, which is worth as much as the best block after it. */
void inventory_rank(struct inventory *inventory);

/* The place of that namespace, which is added if it is new. */
uint32_t inventory_find_space(struct inventory *inventory, const struct namespace_id *id,
                              const char *tenant, const char *label);

/* Appends a block of the SSD, unless RAM has it too. */
void inventory_append(struct inventory *inventory, struct item item);

/*
 * Orders the items of the SSD, the latest first. Then keeps the leading items that fit into so many
 * pages, and counts them as pending.
 */
void inventory_close(struct inventory *inventory, uint64_t max_pages);

/* ---- Using it ---- */

void inventory_set_state(struct inventory *inventory, uint32_t at, enum item_state state);
void inventory_free(struct inventory *inventory);

static inline struct block_name inventory_name(const struct inventory *inventory, uint32_t at)
{
    const struct item *item = &inventory->items[at];
    return (struct block_name){&inventory->spaces[item->space]->id, item->group, item->key};
}
