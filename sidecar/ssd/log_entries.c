#include "sidecar/ssd/log_entries.h"

#include <stdlib.h>

#define RETIRED_PER_GRACE_PERIOD 4096

struct counted_kind {
    struct record_kind kind;
    uint64_t entries;
    LIST_ENTRY(counted_kind) link;
};

static struct counted_kind *find_or_add_kind(struct log_entries *log_entries,
                                             const struct listing *listing)
{
    struct record_kind kind = {listing->space.id,       listing->entry.group,
                               listing->entry.pages,    log_entries->ring,
                               !*listing->space.tenant, listing->entry.annex_pages};
    unsigned bucket = kind.id.bytes[0] % KIND_BUCKETS;
    struct counted_kind *counted;
    LIST_FOREACH (counted, &log_entries->kinds[bucket], link) {
        if (counted->kind.group == kind.group && counted->kind.pages == kind.pages &&
            counted->kind.is_unnamed == kind.is_unnamed &&
            counted->kind.annex_pages == kind.annex_pages &&
            namespace_id_equal(&counted->kind.id, &kind.id))
            return counted;
    }
    counted = malloc(sizeof *counted);
    if (!counted || !(kind.space = namespace_acquire(log_entries->namespaces, &kind.id,
                                                     listing->space.tenant))) {
        free(counted);
        return NULL;
    }
    *counted = (struct counted_kind){.kind = kind};
    pthread_mutex_lock(&log_entries->kinds_lock);
    LIST_INSERT_HEAD(&log_entries->kinds[bucket], counted, link);
    pthread_mutex_unlock(&log_entries->kinds_lock);
    return counted;
}

struct generation_entry *log_entries_make(struct log_entries *log_entries,
                                          const struct listing *listing, uint64_t begin,
                                          uint64_t offset)
{
    struct generation_entry *entry = malloc(sizeof *entry);
    struct counted_kind *counted = entry ? find_or_add_kind(log_entries, listing) : NULL;
    if (!counted) {
        free(entry);
        return NULL;
    }
    counted->entries++;
    *entry = (struct generation_entry){.key = listing->entry.key,
                                       .begin = begin,
                                       .kind = &counted->kind,
                                       .offset = offset,
                                       .stamp = listing->entry.stamp,
                                       .era = listing->entry.era,
                                       .written_after_ms = listing->entry.written_after_ms};
    return entry;
}

void entry_list_append(struct entry_list *list, struct generation_entry *entry)
{
    entry->next = NULL;
    *(list->first ? &list->last->next : &list->first) = entry;
    list->last = entry;
}

static void free_retired(struct log_entries *log_entries)
{
    generations_wait_for_readers();
    pthread_mutex_lock(&log_entries->kinds_lock);
    for (struct generation_entry *entry = log_entries->retired.first, *next; entry; entry = next) {
        struct counted_kind *counted = CONTAINER_OF(entry->kind, struct counted_kind, kind);
        if (--counted->entries == 0) {
            LIST_REMOVE(counted, link);
            namespace_release(log_entries->namespaces, counted->kind.space);
            free(counted);
        }
        next = entry->next;
        free(entry);
    }
    pthread_mutex_unlock(&log_entries->kinds_lock);
    log_entries->retired.first = NULL;
    log_entries->retired_count = 0;
}

bool log_entries_hide(struct log_entries *log_entries, const struct generation_entry *entry)
{
    struct block_name name = entry_name(entry);
    return generations_retire(log_entries->generations, &name, entry_generation(entry));
}

bool log_entries_shows(const struct log_entries *log_entries, const struct generation_entry *entry)
{
    struct block_name name = entry_name(entry);
    return generations_holds(log_entries->generations, &name, entry_generation(entry));
}

void log_entries_retire_first(struct log_entries *log_entries, struct entry_list *list)
{
    struct generation_entry *entry = list->first;
    log_entries_hide(log_entries, entry);
    list->first = entry->next;
    if (entry == log_entries->next_to_announce)
        log_entries->next_to_announce = entry->next;
    if (entry == log_entries->next_to_list)
        log_entries->next_to_list = entry->next;
    if (entry == log_entries->next_to_sweep)
        log_entries->next_to_sweep = entry->next;
    entry_list_append(&log_entries->retired, entry);
    if (++log_entries->retired_count >= RETIRED_PER_GRACE_PERIOD)
        free_retired(log_entries);
}

bool log_entries_announce(struct log_entries *log_entries, bool from_start)
{
    const struct generation_listener *listener = &log_entries->generations->listener;
    struct generation_entry **next = &log_entries->next_to_announce;
    if (from_start)
        *next = log_entries->entries.first;
    for (unsigned i = 0; i < ANNOUNCED_PER_STEP && *next; i++, *next = (*next)->next) {
        struct block_name name = entry_name(*next);
        listener->repeat(listener->context, &name);
    }
    return *next != NULL;
}

void log_entries_free(struct log_entries *log_entries)
{
    while (log_entries->entries.first)
        log_entries_retire_first(log_entries, &log_entries->entries);
    free_retired(log_entries);
}

void log_entries_visit_kinds(struct log_entries *log_entries, kind_visitor *visit, void *context)
{
    pthread_mutex_lock(&log_entries->kinds_lock);
    for (unsigned bucket = 0; bucket < KIND_BUCKETS; bucket++) {
        const struct counted_kind *counted;
        LIST_FOREACH (counted, &log_entries->kinds[bucket], link)
            visit(context, &counted->kind);
    }
    pthread_mutex_unlock(&log_entries->kinds_lock);
}
