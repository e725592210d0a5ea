/* The beginning and the end of a search. */
#include "sidecar/store/ops/search.h"

#include <stdlib.h>

bool search_begin(struct store *store, struct request *request, enum verb verb)
{
    struct space *space = request_space(request);
    struct lease *lease = space ? lease_create(request->member, request->key_count) : NULL;
    if (lease && lease->capacity > MAX_REQUEST_BLOCKS)
        request->outcome = OUTCOME_TOO_MANY_BLOCKS;
    struct search *search =
        lease && request->outcome == OUTCOME_DONE ? malloc(sizeof *search) : NULL;
    if (!search) {
        free(lease);
        return false;
    }
    *search = (struct search){
        .store = store,
        .request = request,
        .space = space,
        .verb = verb,
        .began_ns = store->now_ns,
        .lease = lease,
        .limit = (uint32_t)round_down(request->key_count, space->geometry->key_step),
        .setback = MISS_READ_FAILED,
        .stream = {.id = &space->record->id,
                   .lane = request->member->instance->tenant_number,
                   .priority = verb == VERB_PREFETCH ? READ_AHEAD : READ_AWAITED,
                   .deadline_ns = request->deadline_ns},
    };
    if (verb == VERB_PREFETCH)
        LIST_INSERT_HEAD(&store->prefetches, search, prefetch_link);
    request->state.search = search;
    return true;
}

bool search_is_void(const struct search *search)
{
    return search->request->is_cancelled || search->space->is_dropping ||
           search->space->drops != search->lease->drops;
}

void search_rewind(struct search *search)
{
    search->at = (struct search_cursor){0};
}

/* Takes the pin of the new entry, and ends that of the old. */
void search_set_entry(struct search *search, uint32_t g, uint32_t at, uint32_t entry)
{
    uint32_t *place = &search->lease->groups[g].blocks[at];
    uint32_t old_id = entry_id(*place), id = entry_id(entry);
    *place = entry;
    if (id == old_id)
        return;
    if (id) {
        block_pin(&search->store->blocks, id);
        search->held_pages += search_group(search, g)->pages;
    }
    if (old_id) {
        /* A read that nobody waits for may hang, and must not keep its whole prefix in RAM. */
        const struct block *old = block_at(&search->store->blocks, old_id);
        if (block_is_being_read(old) && old->pins == 2)
            block_leave_parent(search->store, old_id);
        block_unpin(search->store, old_id);
        search->held_pages -= search_group(search, g)->pages;
    }
}

enum step search_trim(struct search *search, uint32_t count, int *budget)
{
    reads_dequeue(&search->store->reads, &search->stream);
    for (uint32_t g = 0; g < search->lease->group_count; g++) {
        const struct group_geometry *group = search_group(search, g);
        struct lease_group *entries = &search->lease->groups[g];
        uint32_t end = count / group->span;
        while (entries->end > end || entries->first < window_start(group, end)) {
            if ((*budget)-- <= 0)
                return STEP_AGAIN;
            search_set_entry(search, g, entries->end > end ? --entries->end : entries->first++, 0);
        }
    }
    return STEP_DONE;
}

void search_end(struct search *search)
{
    struct store *store = search->store;
    struct request *request = search->request;
    reads_end(&store->reads, &search->stream, request->deadline_ns != 0 || request->is_cancelled);
    for (uint32_t i = 0; i < MAX_SOURCES; i++)
        query_release(search->queries[i]);
    if (search->verb == VERB_PREFETCH) {
        LIST_REMOVE(search, prefetch_link);
        store->changes += search->must_give_way;
    }
    if (request->is_cancelled && !request->lease)
        request->outcome = OUTCOME_CANCELLED;
    free(search->lease);
    free(search);
}
