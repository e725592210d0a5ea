/*
 * What a draining host and a receiver say, with CLUSTER_DRAIN. The former dials, and there is no
 * link: the receiver fetches the bytes on a connection of its own.
 *
 *   drain     each side once, the dialler first: its address in the directory
 *   list      a namespace's id, tenant, label and sizes; and blocks of it, with their parents
 *   receipts  for each list in turn: a byte for each block
 *   finish    answered with the same once the directory knows all that the receiver holds
 *   busy      from the receiver, every BUSY_EVERY_NS while it owes an answer
 */
#pragma once

#include "base/net/address.h"
#include "sidecar/peer/core/core.h"

#define BUSY_EVERY_NS (250 * MILLISECOND)

enum handover_frame {
    FRAME_DRAIN = FRAME_CONFIRM + 1,
    FRAME_LIST,
    FRAME_RECEIPTS,
    FRAME_FINISH,
    FRAME_BUSY,
};

void protocol_write_drain(struct wire *wire, const struct address *self);
int protocol_read_drain(struct reader *body, struct address *address, struct error *error);

void protocol_write_list(struct wire *wire, const struct space_description *space,
                         bool is_to_be_read, const struct listed_block *blocks, uint32_t count);

int protocol_read_list(struct reader *body, struct block_list *list, struct error *error);

void protocol_write_receipts(struct wire *wire, const struct block_list *list);
int protocol_read_receipts(struct reader *body, uint8_t *receipts, uint32_t count,
                           struct error *error);
