/*
 * kvring-meta's list of erasures, and the hosts' reports. It has a lock of its own, so that no
 * refill of entries delays an erasure. Any thread.
 */
#pragma once

#include "meta/erasures.h"

#define MAX_REPORTS 65536

struct erasure_book;

/* NULL if there is no memory. `mark` is random. */
struct erasure_book *erasure_book_create(uint64_t mark, int64_t now_ns);
void erasure_book_destroy(struct erasure_book *book);

int erasure_book_check_in(struct erasure_book *book, const struct check_in *check_in,
                          int64_t now_ns, struct list_news *news, struct error *error);

/* Up to `most` reports from `*from` on, which becomes 0 at the end. Returns how many. */
uint32_t erasure_book_list(struct erasure_book *book, struct list_place place, int64_t now_ns,
                           struct list_state *state, uint32_t *from, struct host_report *reports,
                           uint32_t most);

uint64_t erasure_book_count(struct erasure_book *book);
