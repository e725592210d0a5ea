/*
 * A save reserves, has the caller copy, then publishes. It goes through its keys in order, all
 * groups abreast, and pins what it has passed: when room runs out, a leading part is what stays.
 */
#include <stdlib.h>

#include "base/clock.h"
#include "sidecar/store/ops/annexes.h"
#include "sidecar/store/ops/checks.h"
#include "sidecar/store/ops/fill.h"
#include "sidecar/store/ops/stale.h"

#define BLOCK_COST 3 /* of reserving a new block, and of publishing it */
#define ANNEX_PAGE_COST 16

enum phase {
    PHASE_BEGIN,
    PHASE_RESERVE,
    PHASE_PUBLISH,
    PHASE_COUNT,
};

struct saved_block {
    uint32_t id;
    uint32_t first_key;
    bool copying; /* by this request */
};

struct save_group {
    const uint32_t *engine_block; /* the next one */
    uint32_t first_key;           /* of the next block */
};

struct save {
    struct save_group groups[MAX_GROUPS];
    uint32_t parent; /* pinned, which also keeps all the blocks before it */
    uint32_t drops;  /* of the namespace, when the save began */
    uint32_t era;    /* nothing up to which has erased it */
    struct block_stamp stamp;
    int64_t deadline_ns, began_ns;
    bool awaits_check;
    bool is_declined; /* some block was */
    struct chain chain;
    struct policy_cursor cursor;
    uint32_t block_count;
    struct saved_block blocks[];
};

static void cut_short(struct store *store, struct request *request, uint32_t kept_keys)
{
    struct key last = request->keys[request->key_count - 1];
    request_space(request)->cut_saves[last.low % REMEMBERED_SAVES] = last;
    store->stats.dropped_saves++;
    request->count = MIN(request->count, kept_keys);
    request->state.position = request->key_count;
}

/*
 * The next chunk of a prefix that found no room would evict the tail of that very prefix, and
 * could never hit. Any other chunk without its parent is kept: the parent may yet come.
 */
static void find_parent(struct store *store, struct request *request)
{
    const struct space *space = request_space(request);
    struct key key = *request->parent;
    uint32_t g = geometry_chained_group(space->geometry);
    bool has_chain = !space->geometry->groups[g].window;
    uint32_t id = has_chain ? index_find(&store->blocks.index, space_kind(space, g), key) : 0;
    request->state.save->chain.last = request->state.save->parent = id;
    if (id)
        block_pin(&store->blocks, id);
    else if (has_chain && key_equal(space->cut_saves[key.low % REMEMBERED_SAVES], key))
        cut_short(store, request, 0);
}

/* Chunks can pass each other on their way here. The late one then links the early one. */
static void note_orphan(const struct store *store, const struct request *request, uint32_t id)
{
    const struct block *block = block_at(&store->blocks, id);
    request_space(request)->orphans[request->parent->low % REMEMBERED_SAVES] =
        (struct orphan){*request->parent, block->key, block->kind};
}

static void adopt_orphan(struct store *store, struct request *request)
{
    struct key last = request->keys[request->key_count - 1];
    const struct orphan *orphan = &request_space(request)->orphans[last.low % REMEMBERED_SAVES];
    if (!request->state.save->chain.last || request->count < request->key_count ||
        !key_equal(orphan->parent, last))
        return;
    uint32_t id = index_find(&store->blocks.index, orphan->kind, orphan->key);
    if (id)
        block_adopt(store, &request->state.save->chain, id);
}

static bool begin(struct store *store, struct request *request)
{
    store->stats.saves++;
    if (!request_space(request) || request->key_count == 0)
        return false;
    struct prompt chunk = {request_space(request), request->keys, request->key_count};
    uint64_t turn = policy_begin_save(store->policy, chunk, request->parent);
    const struct geometry *geometry = request_space(request)->geometry;
    size_t capacity = 0;
    for (uint32_t g = 0; g < geometry->group_count; g++)
        capacity += request->key_count / geometry->groups[g].span;
    struct save *save = malloc(sizeof *save + capacity * sizeof *save->blocks);
    if (!save) {
        request->outcome = OUTCOME_NO_MEMORY;
        return false;
    }
    *save = (struct save){.cursor = {turn}};
    save->began_ns = store->now_ns;
    store->transfers++;
    save->deadline_ns =
        MIN(request->deadline_ns, clock_after(store->now_ns, store->config.shard_timeout_ns));
    save->drops = request_space(request)->drops;
    save->era = MIN(request->save.has_era ? request->save.era : UINT32_MAX, store->erasures.count);
    uint64_t tag = request->save.tag ? stamp_hash_tag(request->member->instance->tenant->name,
                                                      request->save.tag, request->save.tag_bytes)
                                     : 0;
    save->stamp = stamp_new(store, request_space(request), tag, request->save.ttl_ms);
    const uint32_t *engine_blocks = request->blocks;
    for (uint32_t g = 0; g < geometry->group_count; g++) {
        save->groups[g] = (struct save_group){.engine_block = engine_blocks};
        engine_blocks += request->key_count / geometry->groups[g].span;
    }
    request->state.save = save;
    request->count = request->key_count;
    if (request->parent)
        find_parent(store, request);
    return true;
}

