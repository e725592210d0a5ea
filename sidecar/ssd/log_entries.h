/*
 * The entries of one ring's records, oldest first, whether or not they are visible. For that
 * ring's thread; only log_entries_visit_kinds() is for others.
 */
#pragma once

#include <pthread.h>
#include <sys/queue.h>

#include "sidecar/ssd/generations.h"

#define KIND_BUCKETS 64

struct entry_list {
    struct generation_entry *first, *last;
};

struct log_entries {
    struct generations *generations;
    uint32_t ring;
    struct entry_list entries;
    struct generation_entry *next_to_announce;
    struct entry_list retired; /* readers may still see these */
    uint32_t retired_count;
    pthread_mutex_t kinds_lock; /* held to change the lists, or to read them from elsewhere */
    LIST_HEAD(, counted_kind) kinds[KIND_BUCKETS];
};

/* In no list yet, and not visible. NULL if memory ran out. */
struct generation_entry *log_entries_make(struct log_entries *log_entries,
                                          const struct block_name *name, uint32_t pages,
                                          uint64_t begin);

void entry_list_append(struct entry_list *list, struct entry_list more);

/* Retires and frees the leading entries of a list that begin before `position`. */
void log_entries_retire_before(struct log_entries *log_entries, struct entry_list *list,
                               uint64_t position);

/* Hides a namespace's entries in a list, and leaves them there. Returns how many were visible. */
uint64_t log_entries_hide(struct log_entries *log_entries, const struct entry_list *list,
                          const struct namespace_id *id);

/* Tells the table's listener of the next entries. False once the last has been told of. */
bool log_entries_announce(struct log_entries *log_entries, bool from_start);

void log_entries_free(struct log_entries *log_entries);

typedef void kind_visitor(void *context, const struct record_kind *kind);
void log_entries_visit_kinds(struct log_entries *log_entries, kind_visitor *visit, void *context);
