#include "sidecar/store/ops/write_out.h"

#include "sidecar/store/ops/checks.h"
#include "sidecar/store/ops/keep.h"
#include "sidecar/store/ops/stale.h"

#define ITEMS_PER_STEP 128
#define QUEUED_ITEMS 8192 /* that a new save may have to wait behind */
#define MAX_PASSES (2 * SSD_CLOCK_TICKS)

/* Of a copy that can be read, or else UINT32_MAX. */
static uint32_t age_on_ssd(const struct store *store, const struct block_name *name)
{
    struct tier *tier = store->config.tier;
    struct tier_copy copy;
    return tier && tier->find(tier, name, &copy) && copy.holder ? copy.age_ticks : UINT32_MAX;
}

/*
 * Before the first write. A valuable block whose copy that write went over would else be written
 * in the first pass, and then be written over by lesser ones in the second.
 */
static void survey(struct store *store, struct write_out *out, uint32_t at)
{
    struct block_name name = inventory_name(out->inventory, at);
    if (out->inventory->items[at].state == ITEM_PENDING && age_on_ssd(store, &name) != UINT32_MAX)
        inventory_set_state(out->inventory, at, ITEM_PRESENT);
}

/* A later pass is needed if the first wrote over old copies. It renews the next oldest too. */
static void queue(struct store *store, struct write_out *out, uint32_t at)
{
    enum item_state state = out->inventory->items[at].state;
    if (state != ITEM_PENDING && (state != ITEM_PRESENT || out->pass == 0))
        return;
    struct block_name name = inventory_name(out->inventory, at);
    uint32_t id = block_find_named(store, &name), age = age_on_ssd(store, &name);
    if (age != UINT32_MAX && (out->pass == 0 || age < REWRITE_AGE_TICKS || !id))
        state = ITEM_PRESENT;
    else
        state = id ? ITEM_UNDER_WAY : ITEM_GONE;
    if (state == ITEM_UNDER_WAY) {
        policy_request_write(store->policy, id);
        check_demand(store, id); /* a restored block is queued once it is verified */
    }
    inventory_set_state(out->inventory, at, state);
}

/* False while its write may still come. */
static bool settle(struct store *store, struct write_out *out, uint32_t at)
{
    if (out->inventory->items[at].state != ITEM_UNDER_WAY)
        return true;
    struct block_name name = inventory_name(out->inventory, at);
    uint32_t id = block_find_named(store, &name), age = age_on_ssd(store, &name);
    const struct block *block = block_at(&store->blocks, id);
    bool is_being_written = block->write_checked && block->pins > block_is_kept(store, id) &&
                            store->writes_out > out->stuck_writes;
    check_demand(store, id);
    if (id && age >= REWRITE_AGE_TICKS &&
        (block->flags & BLOCK_QUEUED || block_is_unverified(block) || is_being_written))
        return false;
    out->failed_writes += age == UINT32_MAX && id && (!block->write_checked || out->stuck_writes);
    inventory_set_state(out->inventory, at,
                        age != UINT32_MAX ? ITEM_MOVED : (id ? ITEM_FAILED : ITEM_GONE));
    return true;
}

static void check(struct store *store, struct write_out *out, uint32_t at)
{
    enum item_state state = out->inventory->items[at].state;
    struct block_name name = inventory_name(out->inventory, at);
    if ((state != ITEM_MOVED && state != ITEM_PRESENT) || age_on_ssd(store, &name) != UINT32_MAX)
        return;
    if (!block_find_named(store, &name))
        state = ITEM_GONE;
    else
        state = state == ITEM_PRESENT && out->pass < MAX_PASSES ? ITEM_PENDING : ITEM_FAILED;
    out->needs_pass |= state == ITEM_PENDING;
    inventory_set_state(out->inventory, at, state);
}

enum step store_write_out(struct store *store, struct write_out *out)
{
    uint32_t count = out->inventory->count;
    for (unsigned i = 0; i < ITEMS_PER_STEP; i++) {
        if (out->pass == 0 && out->surveyed < count) {
            survey(store, out, out->surveyed++);
        } else if (out->queued < count && out->queued - out->settled < QUEUED_ITEMS) {
            queue(store, out, count - ++out->queued);
        } else if (out->settled < count) {
            if (!settle(store, out, count - 1 - out->settled))
                return STEP_WAIT;
            out->settled++;
        } else if (out->checked < count) {
            check(store, out, count - ++out->checked);
        } else if (out->needs_pass) {
            *out = (struct write_out){out->inventory, out->stuck_writes, out->failed_writes,
                                      out->pass + 1};
        } else {
            return STEP_DONE;
        }
    }
    return STEP_AGAIN;
}
