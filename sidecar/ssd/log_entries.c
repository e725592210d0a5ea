#include "sidecar/ssd/log_entries.h"

#include <stdlib.h>

#define RETIRED_PER_GRACE_PERIOD 4096

struct counted_kind {
    struct record_kind kind;
    uint64_t entries;
    LIST_ENTRY(counted_kind) link;
};

static struct counted_kind *find_or_add_kind(struct log_entries *log_entries,
                                             const struct block_name *name, uint32_t pages)
{
    unsigned bucket = name->id->bytes[0] % KIND_BUCKETS;
    struct counted_kind *counted;
    LIST_FOREACH (counted, &log_entries->kinds[bucket], link) {
        if (counted->kind.group == name->group && counted->kind.pages == pages &&
            namespace_id_equal(&counted->kind.id, name->id))
            return counted;
    }
    counted = malloc(sizeof *counted);
    if (!counted)
        return NULL;
    *counted = (struct counted_kind){.kind = {*name->id, name->group, pages, log_entries->ring}};
    pthread_mutex_lock(&log_entries->kinds_lock);
    LIST_INSERT_HEAD(&log_entries->kinds[bucket], counted, link);
    pthread_mutex_unlock(&log_entries->kinds_lock);
    return counted;
}

struct generation_entry *log_entries_make(struct log_entries *log_entries,
                                          const struct block_name *name, uint32_t pages,
                                          uint64_t begin)
{
    struct generation_entry *entry = malloc(sizeof *entry);
    struct counted_kind *counted = entry ? find_or_add_kind(log_entries, name, pages) : NULL;
    if (!counted) {
        free(entry);
        return NULL;
    }
    counted->entries++;
    *entry = (struct generation_entry){.key = name->key, .begin = begin, .kind = &counted->kind};
    return entry;
}

void entry_list_append(struct entry_list *list, struct entry_list more)
{
    if (!more.first)
        return;
    *(list->first ? &list->last->next : &list->first) = more.first;
    list->last = more.last;
}

static void free_retired(struct log_entries *log_entries)
{
    generations_wait_for_readers();
    pthread_mutex_lock(&log_entries->kinds_lock);
    for (struct generation_entry *entry = log_entries->retired.first, *next; entry; entry = next) {
        struct counted_kind *counted = CONTAINER_OF(entry->kind, struct counted_kind, kind);
        if (--counted->entries == 0) {
            LIST_REMOVE(counted, link);
            free(counted);
        }
        next = entry->next;
        free(entry);
    }
    pthread_mutex_unlock(&log_entries->kinds_lock);
    log_entries->retired.first = NULL;
    log_entries->retired_count = 0;
}

static bool hide(struct log_entries *log_entries, const struct generation_entry *entry)
{
    struct block_name name = entry_name(entry);
    return generations_retire(log_entries->generations, &name, entry_generation(entry));
}

void log_entries_retire_before(struct log_entries *log_entries, struct entry_list *list,
                               uint64_t position)
{
    for (struct generation_entry *entry; (entry = list->first) && entry->begin < position;) {
        hide(log_entries, entry);
        list->first = entry->next;
        if (entry == log_entries->next_to_announce)
            log_entries->next_to_announce = entry->next;
        entry->next = NULL;
        entry_list_append(&log_entries->retired, (struct entry_list){entry, entry});
        log_entries->retired_count++;
    }
    if (log_entries->retired_count >= RETIRED_PER_GRACE_PERIOD)
        free_retired(log_entries);
}

uint64_t log_entries_hide(struct log_entries *log_entries, const struct entry_list *list,
                          const struct namespace_id *id)
{
    uint64_t count = 0;
    for (const struct generation_entry *entry = list->first; entry; entry = entry->next)
        count += namespace_id_equal(&entry->kind->id, id) && hide(log_entries, entry);
    return count;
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
    log_entries_retire_before(log_entries, &log_entries->entries, UINT64_MAX);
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
