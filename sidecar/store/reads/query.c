/* Asking a source where blocks are. */
#include <stdlib.h>

#include "sidecar/store/reads/reads.h"

#define ARRAYS_PER_GROUP 4

/* With keys of its own, since an operation does not wait for a source that is slow to answer. */
struct source_query *query_create(struct reads *reads, struct source *source,
                                  const struct space *space, uint32_t key_count)
{
    const struct geometry *geometry = space->geometry;
    size_t block_count = 0;
    for (uint32_t g = 0; g < geometry->group_count; g++)
        block_count += key_count / geometry->groups[g].span;
    size_t choice_count = source->is_remote ? block_count : 0;
    size_t array_bytes = choice_count * sizeof(struct holder_sets) + ARRAYS_PER_GROUP * block_count;
    struct source_query *query =
        malloc(sizeof *query + geometry->group_count * sizeof *query->groups +
               key_count * sizeof(struct key) + array_bytes);
    if (!query)
        return NULL;
    *query = (struct source_query){
        .id = space->record->id,
        .tenant = space->record->tenant,
        .keys = (struct key *)&query->groups[geometry->group_count],
        .reads = reads,
        .source = source,
        .references = 1,
        .group_count = geometry->group_count,
    };
    struct holder_sets *choices = memset(query->keys + key_count, 0, array_bytes);
    uint8_t *bytes = (uint8_t *)(choices + choice_count);
    for (uint32_t g = 0; g < query->group_count; g++) {
        const struct group_geometry *group = &geometry->groups[g];
        size_t count = key_count / group->span;
        query->groups[g] =
            (struct query_group){group->span,   group->window != 0, bytes,
                                 bytes + count, bytes + 2 * count,  bytes + 3 * count};
        bytes += ARRAYS_PER_GROUP * count;
        if (source->is_remote) {
            query->groups[g].choices = choices;
            choices += count;
        }
    }
    return query;
}

void query_send(struct source_query *query, const struct key *keys, uint32_t first_key,
                uint32_t end_key, int64_t deadline_ns)
{
    memcpy(query->keys + first_key, keys + first_key, (end_key - first_key) * sizeof *keys);
    for (uint32_t g = 0; g < query->group_count; g++) {
        const struct query_group *group = &query->groups[g];
        size_t first = first_key / group->span, count = (end_key - first_key) / group->span;
        memset(group->holders + first, 0, count);
        if (group->choices)
            memset(group->choices + first, 0, count * sizeof *group->choices);
    }
    query->first_key = first_key;
    query->end_key = end_key;
    query->deadline_ns = deadline_ns;
    query->is_pending = true;
    query->references++;
    query->source->locate(query->source, query);
}

void query_strike(struct source_query *query, uint32_t g, uint32_t at, uint32_t holders)
{
    const struct query_group *group = &query->groups[g];
    if (holder_bit(group->holders[at]) & holders)
        group->holders[at] = 0;
    if (group->choices) {
        group->choices[at].in_ram &= ~holders;
        group->choices[at].on_ssd &= ~holders;
    }
}

void query_release(struct source_query *query)
{
    if (!query || --query->references > 0)
        return;
    if (query->source->forget)
        query->source->forget(query->source, query);
    free(query);
}

void source_located(struct source_query *query)
{
    INVARIANT(query->is_pending, "a source answered a query twice");
    query->is_pending = false;
    query->reads->answered_queries++;
    query_release(query);
}

uint8_t source_query_number(struct source_query *query, struct holder *holder)
{
    uint8_t at = 0;
    while (at < query->holder_count && query->holders[at] != holder)
        at++;
    if (at == MAX_QUERY_HOLDERS)
        return 0;
    if (at == query->holder_count)
        query->holders[query->holder_count++] = holder;
    return at + 1;
}