static bool is_erased(const struct store *store, const struct request *request)
{
    const struct space *space = request_space(request);
    struct save *save = request->state.save;
    if (space->is_dropping || space->drops != save->drops)
        return true;
    if (save->era < store->erasures.count &&
        erasure_list_match(&store->erasures, &space->record->id, space->record->tenant,
                           save->stamp.tag)
                .era > save->era)
        return true;
    save->era = store->erasures.count;
    return false;
}

/* An annex leaves only with its block, which may have the stamp of an earlier save. */
static bool goes_no_later(const struct block_stamp *block, const struct block_stamp *save)
{
    return (!save->tag || save->tag == block->tag) &&
           stamp_expiry_ms(block, 0) <= stamp_expiry_ms(save, 0);
}

/* A block has the annex of the key that names it. */
static struct annex annex_of(const struct request *request, const struct key *key)
{
    const uint32_t *ends = request->save.annex_ends;
    if (!ends)
        return (struct annex){0};
    size_t at = (size_t)(key - request->keys);
    uint32_t start = at ? ends[at - 1] : 0;
    return (struct annex){request->save.annexes + start, ends[at] - start};
}

/* A new block in the index, with one pin, or 0. A read of its key goes on outside the index. */
static uint32_t reserve_new(struct store *store, struct request *request, uint32_t g,
                            struct key key, uint32_t being_read, int *budget)
{
    struct space *space = request_space(request);
    uint32_t id = block_reserve(store, space, g, key, request->zone, budget);
    if (!id)
        return 0;
    if (being_read)
        index_remove(&store->blocks.index, being_read);
    if (!block_enter(store, id)) {
        block_unpin(store, id);
        return 0;
    }
    block_zero_padding(store, id);
    uint32_t first_key = request->state.save->groups[g].first_key;
    if (first_key > 0 || request->parent)
        block_set_parent_key(store, id,
                             first_key ? request->keys[first_key - 1] : *request->parent);
    *block_stamp(store, id) = request->state.save->stamp;
    block_note_stamp(store, space, id);
    policy_admit(store->policy, request->state.save->cursor.turn, id);
    if (space->geometry->shard_count > 1)
        fill_begin(store, id);
    *budget -= BLOCK_COST;
    return id;
}

/* A block from the pool file is no duplicate until it is verified. Those after it will be next. */
static enum room await_check(struct store *store, struct request *request, uint32_t g,
                             const struct key *key, int *budget)
{
    const struct space *space = request_space(request);
    const struct group_geometry *group = &space->geometry->groups[g];
    struct save *save = request->state.save;
    size_t keys_left = (size_t)(request->keys + request->key_count - key);
    for (size_t i = 0;
         i * group->span < keys_left && i < PAGE_JOB_BLOCKS && i * group->pages < CHECK_AHEAD_PAGES;
         i++, --*budget)
        check_demand(store, block_find_fresh(store, space, g, key[i * group->span]));
    request->wake_ns = check_deadline(MIN(save->deadline_ns, request->deadline_ns), save->began_ns);
    save->awaits_check = store->now_ns < request->wake_ns;
    return save->awaits_check ? ROOM_LATER : ROOM_NONE;
}

static void note_no_room(struct store *store, struct space *space, uint32_t g, struct key key)
{
    uint32_t pages = space->geometry->groups[g].pages;
    policy_note_no_room(store->policy, space, g, key);
    if (pages <= space->share->page_limit)
        return;
    store->stats.oversized_blocks++;
    if (!space->was_oversized)
        store_notify(store, (struct store_notice){NOTICE_OVERSIZED, space->record, pages,
                                                  space->share->page_limit,
                                                  space->share->number != COMMON_SHARE});
    space->was_oversized = true;
}

