/* What `ipcctl drain` has a host do, and what a receiver does with the lists that it is sent. */
#include <errno.h>
#include <stdlib.h>

#include "tests/sim/tasks.h"

#define DRAIN(...) RULE("drain", __VA_ARGS__)

static struct drain {
    struct host *receiver;
    uint64_t max_pages;
} drains[HOSTS];

static struct handing {
    struct host *giver;
    struct inventory inventory;
} handings[HOSTS]; /* by receiver */

static int check_in(void *context, struct error *error)
{
    const struct host *host = context;
    return host->is_dying ? FAIL(error, ECANCELED, "the drain was stopped") : 0;
}

/* ---- The receiver ---- */

/* Returns the first item that it has left out. */
static uint32_t make_list(const struct inventory *inventory, uint32_t at, struct block_list *list)
{
    const struct item *items = inventory->items;
    uint32_t space = items[at].space, most = 1 + below(32);
    *list = (struct block_list){*inventory->spaces[space], .is_to_be_read = !strikes(8)};
    for (; at < inventory->count && items[at].space == space && list->count < most; at++) {
        struct listed_block *listed = &list->blocks[list->count++];
        *listed = (struct listed_block){items[at].key, .group = items[at].group, NO_PARENT};
        if (items[at].parent == NO_PARENT)
            continue;
        DRAIN(items[at].parent < at, "a block is listed before its parent");
        listed->parent_key = items[items[at].parent].key;
        listed->parent_group = items[items[at].parent].group;
    }
    return at;
}

static void take_over(struct host *host)
{
    struct handing *handing = &handings[host - hosts];
    struct intake *intake = intake_create(host->store, &host->cluster);
    struct block_list list;
    if (!intake)
        abort();
    source_query_number(intake_query(intake), &host->peers[handing->giver - hosts]);
    for (uint32_t at = 0; at < handing->inventory.count && !host->is_dying;) {
        at = make_list(&handing->inventory, at, &list);
        intake_begin_list(intake, &list, world.now_ns + TIMEOUT_NS);
        while (intake_step(intake) != STEP_DONE && !strikes(256) && task_pause())
            continue;
        intake_end_list(intake);
        for (uint32_t i = 0; i < list.count; i++) {
            DRAIN(list.receipts[i] <= RECEIPT_NO_ROOM, "a sound list was refused");
            counts.blocks_drained_to_peers += list.receipts[i] == RECEIPT_TAKEN;
        }
    }
    intake_destroy(intake);
    inventory_free(&handing->inventory);
}

/* ---- The host that drains ---- */

static bool take_inventory(struct host *host, struct inventory *inventory)
{
    const struct drain *drain = &drains[host - hosts];
    struct ssd_waiter waiter = {check_in, host, MINUTE};
    struct error error;
    if (ssd_await_recovery(&host->ssd, &waiter, &error) != 0)
        return false;
    inventory_reserve(inventory, store_slot_count(host->store));
    while (task_pause() && store_list_blocks(host->store, inventory))
        continue;
    inventory_rank(inventory);
    if (drain->receiver && ssd_list(&host->ssd, inventory, &(uint64_t){0}, &waiter, &error) != 0)
        return false;
    inventory_close(inventory, drain->max_pages);
    return !host->is_dying;
}

static void write_out(struct host *host, struct inventory *inventory)
{
    struct write_out out = {inventory};
    struct error error;
    while (store_write_out(host->store, &out) != STEP_DONE) {
        if (!task_pause())
            return;
        out.stuck_writes = ssd_stuck_writes(&host->ssd);
    }
    DRAIN(inventory->blocks[ITEM_PENDING] + inventory->blocks[ITEM_UNDER_WAY] == 0,
          "a drain ended with blocks to go");
    counts.blocks_drained_to_ssd += inventory->blocks[ITEM_MOVED];
    ssd_sync(&host->ssd, &(struct ssd_waiter){check_in, host, MINUTE}, &error);
}

static void give(struct host *host)
{
    struct host *receiver = drains[host - hosts].receiver;
    struct inventory inventory = {0};
    bool is_listed = take_inventory(host, &inventory);
    if (is_listed && !receiver)
        write_out(host, &inventory);
    if (is_listed && receiver && receiver->store && !task_is_running(receiver, TASK_TAKEOVER)) {
        handings[receiver - hosts] = (struct handing){host, inventory};
        task_start(receiver, TASK_TAKEOVER, take_over);
    } else {
        inventory_free(&inventory);
    }
}

void drain_start(struct host *host, struct host *receiver, uint64_t max_pages)
{
    if (task_is_running(host, TASK_DRAIN) || (!receiver && !world.ring_count))
        return;
    drains[host - hosts] = (struct drain){receiver, max_pages};
    task_start(host, TASK_DRAIN, give);
}
