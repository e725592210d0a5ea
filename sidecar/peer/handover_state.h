/*
 * First every receiver is shown all items, and keeps those that it holds. Then the rest is given
 * out in order. An item that comes back, or whose receiver fails, is pending again, and goes before
 * all that is less valuable.
 */
#pragma once

#include "sidecar/peer/handover.h"
#include "sidecar/peer/handover_protocol.h"
#include "sidecar/peer/parts.h"
#include "sidecar/peer/store_call.h"

#define OPEN_LISTS 4 /* at each receiver */

struct open_list {
    uint32_t items[LISTED_BLOCKS], count;
    bool is_to_be_read;
};

struct receiver {
    struct address address;
    struct wire wire;
    struct error problem; /* the latest */
    uint32_t shown;       /* items */
    struct open_list lists[OPEN_LISTS];
    uint32_t first_list, list_count;
    bool needs_finish, is_finishing;
    int64_t heard_ns, resume_ns;
    uint32_t fruitless_tries;
    uint64_t load_pages, moved_blocks, held_blocks;
};

/* Sets of receivers have a bit for each. */
struct placement {
    uint64_t refusers;
    uint8_t receiver; /* of an item that is under way, moved or present */
};

struct handover {
    struct cluster *cluster;
    struct directory_host *hosts;
    uint32_t host_count;
    struct receiver receivers[MAX_RECEIVERS];
    uint32_t count, dialled;
    uint64_t usable;

    struct inventory *inventory;
    struct placement *placements;
    uint64_t *space_refusers;
    uint32_t next; /* no earlier item is pending */
};

static inline uint64_t bit_of(uint32_t number)
{
    return UINT64_C(1) << number;
}

static inline void set_pending(struct handover *handover, uint32_t at)
{
    inventory_set_state(handover->inventory, at, ITEM_PENDING);
    handover->next = MIN(handover->next, at);
}

static inline bool is_waited_for(const struct receiver *receiver)
{
    return receiver->list_count > 0 || receiver->is_finishing;
}

/* ---- handover_lists.c ---- */

/* True until that receiver has answered for all items. */
bool handover_show_items(struct handover *handover, uint32_t r);

/* Until the next item's receiver is busy. */
void handover_give_items(struct handover *handover);

/* True while any receiver has yet to answer. */
bool handover_ask_to_finish(struct handover *handover);

/* ---- handover_receipts.c ---- */

/* Returns how many frames that receiver had sent. */
int handover_take_frames(struct handover *handover, uint32_t r, struct error *error);
