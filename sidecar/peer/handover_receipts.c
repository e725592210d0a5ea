/* What the receivers of a drain answer, and what that does to its items. */
#include <errno.h>

#include "sidecar/peer/handover_state.h"

#define SILENCE_FACTOR 5 /* of --peer-timeout */
#define MAX_FRUITLESS_TRIES 5
#define RETRY_NS (750 * MILLISECOND) /* in all, longer than a receiver waits to dial us again */

struct answered_list {
    const struct handover *handover;
    const struct open_list *list;
    uint8_t receipts[LISTED_BLOCKS];
    bool is_gone[LISTED_BLOCKS];
};

static bool is_kept(enum receipt receipt)
{
    return receipt == RECEIPT_TAKEN || receipt == RECEIPT_HELD;
}

/* On the control thread. */
static void find_gone(void *argument)
{
    struct answered_list *answered = argument;
    const struct handover *handover = answered->handover;
    for (uint32_t i = 0; i < answered->list->count; i++) {
        struct block_name name = inventory_name(handover->inventory, answered->list->items[i]);
        answered->is_gone[i] = !store_tiers_of(handover->cluster->store, &name);
    }
}

static void note_refusal(struct handover *handover, uint32_t r, uint32_t at, enum receipt receipt)
{
    struct error *problem = &handover->receivers[r].problem;
    uint32_t space = handover->inventory->items[at].space;
    const char *tenant = handover->inventory->spaces[space]->tenant;
    if (receipt == RECEIPT_REFUSED)
        handover->placements[at].refusers |= bit_of(r);
    else
        handover->space_refusers[space] |= bit_of(r);
    if (receipt == RECEIPT_NO_ROOM)
        error_set(problem, "it has no more room for tenant '%s'", tenant);
    else if (receipt == RECEIPT_NO_TENANT)
        error_set(problem, "it has no tenant '%s'", tenant);
    else if (receipt == RECEIPT_OTHER_SIZES)
        error_set(problem, "it has other block sizes for namespace %.12s",
                  namespace_id_text(&handover->inventory->spaces[space]->id).text);
    else if (!*problem->text)
        error_set(problem, "it has erased some of the blocks, or has a shorter time to live");
}

static void take_receipt(struct handover *handover, uint32_t r,
                         const struct answered_list *answered, uint32_t i)
{
    struct receiver *receiver = &handover->receivers[r];
    struct inventory *inventory = handover->inventory;
    uint32_t at = answered->list->items[i];
    enum receipt receipt = answered->receipts[i];
    if (!answered->list->is_to_be_read && inventory->items[at].state != ITEM_PENDING)
        return;
    if (is_kept(receipt)) {
        inventory_set_state(inventory, at, receipt == RECEIPT_TAKEN ? ITEM_MOVED : ITEM_PRESENT);
        handover->placements[at].receiver = (uint8_t)r;
        ++*(receipt == RECEIPT_TAKEN ? &receiver->moved_blocks : &receiver->held_blocks);
        receiver->needs_finish = true;
        return;
    }
    if (answered->list->is_to_be_read)
        receiver->load_pages -= inventory->items[at].pages;
    if (answered->is_gone[i]) {
        inventory_set_state(inventory, at, ITEM_GONE);
        return;
    }
    set_pending(handover, at);
    if (receipt != RECEIPT_ABSENT)
        note_refusal(handover, r, at, receipt);
}

static int take_receipts(struct handover *handover, uint32_t r, struct reader *body,
                         struct error *error)
{
    struct receiver *receiver = &handover->receivers[r];
    const struct open_list *list = &receiver->lists[receiver->first_list];
    struct answered_list answered = {handover, list};
    int code = protocol_read_receipts(body, answered.receipts, list->count, error);
    if (code != 0)
        return code;
    uint32_t kept = 0, absent = 0;
    for (uint32_t i = 0; i < list->count; i++)
        kept += is_kept(answered.receipts[i]);
    if (list->is_to_be_read && kept < list->count)
        call_on_store_thread(handover->cluster->store_events, find_gone, &answered);
    for (uint32_t i = 0; i < list->count; i++) {
        take_receipt(handover, r, &answered, i);
        absent += answered.receipts[i] == RECEIPT_ABSENT && !answered.is_gone[i];
    }
    receiver->first_list = (receiver->first_list + 1) % OPEN_LISTS;
    receiver->list_count--;
    if (!list->is_to_be_read || kept > 0)
        receiver->fruitless_tries = 0;
    else if (absent > 0 && clock_now_ns() >= receiver->resume_ns) {
        receiver->fruitless_tries++;
        receiver->resume_ns = clock_now_ns() + RETRY_NS;
    }
    if (receiver->fruitless_tries == MAX_FRUITLESS_TRIES) {
        for (uint32_t space = 0; space < handover->inventory->space_count; space++)
            handover->space_refusers[space] |= bit_of(r);
        error_set(&receiver->problem, "it cannot fetch from this host; see `ipcctl peers` there");
    }
    return 0;
}

int handover_take_frames(struct handover *handover, uint32_t r, struct error *error)
{
    struct receiver *receiver = &handover->receivers[r];
    int64_t silence_ns =
        SILENCE_FACTOR * MAX((int64_t)handover->cluster->config.peer_timeout_ns, BUSY_EVERY_NS);
    for (int count = 0;; count++) {
        struct frame frame;
        int code = wire_receive(&receiver->wire, &frame, LISTED_BLOCKS, 0, error);
        if (code == -ETIMEDOUT && is_waited_for(receiver) &&
            clock_now_ns() - receiver->heard_ns > silence_ns)
            return FAIL(error, ETIMEDOUT, "it has been silent for %.1f s",
                        clock_seconds(silence_ns));
        if (code != 0)
            return code == -ETIMEDOUT ? count : code;
        receiver->heard_ns = clock_now_ns();
        if (frame.type == FRAME_RECEIPTS && receiver->list_count > 0)
            code = take_receipts(handover, r, &frame.body, error);
        else if (frame.type == FRAME_FINISH && receiver->is_finishing)
            receiver->needs_finish = receiver->is_finishing = false;
        else if (frame.type != FRAME_BUSY)
            code =
                FAIL(error, EPROTO, "it sent a frame of type %u that answers nothing", frame.type);
        if (code != 0 || count == 2 * OPEN_LISTS)
            return code ? code : count;
    }
}