/*
 * Pins the block under `key`. A read of it may stall for as long as its disk does, and these bytes
 * are at hand, so the save waits for the read only if there is no room for both.
 */
static enum room find_or_reserve(struct store *store, struct request *request, uint32_t g,
                                 const struct key *key, struct saved_block *saved, int *budget)
{
    struct space *space = request_space(request);
    const struct group_geometry *group = &space->geometry->groups[g];
    uint32_t id = index_find_in_sequence(&store->blocks.index, space_kind(space, g), key,
                                         group->span, request->keys + request->key_count);
    if (block_is_stale(store, space, id)) {
        if (!block_remove_stale(store, id))
            return ROOM_NONE;
        id = 0;
    }
    if (block_is_unverified(block_at(&store->blocks, id)))
        return await_check(store, request, g, key, budget);
    if (!id && policy_declines(store->policy, space, request->state.save->cursor.turn, group->pages,
                               budget))
        return ROOM_DECLINED;
    if (!id || block_is_being_read(block_at(&store->blocks, id))) {
        enum room room = block_make_room(
            store, space->share, group->pages + annex_pages(annex_of(request, key).bytes), budget);
        if (room == ROOM_LATER)
            return room;
        saved->id = room == ROOM_READY ? reserve_new(store, request, g, *key, id, budget) : 0;
    }
    if (saved->id) {
        saved->copying = space->geometry->shard_count == 1 ||
                         fill_claim(store, saved->id, request->member->shard);
    } else if (id) {
        block_pin(&store->blocks, saved->id = id);
        saved->copying = fill_claim(store, id, request->member->shard);
    } else {
        note_no_room(store, space, g, *key);
    }
    return saved->id ? ROOM_READY : ROOM_NONE;
}

static enum room reserve_block(struct store *store, struct request *request, uint32_t g,
                               const struct key *key, int *budget)
{
    const struct group_geometry *geometry = &request_space(request)->geometry->groups[g];
    struct save *save = request->state.save;
    struct save_group *group = &save->groups[g];
    struct saved_block saved = {.first_key = group->first_key};
    enum room room = find_or_reserve(store, request, g, key, &saved, budget);
    if (room != ROOM_READY)
        return room;
    save->blocks[save->block_count++] = saved;
    if (!geometry->window && request->parent && !save->chain.last)
        note_orphan(store, request, saved.id);
    if (!geometry->window)
        chain_append(store, &save->chain, saved.id);
    policy_touch(store->policy, &save->cursor, saved.id);
    if (request->save.annex_ends && goes_no_later(block_stamp(store, saved.id), &save->stamp)) {
        struct annex annex = annex_of(request, key);
        block_give_annex(store, saved.id, annex);
        *budget -= (int)annex_pages(annex.bytes) * ANNEX_PAGE_COST;
    }

    struct transfer_block copy = {.shape = &geometry->shapes[request->member->shard],
                                  .group = g,
                                  .engine_block = *group->engine_block};
    if (!saved.copying)
        store->stats.duplicate_blocks++;
    else if (!block_add_to_transfer(&store->blocks, saved.id, copy, &request->transfer))
        request->outcome = OUTCOME_NO_MEMORY;
    return request->outcome == OUTCOME_DONE ? ROOM_READY : ROOM_NONE;
}

/* No hit can do without a block of a group that has no window, so it counts only if it is held. */
static void pass_over_block(const struct store *store, struct request *request, uint32_t g,
                            const struct key *key)
{
    const struct space *space = request_space(request);
    if (space->geometry->groups[g].window)
        return;
    uint32_t id = index_find(&store->blocks.index, space_kind(space, g), *key);
    if (!id || block_is_stale(store, space, id) ||
        fill_shard_state(store, id, request->member->shard) != SHARD_HELD)
        request->count = MIN(request->count, request->state.save->groups[g].first_key);
}

static enum room decline_block(struct store *store, struct request *request, uint32_t g,
                               const struct key *key, int *budget)
{
    struct save *save = request->state.save;
    store->stats.declined_saves += !save->is_declined;
    save->is_declined = true;
    policy_note_declined(store->policy, request_space(request), save->cursor.turn, g, *key);
    request->count = MIN(request->count, save->groups[g].first_key);
    --*budget;
    return ROOM_READY;
}

