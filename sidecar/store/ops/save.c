/*
 * A save reserves, has the caller copy, then publishes. It goes through its keys in order, all
 * groups abreast, and pins what it has passed: when room runs out, a leading part is what stays.
 */
#include <stdlib.h>

#include "sidecar/store/ops/state.h"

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
    uint32_t g = space->geometry->group_count;
    while (g > 0 && space->geometry->groups[g - 1].window)
        g--;
    uint32_t id = g > 0 ? index_find(&store->index, space_kind(space, g - 1), key) : 0;
    request->state.chain = request->state.save->parent = id;
    if (id)
        block_pin(store, id);
    else if (g > 0 && key_equal(space->cut_saves[key.low % REMEMBERED_SAVES], key))
        cut_short(store, request, 0);
}

/* Chunks can pass each other on their way here. The late one then links the early one. */
static void note_orphan(const struct store *store, const struct request *request, uint32_t id)
{
    const struct block *block = block_at(store, id);
    request_space(request)->orphans[request->parent->low % REMEMBERED_SAVES] =
        (struct orphan){*request->parent, block->key, block->kind};
}

static void adopt_orphan(struct store *store, struct request *request)
{
    struct key last = request->keys[request->key_count - 1];
    const struct orphan *orphan = &request_space(request)->orphans[last.low % REMEMBERED_SAVES];
    if (!request->state.chain || request->count < request->key_count ||
        !key_equal(orphan->parent, last))
        return;
    uint32_t id = index_find(&store->index, orphan->kind, orphan->key);
    if (id && !block_at(store, id)->parent)
        block_adopt(store, request, id);
}

static bool begin(struct store *store, struct request *request)
{
    store->requests++;
    store->stats.saves++;
    if (!request_space(request) || request->key_count == 0)
        return false;
    const struct geometry *geometry = request_space(request)->geometry;
    size_t capacity = 0;
    for (uint32_t g = 0; g < geometry->group_count; g++)
        capacity += request->key_count / geometry->groups[g].span;
    struct save *save = malloc(sizeof *save + capacity * sizeof *save->blocks);
    if (!save) {
        request->outcome = OUTCOME_NO_MEMORY;
        return false;
    }
    save->block_count = save->parent = 0;
    save->drops = request_space(request)->drops;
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

static unsigned traits_of_new_block(const struct store *store, const struct request *request)
{
    const struct save *save = request->state.save;
    uint32_t keys_left = request->key_count - request->state.position + 1;
    uint32_t before = request->state.chain || !save->block_count
                          ? request->state.chain
                          : save->blocks[save->block_count - 1].id;
    return before ? traits_of_run_after(block_at(store, before)->traits, keys_left)
                  : traits_of_run(keys_left);
}

/* The block under `key`, pinned, or 0 for lack of room. */
static uint32_t find_or_reserve(struct store *store, struct request *request, uint32_t g,
                                const struct key *key, bool *copying, int *budget)
{
    struct space *space = request_space(request);
    uint32_t id =
        index_find_in_sequence(&store->index, space_kind(space, g), key,
                               space->geometry->groups[g].span, request->keys + request->key_count);
    /* A read may stall for as long as its disk does, and these bytes are at hand. */
    if (id && block_is_being_read(block_at(store, id))) {
        block_drop(store, id);
        id = 0;
    }
    if (id) {
        block_pin(store, id);
    } else {
        id = block_reserve(store, space, g, *key, request->zone, budget);
        *copying = true;
        if (id)
            policy_admit(store, id, traits_of_new_block(store, request));
        if (!id || space->geometry->shard_count == 1)
            return id;
        fill_begin(store, id);
    }
    *copying = fill_claim(store, id, request->member->shard);
    return id;
}

static bool reserve_block(struct store *store, struct request *request, uint32_t g,
                          const struct key *key, int *budget)
{
    const struct group_geometry *geometry = &request_space(request)->geometry->groups[g];
    struct save *save = request->state.save;
    struct save_group *group = &save->groups[g];
    struct saved_block saved = {.first_key = group->first_key};
    saved.id = find_or_reserve(store, request, g, key, &saved.copying, budget);
    if (!saved.id)
        return false;
    save->blocks[save->block_count++] = saved;
    if (!geometry->window && request->parent && !request->state.chain)
        note_orphan(store, request, saved.id);
    block_use(store, request, saved.id, !geometry->window);

    struct transfer_block copy = {.shape = &geometry->shapes[request->member->shard],
                                  .group = g,
                                  .engine_block = *group->engine_block};
    if (!saved.copying)
        store->stats.duplicate_blocks++;
    else if (!block_add_to_transfer(store, saved.id, copy, &request->transfer))
        request->outcome = OUTCOME_NO_MEMORY;
    return request->outcome == OUTCOME_DONE;
}

/* No hit can do without a block of a group that has no window, so it counts only if it is held. */
static void pass_over_block(const struct store *store, struct request *request, uint32_t g,
                            const struct key *key)
{
    const struct space *space = request_space(request);
    if (space->geometry->groups[g].window)
        return;
    uint32_t id = index_find(&store->index, space_kind(space, g), *key);
    if (!id || fill_shard_state(store, id, request->member->shard) != SHARD_HELD)
        request->count = MIN(request->count, request->state.save->groups[g].first_key);
}

/* Reserves the blocks that end with the next key. */
static void reserve_key(struct store *store, struct request *request, int *budget)
{
    const struct geometry *geometry = request_space(request)->geometry;
    const struct key *key = &request->keys[request->state.position++];
    for (uint32_t g = 0; g < geometry->group_count; g++, --*budget) {
        struct save_group *group = &request->state.save->groups[g];
        if (group->first_key + geometry->groups[g].span != request->state.position)
            continue;
        if (*group->engine_block == NO_BLOCK) {
            pass_over_block(store, request, g, key);
        } else if (!reserve_block(store, request, g, key, budget)) {
            cut_short(store, request, group->first_key);
            return;
        }
        group->engine_block++;
        group->first_key = request->state.position;
    }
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
        }
    }
    return true;
}

/*
 * A block that another request is copying counts only once that copy ends. No copy waits for
 * anything here, so this wait cannot be circular.
 */
static enum step count_and_unpin(struct store *store, struct request *request, int *budget)
{
    const struct save *save = request->state.save;
    for (; request->state.position < save->block_count; request->state.position++) {
        if ((*budget)-- <= 0)
            return STEP_AGAIN;
        const struct saved_block *saved = &save->blocks[request->state.position];
        enum shard_state state = fill_shard_state(store, saved->id, request->member->shard);
        if (state == SHARD_COMING && request->outcome == OUTCOME_DONE)
            return STEP_WAIT;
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
    request->count = (uint32_t)round_down(request->count, geometry->key_step);
    transfer_free(&request->transfer);
    free(save);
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
            if (request->state.save->drops != request_space(request)->drops)
                cut_short(store, request, 0);
            else
                reserve_key(store, request, budget);
        }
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
