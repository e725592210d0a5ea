/*
 * Taking over the blocks of a host that drains. It sends lists, and this host reads what it lacks
 * of each as a prefetch would. One intake lasts for the whole drain, and takes one list at a time.
 * For the control thread.
 */
#pragma once

#include "sidecar/store/ops/inventory.h"
#include "sidecar/store/ops/request.h"
#include "sidecar/store/reads/reads.h"

#define LISTED_BLOCKS READ_BATCH_BLOCKS

/* Sent as one byte. */
enum receipt {
    RECEIPT_ABSENT, /* it was not to be read, or did not come */
    RECEIPT_TAKEN,
    RECEIPT_HELD,
    RECEIPT_REFUSED, /* its owner lacks it, or it is erased or expired here */
    /* These hold for the rest of the namespace too. */
    RECEIPT_NO_ROOM,
    RECEIPT_NO_TENANT,
    RECEIPT_OTHER_SIZES,
    RECEIPTS,
};

/* Sent as it lies. */
struct listed_block {
    struct key key, parent_key;
    uint32_t group, parent_group; /* the latter may be NO_PARENT */
};

/* Heads before tails. Each block's group has a size. */
struct block_list {
    struct space_description space;
    bool is_to_be_read; /* if not, only what is here already is kept */
    uint32_t count;
    struct listed_block blocks[LISTED_BLOCKS];
    uint8_t receipts[LISTED_BLOCKS];
};

struct intake;

/* Any thread. NULL if memory ran out. */
struct intake *intake_create(struct store *store, struct source *source);

/* Before the first list, the caller makes the draining host this query's first holder. */
struct source_query *intake_query(struct intake *intake);

/* The list stays in place until intake_end_list(). */
void intake_begin_list(struct intake *intake, struct block_list *list, int64_t deadline_ns);

/* STEP_WAIT while it waits for reads or writes. At STEP_DONE the receipts are final. */
enum step intake_step(struct intake *intake);

/* At any time. Reads that are under way end by themselves. */
void intake_end_list(struct intake *intake);
void intake_destroy(struct intake *intake);
