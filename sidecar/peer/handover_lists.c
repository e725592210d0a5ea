/* Which receiver is sent which items of a drain. */
#include "sidecar/peer/handover_state.h"

#define LIST_PAGES (64 * MIB / PAGE_BYTES)
/* Of a fair share: so far a receiver may be ahead, to keep a prefix whole. */
#define SLACK_DIVISOR 4

static bool can_take_list(const struct receiver *receiver)
{
    return receiver->list_count < OPEN_LISTS && !receiver->is_finishing &&
           clock_now_ns() >= receiver->resume_ns;
}

static struct open_list *begin_list(struct receiver *receiver, bool is_to_be_read)
{
    struct open_list *list =
        &receiver->lists[(receiver->first_list + receiver->list_count) % OPEN_LISTS];
    list->count = 0;
    list->is_to_be_read = is_to_be_read;
    return list;
}

static void send_list(struct handover *handover, struct receiver *receiver,
                      const struct open_list *list)
{
    const struct item *items = handover->inventory->items;
    struct listed_block blocks[LISTED_BLOCKS];
    if (list->count == 0)
        return;
    for (uint32_t i = 0; i < list->count; i++) {
        const struct item *item = &items[list->items[i]];
        blocks[i] = (struct listed_block){item->key, .group = item->group, NO_PARENT};
        if (item->parent != NO_PARENT) {
            blocks[i].parent_key = items[item->parent].key;
            blocks[i].parent_group = items[item->parent].group;
        }
    }
    protocol_write_list(&receiver->wire, handover->inventory->spaces[items[list->items[0]].space],
                        list->is_to_be_read, blocks, list->count);
    if (!is_waited_for(receiver))
        receiver->heard_ns = clock_now_ns();
    receiver->list_count++;
}

static uint64_t takers_of(const struct handover *handover, uint32_t at)
{
    return handover->usable & ~handover->placements[at].refusers &
           ~handover->space_refusers[handover->inventory->items[at].space];
}

bool handover_show_items(struct handover *handover, uint32_t r)
{
    const struct inventory *inventory = handover->inventory;
    struct receiver *receiver = &handover->receivers[r];
    while (receiver->shown < inventory->count && can_take_list(receiver)) {
        struct open_list *list = begin_list(receiver, false);
        for (; receiver->shown < inventory->count && list->count < LISTED_BLOCKS;
             receiver->shown++) {
            const struct item *item = &inventory->items[receiver->shown];
            if (item->state != ITEM_PENDING || !(takers_of(handover, receiver->shown) & bit_of(r)))
                continue;
            if (list->count > 0 && item->space != inventory->items[list->items[0]].space)
                break;
            list->items[list->count++] = receiver->shown;
        }
        send_list(handover, receiver, list);
    }
    return receiver->list_count > 0 && !receiver->lists[receiver->first_list].is_to_be_read;
}

/* Whether an item belongs to the same prompt as the one before it. */
static bool continues(const struct inventory *inventory, uint32_t at)
{
    const struct item *item = &inventory->items[at];
    return at > 0 && item->space == item[-1].space &&
           (item->parent == at - 1 || item->used_at == item[-1].used_at);
}

/* As a set, which is empty if the item has no receiver. */
static uint64_t receiver_of(const struct handover *handover, uint32_t at)
{
    enum item_state state = at == NO_PARENT ? ITEM_PENDING : handover->inventory->items[at].state;
    return state == ITEM_UNDER_WAY || state == ITEM_MOVED || state == ITEM_PRESENT
               ? bit_of(handover->placements[at].receiver)
               : 0;
}

/* A branch joins its head, but a preamble that all prompts share must not draw them to one host. */
static uint32_t choose_receiver(const struct handover *handover, uint32_t at, uint64_t takers)
{
    const struct inventory *inventory = handover->inventory;
    const struct receiver *receivers = handover->receivers;
    if (continues(inventory, at) && receiver_of(handover, at - 1) & takers)
        return handover->placements[at - 1].receiver;
    uint32_t least = (uint32_t)__builtin_ctzll(takers), parent = inventory->items[at].parent;
    uint64_t pages = inventory->pages[ITEM_PENDING];
    for (uint32_t r = least; r < handover->count; r++) {
        pages += takers & bit_of(r) ? receivers[r].load_pages : 0;
        if (takers & bit_of(r) && receivers[r].load_pages < receivers[least].load_pages)
            least = r;
    }
    uint64_t slack = pages / (uint64_t)__builtin_popcountll(takers) / SLACK_DIVISOR;
    if (receiver_of(handover, parent) & takers &&
        receivers[handover->placements[parent].receiver].load_pages <=
            receivers[least].load_pages + slack)
        return handover->placements[parent].receiver;
    return least;
}

static void give_prompt(struct handover *handover, uint32_t r)
{
    struct inventory *inventory = handover->inventory;
    struct receiver *receiver = &handover->receivers[r];
    struct open_list *list = begin_list(receiver, true);
    uint64_t pages = 0;
    uint32_t at = handover->next;
    do {
        inventory_set_state(inventory, at, ITEM_UNDER_WAY);
        handover->placements[at].receiver = (uint8_t)r;
        pages += inventory->items[at].pages;
        list->items[list->count++] = at++;
    } while (at < inventory->count && list->count < LISTED_BLOCKS && pages < LIST_PAGES &&
             inventory->items[at].state == ITEM_PENDING && continues(inventory, at) &&
             takers_of(handover, at) & bit_of(r));
    receiver->load_pages += pages;
    send_list(handover, receiver, list);
}

void handover_give_items(struct handover *handover)
{
    struct inventory *inventory = handover->inventory;
    for (; handover->next < inventory->count; handover->next++) {
        if (inventory->items[handover->next].state != ITEM_PENDING)
            continue;
        uint64_t takers = takers_of(handover, handover->next);
        if (!takers) {
            inventory_set_state(inventory, handover->next, ITEM_FAILED);
            continue;
        }
        uint32_t r = choose_receiver(handover, handover->next, takers);
        if (!can_take_list(&handover->receivers[r]))
            return;
        give_prompt(handover, r);
    }
}

bool handover_ask_to_finish(struct handover *handover)
{
    bool is_waiting = false;
    for (uint32_t r = 0; r < handover->count; r++) {
        struct receiver *receiver = &handover->receivers[r];
        if (!(handover->usable & bit_of(r)))
            continue;
        if (receiver->needs_finish && !is_waited_for(receiver)) {
            wire_begin(&receiver->wire, FRAME_FINISH);
            wire_end(&receiver->wire);
            receiver->is_finishing = true;
            receiver->heard_ns = clock_now_ns();
        }
        is_waiting |= is_waited_for(receiver);
    }
    return is_waiting;
}
