#include "sidecar/ssd/log_entries.h"

#include <stdlib.h>

#define RETIRED_PER_GRACE_PERIOD 4096

struct counted_kind {
    struct record_kind kind;
    uint64_t entries;
    LIST_ENTRY(counted_kind) link;
};

static struct counted_kind *find_or_add_kind(struct residents *residents,
                                             const struct block_name *name, uint32_t pages)
{
    unsigned bucket = name->id->bytes[0] % KIND_BUCKETS;
    struct counted_kind *counted;
    LIST_FOREACH (counted, &residents->kinds[bucket], link) {
        if (counted->kind.group == name->group && counted->kind.pages == pages &&
            namespace_id_equal(&counted->kind.id, name->id))
            return counted;
    }
    counted = malloc(sizeof *counted);
    if (!counted)
        return NULL;
    *counted = (struct counted_kind){.kind = {*name->id, name->group, pages, residents->ring}};
    pthread_mutex_lock(&residents->kinds_lock);
    LIST_INSERT_HEAD(&residents->kinds[bucket], counted, link);
    pthread_mutex_unlock(&residents->kinds_lock);
    return counted;
}

struct generation_entry *residents_make(struct residents *residents, const struct block_name *name,
                                        uint32_t pages, uint64_t begin)
{
    struct generation_entry *entry = malloc(sizeof *entry);
    struct counted_kind *counted = entry ? find_or_add_kind(residents, name, pages) : NULL;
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

static void free_retired(struct residents *residents)
{
    generations_wait_for_readers();
    pthread_mutex_lock(&residents->kinds_lock);
    for (struct generation_entry *entry = residents->retired.first, *next; entry; entry = next) {
        struct counted_kind *counted = CONTAINER_OF(entry->kind, struct counted_kind, kind);
        if (--counted->entries == 0) {
            LIST_REMOVE(counted, link);
            free(counted);
        }
        next = entry->next;
        free(entry);
    }
    pthread_mutex_unlock(&residents->kinds_lock);
    residents->retired.first = NULL;
    residents->retired_count = 0;
}

static bool hide(struct residents *residents, const struct generation_entry *entry)
{
    struct block_name name = entry_name(entry);
    return generations_retire(residents->generations, &name, entry_generation(entry));
}

void residents_retire_before(struct residents *residents, struct entry_list *list,
                             uint64_t position)
{
    for (struct generation_entry *entry; (entry = list->first) && entry->begin < position;) {
        hide(residents, entry);
        list->first = entry->next;
        if (entry == residents->next_to_announce)
            residents->next_to_announce = entry->next;
        entry->next = NULL;
        entry_list_append(&residents->retired, (struct entry_list){entry, entry});
        residents->retired_count++;
    }
    if (residents->retired_count >= RETIRED_PER_GRACE_PERIOD)
        free_retired(residents);
}

uint64_t residents_hide(struct residents *residents, const struct entry_list *list,
                        const struct namespace_id *id)
{
    uint64_t count = 0;
    for (const struct generation_entry *entry = list->first; entry; entry = entry->next)
        count += namespace_id_equal(&entry->kind->id, id) && hide(residents, entry);
    return count;
}

bool residents_announce(struct residents *residents, bool from_start)
{
    const struct generation_listener *listener = &residents->generations->listener;
    struct generation_entry **next = &residents->next_to_announce;
    if (from_start)
        *next = residents->entries.first;
    for (unsigned i = 0; i < ANNOUNCED_PER_STEP && *next; i++, *next = (*next)->next) {
        struct block_name name = entry_name(*next);
        listener->repeat(listener->context, &name);
    }
    return *next != NULL;
}

void residents_free(struct residents *residents)
{
    residents_retire_before(residents, &residents->entries, UINT64_MAX);
    free_retired(residents);
}

void residents_visit_kinds(struct residents *residents, kind_visitor *visit, void *context)
{
    pthread_mutex_lock(&residents->kinds_lock);
    for (unsigned bucket = 0; bucket < KIND_BUCKETS; bucket++) {
        const struct counted_kind *counted;
        LIST_FOREACH (counted, &residents->kinds[bucket], link)
            visit(context, &counted->kind);
    }
    pthread_mutex_unlock(&residents->kinds_lock);
}