/* Reserves the blocks that end with the next key, or those of them that the budget pays for. */
static void reserve_key(struct store *store, struct request *request, int *budget)
{
    const struct geometry *geometry = request_space(request)->geometry;
    const struct key *key = &request->keys[request->state.position];
    uint32_t end = request->state.position + 1;
    for (uint32_t g = 0; g < geometry->group_count; g++) {
        struct save_group *group = &request->state.save->groups[g];
        if (group->first_key + geometry->groups[g].span != end)
            continue;
        enum room room = ROOM_READY;
        if (*group->engine_block == NO_BLOCK)
            pass_over_block(store, request, g, key);
        else
            room = reserve_block(store, request, g, key, budget);
        if (room == ROOM_DECLINED)
            room = decline_block(store, request, g, key, budget);
        if (room == ROOM_NONE)
            cut_short(store, request, group->first_key);
        if (room != ROOM_READY)
            return;
        group->engine_block++;
        group->first_key = end;
    }
    *budget -= (int)geometry->group_count;
    request->state.position = end;
}

static bool publish(struct store *store, struct request *request, int *budget)
{
    const struct save *save = request->state.save;
    bool copied = request->outcome == OUTCOME_DONE;
    for (; request->state.position < save->block_count; request->state.position++) {
        if ((*budget)-- <= 0)
            return false;
        const struct saved_block *saved = &save->blocks[request->state.position];
        if (saved->copying) {
            fill_finish(store, saved->id, request->member->shard, copied);
            store->stats.saved_blocks += copied;
            *budget -= BLOCK_COST;
        }
    }
    return true;
}

/* Another block has the key if a read of it came first. */
static enum shard_state state_of(const struct store *store, const struct request *request,
                                 uint32_t id)
{
    const struct block *block = block_at(&store->blocks, id);
    enum shard_state state = fill_shard_state(store, id, request->member->shard);
    bool is_replaced =
        state != SHARD_HELD && block_find_published(&store->blocks, request_space(request),
                                                    block_group(block), block->key);
    return is_replaced ? SHARD_HELD : state;
}

/*
 * A block that another request is copying counts only if that copy ends by the deadline. No copy
 * waits for anything here, so this wait cannot be circular.
 */
static enum step count_and_unpin(struct store *store, struct request *request, int *budget)
{
    const struct save *save = request->state.save;
    for (; request->state.position < save->block_count; request->state.position++) {
        if ((*budget)-- <= 0)
            return STEP_AGAIN;
        const struct saved_block *saved = &save->blocks[request->state.position];
        enum shard_state state = state_of(store, request, saved->id);
        if (state == SHARD_COMING && request->outcome == OUTCOME_DONE &&
            store->now_ns < MIN(save->deadline_ns, request->deadline_ns)) {
            request->wake_ns = save->deadline_ns;
            return STEP_WAIT;
        }
        if (state != SHARD_HELD)
            request->count = MIN(request->count, saved->first_key);
        block_unpin(store, saved->id);
    }
    return STEP_DONE;
}

static void finish(struct store *store, struct request *request)
{
    const struct geometry *geometry = request_space(request)->geometry;
    struct save *save = request->state.save;
    if (save->parent)
        block_unpin(store, save->parent);
    request->count =
        is_erased(store, request) ? 0 : (uint32_t)round_down(request->count, geometry->key_step);
    transfer_free(&request->transfer);
    free(save);
    store_end_transfer(store);
}

static void enter(struct request *request, enum phase phase)
{
    request->state.phase = phase;
    request->state.position = 0;
}

enum step store_save(struct store *store, struct request *request, int *budget)
{
    if (request->state.phase == PHASE_BEGIN) {
        if (!begin(store, request))
            return STEP_DONE;
        request->state.phase = PHASE_RESERVE;
    }
    if (request->state.phase == PHASE_RESERVE) {
        while (request->state.position < request->key_count) {
            if (*budget <= 0)
                return STEP_AGAIN;
            if (is_erased(store, request))
                request->state.position = request->key_count;
            else
                reserve_key(store, request, budget);
            if (request->state.save->awaits_check) {
                request->state.save->awaits_check = false;
                return STEP_WAIT;
            }
        }
        if (!is_erased(store, request))
            adopt_orphan(store, request);
        enter(request, PHASE_PUBLISH);
        if (request->transfer.block_count && request->outcome == OUTCOME_DONE)
            return STEP_COPY;
    }
    if (request->state.phase == PHASE_PUBLISH) {
        if (!publish(store, request, budget))
            return STEP_AGAIN;
        enter(request, PHASE_COUNT);
    }
    enum step step = count_and_unpin(store, request, budget);
    if (step == STEP_DONE)
        finish(store, request);
    return step;
}
