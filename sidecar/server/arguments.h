/*
 * From a client's submission to a request that the store can trust. Each byte is copied out of the
 * client's memory once, and only the copy is checked and used. For the control thread.
 */
#pragma once

#include "sidecar/store/store.h"

/* Starts zeroed. */
struct arguments {
    unsigned char *copy;
    struct key *keys;
    struct key parent;
    uint32_t block_count;
    /* How far the reading has come. */
    uint32_t copied_bytes, checked_blocks, folded_keys, key_offset, summed_annexes;
};

/* Checks what the entry alone can show. */
int arguments_check(const struct submission *entry, const struct attach_spec *spec,
                    struct error *error);

/* 0 once the request is filled in, -EAGAIN if the budget ran out first, or an error. */
int arguments_read(struct arguments *arguments, const struct submission *entry,
                   const struct attach_spec *spec, const struct channel *channel,
                   struct request *request, int *budget, struct error *error);

void arguments_free(struct arguments *arguments);
