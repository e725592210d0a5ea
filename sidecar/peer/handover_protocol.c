#include "sidecar/peer/handover_protocol.h"

#include <errno.h>

#include "base/text.h"

_Static_assert(64 + sizeof(struct space_description) +

                       LISTED_BLOCKS * sizeof(struct listed_block) <=
                   MAX_PEER_FRAME_BYTES,
               "the largest list fits a frame");

static void read_printable(struct reader *body, char *text, size_t capacity)
{
    text_copy(text, capacity, read_text(body));
    text_make_printable(text);
}

void protocol_write_drain(struct wire *wire, const struct address *self)
{
    write_text(wire_begin(wire, FRAME_DRAIN), self->text);
    wire_end(wire);
}

int protocol_read_drain(struct reader *body, struct address *address, struct error *error)
{
    struct address_parts parts;
    read_printable(body, address->text, sizeof address->text);
    if (address_split(address->text, &parts, error) != 0)
        return FAIL(error, EPROTO, "its address %s", error->text);
    return wire_check_end(body, "the beginning of a drain", error);
}

void protocol_write_list(struct wire *wire, const struct space_description *space,
                         bool is_to_be_read, const struct listed_block *blocks, uint32_t count)
{
    struct writer *body = wire_begin(wire, FRAME_LIST);
    uint64_t groups = 0;
    for (uint32_t i = 0; i < count; i++)
        groups |= UINT64_C(1) << blocks[i].group;
    write_u32(body, is_to_be_read);
    write_u32(body, count);
    write_bytes(body, &space->id, sizeof space->id);
    write_text(body, space->tenant);
    write_text(body, space->label);
    write_u64(body, groups);
    for (uint32_t g = 0; g < MAX_GROUPS; g++) {
        if (groups >> g & 1)
            write_u32(body, space->pages[g]);
    }
    write_bytes(body, blocks, count * sizeof *blocks);
    wire_end(wire);
}

int protocol_read_list(struct reader *body, struct block_list *list, struct error *error)
{
    struct space_description *space = &list->space;
    list->is_to_be_read = read_u32(body) != 0;
    uint32_t count = read_u32(body);
    if (count > LISTED_BLOCKS)
        return FAIL(error, EPROTO, "it listed %u blocks at once", count);
    list->count = count;
    read_bytes(body, &space->id, sizeof space->id);
    read_printable(body, space->tenant, sizeof space->tenant);
    read_printable(body, space->label, sizeof space->label);
    uint64_t groups = read_u64(body);
    for (uint32_t g = 0; g < MAX_GROUPS; g++)
        space->pages[g] = groups >> g & 1 ? read_u32(body) : 0;
    read_bytes(body, list->blocks, count * sizeof *list->blocks);
    for (const struct listed_block *at = list->blocks; at < list->blocks + count; at++) {
        if (at->group >= MAX_GROUPS || space->pages[at->group] == 0)
            return FAIL(error, EPROTO, "it listed group %u without its size", at->group);
        if (at->parent_group >= MAX_GROUPS && at->parent_group != NO_PARENT)
            return FAIL(error, EPROTO, "it listed a parent of group %u", at->parent_group);
    }
    return wire_check_end(body, "a list of blocks", error);
}

void protocol_write_receipts(struct wire *wire, const struct block_list *list)
{
    write_bytes(wire_begin(wire, FRAME_RECEIPTS), list->receipts, list->count);
    wire_end(wire);
}

int protocol_read_receipts(struct reader *body, uint8_t *receipts, uint32_t count,
                           struct error *error)
{
    read_bytes(body, receipts, count);
    for (uint32_t i = 0; i < count; i++) {
        if (receipts[i] >= RECEIPTS)
            return FAIL(error, EPROTO, "it sent the unknown receipt %u", receipts[i]);
    }
    return wire_check_end(body, "receipts", error);
}
