/* Finding what ended a lookup's hit, for `ipcctl why`. */
#include "sidecar/store/ops/fill.h"
#include "sidecar/store/ops/search.h"
#include "sidecar/store/ops/stale.h"

/* A group with a window is stored only here and there, so the block that it lacks may lie ahead. */
#define WINDOW_BLOCKS_SEARCHED 16

static enum miss_cause cause_in_index(const struct store *store, struct instance *instance,
                                      const struct block *block)
{
    uint64_t all = geometry_all_shards(instance->space->geometry);
    uint64_t absent = block->fill ? all & ~store->fills[block->fill].claimed : 0;
    if (absent)
        instance->misses.absent_shards = absent;
    return absent ? MISS_SHARD : MISS_BEING_SAVED;
}

static enum miss_cause cause_of_block(const struct store *store, struct instance *instance,
                                      uint32_t group, struct key key)
{
    static const enum miss_cause causes[] = {
        [LOSS_EVICTED] = MISS_EVICTED,     [LOSS_EXPIRED] = MISS_SHARD,
        [LOSS_NO_ROOM] = MISS_NO_ROOM,     [LOSS_DROPPED] = MISS_DROPPED,
        [LOSS_UNKNOWN] = MISS_NEVER_SAVED,
    };
    const struct space *space = instance->space;
    struct tier *tier = store->config.tier;
    struct tier_copy copy;
    uint32_t id = index_find(&store->blocks.index, space_kind(space, group), key);
    if (block_is_stale(store, space, id))
        return MISS_DROPPED;
    if (id && block_state(block_at(&store->blocks, id)) == BLOCK_FILLING)
        return cause_in_index(store, instance, block_at(&store->blocks, id));
    if (id)
        return MISS_CAUSES;
    if (tier && tier->find(tier, &(struct block_name){&space->record->id, group, key}, &copy))
        return copy.holder ? MISS_CAUSES : MISS_READ_FAILED;
    return causes[policy_recall(store->policy, space, group, key)];
}

/* Then a block that this host never had may still be at a peer. */
static bool lacks_directory(const struct store *store, const struct request *request)
{
    for (uint32_t i = 0; i < MAX_SOURCES && !request->is_ram_only; i++) {
        struct source *source = store->config.sources[i];
        const struct source_query *query = request->state.search->queries[i];
        if (source && source->is_remote &&
            (query && !query->is_pending ? query->is_unanswered
                                         : source->is_reachable && !source->is_reachable(source)))
            return true;
    }
    return false;
}

/* The lookup still has time, so it was not a read that came too late. */
static bool gave_up_on_directory(const struct store *store, const struct request *request)
{
    const struct search *search = request->state.search;
    return search->gave_up_on_remote && !search->must_give_way && !request->is_cancelled &&
           store->now_ns < request->deadline_ns;
}

/* Looks at the blocks that a hit one step longer would need. The first known cause counts. */
static enum miss_cause diagnose(const struct store *store, const struct request *request)
{
    struct instance *instance = request->member->instance;
    const struct geometry *geometry = instance->space->geometry;
    struct missed_block missed = {.group = MAX_GROUPS};
    for (uint32_t g = 0; g < geometry->group_count; g++) {
        const struct group_geometry *group = &geometry->groups[g];
        uint32_t at = request->count / group->span;
        uint32_t end = (request->count + geometry->key_step) / group->span;
        if (group->window)
            end = MIN(end + WINDOW_BLOCKS_SEARCHED, request->key_count / group->span);
        for (; at < end; at++) {
            struct key key = request->keys[(at + 1) * group->span - 1];
            enum miss_cause cause = cause_of_block(store, instance, g, key);
            if (cause == MISS_NEVER_SAVED && missed.group == MAX_GROUPS)
                missed = (struct missed_block){key, g};
            if (cause != MISS_NEVER_SAVED && cause != MISS_CAUSES)
                return cause;
        }
    }
    if (missed.group == MAX_GROUPS)
        return MISS_BEING_SAVED; /* it came while the lookup ran */
    if (lacks_directory(store, request))
        return MISS_DIRECTORY;
    struct misses *misses = &instance->misses;
    misses->never_saved[misses->counts.lookups[MISS_NEVER_SAVED] % REMEMBERED_MISSES] = missed;
    return MISS_NEVER_SAVED;
}

void miss_note(struct store *store, const struct request *request, enum miss_cause known)
{
    struct instance *instance = request->member->instance;
    uint32_t step = instance->space ? instance->space->geometry->key_step : 1;
    uint64_t keys = round_down(request->key_count, step) - request->count;
    if (keys == 0)
        return;
    enum miss_cause cause = !instance->space       ? MISS_SHARD
                            : known == MISS_CAUSES ? diagnose(store, request)
                                                   : known;
    if (cause == MISS_DEADLINE && gave_up_on_directory(store, request))
        cause = MISS_DIRECTORY;
    struct miss_counts *counts[] = {&instance->misses.counts,
                                    &store->tenant_misses[instance->tenant_number]};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        counts[i]->lookups[cause]++;
        counts[i]->keys[cause] += keys;
    }
}

uint32_t store_count_misses_held(const struct store *store, const struct misses *misses,
                                 const struct namespace_id *id)
{
    uint32_t held = 0;
    for (uint32_t i = 0; i < misses_remembered(misses); i++) {
        const struct missed_block *missed = &misses->never_saved[i];
        held += store_tiers_of(store, &(struct block_name){id, missed->group, missed->key}) != 0;
    }
    return held;
}
