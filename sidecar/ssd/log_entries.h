/*
 * The entries of one ring's records, in the order in which they will be written over, whether or
 * not they are visible. For that ring's thread, or for whoever has paused it; only
 * log_entries_visit_kinds() is for others.
 */
#pragma once

#include <pthread.h>
#include <sys/queue.h>

#include "sidecar/ssd/generations.h"
#include "sidecar/ssd/summary.h"

#define KIND_BUCKETS 64

struct entry_list {
    struct generation_entry *first, *last;
};

struct log_entries {
    struct generations *generations;
    uint32_t ring;
    struct ssd_namespaces *namespaces;
    struct entry_list entries;
    struct generation_entry *next_to_announce, *next_to_sweep, *next_to_list;
    struct entry_list retired; /* readers may still see these */
    uint32_t retired_count;
    pthread_mutex_t kinds_lock; /* held to change the lists, or to read them from elsewhere */
    LIST_HEAD(, counted_kind) kinds[KIND_BUCKETS];
};

/* In no list yet, and not visible. NULL if memory ran out. */
struct generation_entry *log_entries_make(struct log_entries *log_entries,
                                          const struct listing *listing, uint64_t begin,
                                          uint64_t offset);

void entry_list_append(struct entry_list *list, struct generation_entry *entry);

/* False if it was not visible. It stays in its list. */
bool log_entries_hide(struct log_entries *log_entries, const struct generation_entry *entry);
bool log_entries_shows(const struct log_entries *log_entries, const struct generation_entry *entry);

/* Takes the first entry from a list that is not empty, hides it, and frees it in time. */
void log_entries_retire_first(struct log_entries *log_entries, struct entry_list *list);

/* Tells the table's listener of the next entries. False once the last has been told of. */
bool log_entries_announce(struct log_entries *log_entries, bool from_start);

void log_entries_free(struct log_entries *log_entries);

typedef void kind_visitor(void *context, const struct record_kind *kind);
void log_entries_visit_kinds(struct log_entries *log_entries, kind_visitor *visit, void *context);

static inline uint64_t entry_end(const struct generation_entry *entry)
{
    return entry->offset + kind_record_bytes(entry->kind);
}
