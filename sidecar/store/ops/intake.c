/*
 * A drain gets what is free or reclaimable in a share, and may evict the half of the share that was
 * used longest ago. It evicts nothing that was used since it began, which covers its own blocks.
 * Beyond that, its blocks pass through a small part of RAM to the SSD, where it may likewise
 * displace half.
 */
#include "sidecar/store/ops/intake.h"

#include <stdlib.h>

#include "sidecar/store/ops/annexes.h"
#include "sidecar/store/ops/checks.h"
#include "sidecar/store/ops/keep.h"
#include "sidecar/store/ops/stale.h"

#define READ_COST 12
#define FIND_COST 4
#define PASSING_BLOCKS 1024
#define PASSING_DIVISOR 8 /* of the share */

struct slot_ref {
    struct key key;
    uint32_t id, pages;
};

/* What the drain has done to one share. */
struct share_use {
    uint64_t evicted_pages, cleared_pages;
    uint64_t turn; /* of all that it takes. Each block is evicted sooner than the one before. */
    /* The latest that go to the SSD. They make room for later ones once they are there. */
    struct slot_ref passing[PASSING_BLOCKS];
    uint32_t first_passing, passing_count;
    uint64_t passing_pages;
};

struct intake {
    struct store *store;
    struct source_query *query;
    uint8_t refusers[LISTED_BLOCKS];
    struct share_use *uses[1 + MAX_TENANTS];
    struct ssd_use {
        bool is_measured;
        uint64_t left_bytes;
    } ssd_uses[MAX_TENANTS];

    /* Of the list at hand. A round goes through all of it, and is repeated while that helps. */
    struct block_list *list;
    struct space *space; /* held as by a slot */
    struct share_use *use;
    uint32_t drops;
    const struct geometry *geometry;
    struct read_stream stream;
    uint32_t ids[LISTED_BLOCKS]; /* pinned from its start until it is settled, or 0 */
    bool is_read[LISTED_BLOCKS];
    uint32_t started, settled;
    bool has_gained, has_missed;
};

struct intake *intake_create(struct store *store, struct source *source)
{
    struct intake *intake = calloc(1, sizeof *intake);
    struct source_query *query = calloc(1, sizeof *query + MAX_GROUPS * sizeof *query->groups);
    if (!intake || !query) {
        free(intake);
        free(query);
        return NULL;
    }
    *query = (struct source_query){.reads = &store->reads, .source = source, .references = 1};
    for (; query->group_count < MAX_GROUPS; query->group_count++)
        query->groups[query->group_count].refusers = intake->refusers;
    intake->store = store;
    intake->query = query;
    return intake;
}

struct source_query *intake_query(struct intake *intake)
{
    return intake->query;
}

/* Batches that are still out keep the query, and as it is pending they note nothing in it. */
void intake_destroy(struct intake *intake)
{
    intake->query->is_pending = true;
    query_release(intake->query);
    for (size_t i = 0; i < COUNT_OF(intake->uses); i++)
        free(intake->uses[i]);
    free(intake);
}

/* ---- Room ---- */

/* The block, if its slot still has it; or NULL. */
static const struct block *follow(const struct intake *intake, const struct slot_ref *ref)
{
    const struct blocks *blocks = &intake->store->blocks;
    const struct block *block = block_at(blocks, ref->id);
    bool is_block = block_is_published(block) || block_state(block) == BLOCK_FILLING;
    return is_block && key_equal(block->key, ref->key) &&
                   space_of(blocks, block)->share == intake->space->share
               ? block
               : NULL;
}

static bool is_on_ssd(const struct store *store, const struct block_name *name)
{
    struct tier *tier = store->config.tier;
    struct tier_copy copy;
    return tier && tier->find(tier, name, &copy) && copy.holder;
}

static uint64_t *ssd_left_bytes(struct intake *intake)
{
    struct tier *tier = intake->store->config.tier;
    const struct tenant *tenant = intake->space->tenant;
    struct ssd_use *use = &intake->ssd_uses[tenant - intake->store->blocks.tenants];
    if (tier && !use->is_measured) {
        struct tier_share share = tier->share(tier, tenant->name);
        *use = (struct ssd_use){true, MAX(share.free_bytes, share.bytes / 2)};
    }
    return &use->left_bytes;
}

static void forget_oldest_passing(struct share_use *use)
{
    use->passing_pages -= use->passing[use->first_passing].pages;
    use->first_passing = (use->first_passing + 1) % PASSING_BLOCKS;
    use->passing_count--;
}

static void note_passing(struct intake *intake, struct slot_ref ref)
{
    struct share_use *use = intake->use;
    while (use->passing_count == PASSING_BLOCKS ||
           (use->passing_count > 0 &&
            use->passing_pages + ref.pages > intake->space->share->page_limit / PASSING_DIVISOR))
        forget_oldest_passing(use);
    use->passing[(use->first_passing + use->passing_count++) % PASSING_BLOCKS] = ref;
    use->passing_pages += ref.pages;
}

/* False if it has yet to be written. */
static bool evict_oldest_passing(struct intake *intake, int *budget)
{
    struct store *store = intake->store;
    const struct slot_ref *ref = &intake->use->passing[intake->use->first_passing];
    const struct block *block = follow(intake, ref);
    if (block) {
        struct block_name name = block_name_of(&store->blocks, block);
        if (block->flags & BLOCK_QUEUED ||
            (block->pins > block_is_kept(store, ref->id) && store->writes_out))
            return false;
        if (!block->pins && is_on_ssd(store, &name))
            block_evict(store, intake->space->share, ref->id, budget);
    }
    forget_oldest_passing(intake->use);
    return true;
}

/* If all of RAM is protected, blocks that the SSD holds too give up the room to pass through. */
static bool may_clear_passage(struct intake *intake, const struct block *block, uint32_t pages)
{
    const struct share_use *use = intake->use;
    struct block_name name = block_name_of(&intake->store->blocks, block);
    uint64_t taken = MAX(use->passing_pages, use->cleared_pages);
    return (taken == 0 ||
            taken + pages <= intake->space->share->page_limit / PASSING_DIVISOR / 2) &&
           *ssd_left_bytes(intake) >= ssd_bytes_of(pages) && is_on_ssd(intake->store, &name);
}

static bool evict_another(struct intake *intake, int *budget)
{
    struct store *store = intake->store;
    struct share *share = intake->space->share;
    struct share_use *use = intake->use;
    uint32_t id = policy_oldest(store->policy, share, budget);
    const struct block *block = block_at(&store->blocks, id);
    if (!id)
        return false;
    uint32_t pages = block->flags & BLOCK_RECLAIMABLE ? 0 : block_pages(&store->blocks, id);
    if (!pages ||
        (block->used_at < use->turn && use->evicted_pages + pages <= share->page_limit / 2))
        use->evicted_pages += pages;
    else if (may_clear_passage(intake, block, pages))
        use->cleared_pages += pages;
    else
        return false;
    block_evict(store, share, id, budget);
    return true;
}

enum start {
    START_DONE,
    START_IN_TURN, /* at the draining host */
    START_LATER,   /* once earlier blocks have been read or written */
    START_NO_ROOM,
};

static enum start make_room(struct intake *intake, uint32_t pages, int *budget)
{
    const struct share *share = intake->space->share;
    bool is_reading = intake->settled < intake->started;
    if (!reads_can_afford(share, 0, pages))
        return reads_can_afford(&(struct share){.page_limit = share->page_limit}, 0, pages)
                   ? START_LATER
                   : START_NO_ROOM;
    while (!blocks_have_good_room(&intake->store->blocks, share, pages)) {
        if (evict_another(intake, budget))
            continue;
        if (*budget <= 0)
            return START_IN_TURN;
        if (share->page_limit - share->pages >= pages)
            return START_DONE;
        if (*ssd_left_bytes(intake) < ssd_bytes_of(pages) || intake->use->passing_count == 0)
            return is_reading ? START_LATER : START_NO_ROOM;
        if (!evict_oldest_passing(intake, budget))
            return START_LATER;
        *budget -= FIND_COST;
    }
    return START_DONE;
}

/* ---- Starting ---- */

static struct block_shape shape_of(const struct intake *intake, uint32_t group)
{
    static const struct segment_list unknown;
    const struct geometry *geometry = intake->space->geometry;
    return geometry ? geometry_shape(geometry, group)
                    : (struct block_shape){intake->list->space.pages[group], &unknown};
}

static void link_to_parent(struct intake *intake, uint32_t i)
{
    const struct listed_block *listed = &intake->list->blocks[i];
    if (listed->parent_group == NO_PARENT)
        return;
    struct chain chain = {index_find(&intake->store->blocks.index,
                                     space_kind(intake->space, listed->parent_group),
                                     listed->parent_key)};
    if (chain.last)
        block_adopt(intake->store, &chain, intake->ids[i]);
}

/* `is_indexed` is false while a save of the key is under way, which keeps the index. */
static enum start start_read(struct intake *intake, uint32_t i, bool is_indexed, int *budget)
{
    struct store *store = intake->store;
    const struct listed_block *listed = &intake->list->blocks[i];
    struct wanted_block wanted = {.name = {listed->key, listed->group, IN_RAM, .at = i},
                                  .shape = shape_of(intake, listed->group),
                                  .holder = intake->query->holders[0],
                                  .query = intake->query};
    if (!reads_may_add(&store->reads, &intake->stream, wanted.holder))
        return START_IN_TURN;
    enum start start = make_room(intake, wanted.shape.pages, budget);
    if (start != START_DONE)
        return start;
    uint32_t id = wanted.id =
        block_allocate(&store->blocks, intake->space->share, wanted.shape.pages, 0);
    if (!id)
        return START_NO_ROOM;
    block_mark_filling(&store->blocks, id, intake->space, listed->group, listed->key);
    if (listed->parent_group == listed->group)
        block_set_parent_key(store, id, listed->parent_key);
    struct block *block = block_at(&store->blocks, id);
    block->flags = BLOCK_FROM_SOURCE;
    if ((is_indexed && !block_enter(store, id)) ||
        !reads_add(&store->reads, &intake->stream, &wanted)) {
        block_end_read(store, id, false, 0);
        return START_NO_ROOM;
    }
    policy_admit(store->policy, intake->use->turn, id);
    block->flags |= BLOCK_FROM_PEER | BLOCK_PROMOTED;
    policy_touch(store->policy, &(struct policy_cursor){intake->use->turn}, id);
    intake->ids[i] = id;
    intake->is_read[i] = true;
    *budget -= READ_COST;
    return START_DONE;
}

static enum start start_block(struct intake *intake, uint32_t i, int *budget)
{
    struct store *store = intake->store;
    const struct listed_block *listed = &intake->list->blocks[i];
    struct block_name name = {&intake->list->space.id, listed->group, listed->key};
    uint8_t *receipt = &intake->list->receipts[i];
    uint32_t id =
        index_find(&store->blocks.index, space_kind(intake->space, listed->group), listed->key);
    if (block_is_stale(store, intake->space, id)) {
        if (!block_remove_stale(store, id))
            return START_DONE;
        id = 0;
    }
    const struct block *block = block_at(&store->blocks, id);
    if (block_is_unverified(block)) {
        check_demand(store, id);
        return START_LATER;
    }
    enum start start = START_DONE;
    if (block_is_published(block) || (block_is_being_read(block) && intake->list->is_to_be_read))
        intake->ids[i] = id;
    else if (*receipt == RECEIPT_ABSENT && is_on_ssd(store, &name))
        *receipt = RECEIPT_HELD;
    else if (*receipt == RECEIPT_ABSENT && intake->list->is_to_be_read)
        start = start_read(intake, i, !id, budget);
    if (intake->ids[i]) {
        block_pin(&store->blocks, intake->ids[i]);
        link_to_parent(intake, i);
    }
    return start;
}

/* The list's sizes were accepted before any engine that has come since. It is sent again. */
static bool is_void(const struct intake *intake)
{
    const struct space *space = intake->space;
    return space->is_dropping || space->drops != intake->drops ||
           space->geometry != intake->geometry;
}

static void refuse_from(struct block_list *list, uint32_t first, enum receipt why)
{
    for (uint32_t i = first; i < list->count; i++) {
        if (list->receipts[i] == RECEIPT_ABSENT)
            list->receipts[i] = (uint8_t)why;
    }
}

static struct holder *take_turn(struct read_stream *stream, int *budget)
{
    struct intake *intake = CONTAINER_OF(stream, struct intake, stream);
    for (; intake->started < intake->list->count && !is_void(intake); *budget -= FIND_COST) {
        enum start start = start_block(intake, intake->started, budget);
        if (start == START_IN_TURN || start == START_LATER)
            return start == START_IN_TURN ? intake->query->holders[0] : NULL;
        if (start == START_NO_ROOM)
            refuse_from(intake->list, intake->started, RECEIPT_NO_ROOM);
        intake->started++;
    }
    return NULL;
}

/* ---- Settling ---- */

static void keep(struct intake *intake, uint32_t i, uint32_t id)
{
    struct store *store = intake->store;
    const struct block *block = block_at(&store->blocks, id);
    struct block_name name = block_name_of(&store->blocks, block);
    uint32_t pages = block_pages(&store->blocks, id);
    uint64_t *left_bytes = ssd_left_bytes(intake);
    bool is_taken = intake->is_read[i] && id == intake->ids[i];
    policy_keep(store->policy, id);
    if (!is_taken)
        policy_touch(store->policy, &(struct policy_cursor){intake->use->turn}, id);
    if (*left_bytes >= ssd_bytes_of(pages) && !is_on_ssd(store, &name)) {
        *left_bytes -= ssd_bytes_of(pages);
        policy_request_write(store->policy, id);
        if (is_taken)
            note_passing(intake, (struct slot_ref){block->key, id, pages});
    }
    store->stats.taken_over_blocks += is_taken;
    intake->list->receipts[i] = is_taken ? RECEIPT_TAKEN : RECEIPT_HELD;
    intake->has_gained = true;
}

/* False while it is being read. */
static bool settle(struct intake *intake, uint32_t i)
{
    struct store *store = intake->store;
    const struct listed_block *listed = &intake->list->blocks[i];
    uint8_t *receipt = &intake->list->receipts[i];
    if (!intake->ids[i])
        return true;
    if (block_is_being_read(block_at(&store->blocks, intake->ids[i])))
        return false;
    uint32_t id = block_find_fresh(store, intake->space, listed->group, listed->key);
    if (id && *receipt != RECEIPT_TAKEN && *receipt != RECEIPT_HELD) {
        keep(intake, i, id);
    } else if (*receipt == RECEIPT_ABSENT && intake->refusers[i]) {
        *receipt = RECEIPT_REFUSED;
        intake->has_gained = true;
    }
    intake->has_missed |= *receipt == RECEIPT_ABSENT;
    block_unpin(store, intake->ids[i]);
    intake->ids[i] = 0;
    intake->is_read[i] = false;
    return true;
}

static void begin_round(struct intake *intake)
{
    intake->started = intake->settled = 0;
    intake->has_gained = intake->has_missed = false;
}

/* An owner grants only the leading blocks of a batch, so one that it lacks costs another round. */
enum step intake_step(struct intake *intake)
{
    struct store *store = intake->store;
    if (!intake->space || is_void(intake) || store->now_ns >= intake->stream.deadline_ns)
        return STEP_DONE;
    while (intake->settled < intake->started && settle(intake, intake->settled))
        intake->settled++;
    if (intake->settled == intake->list->count) {
        if (!intake->has_gained || !intake->has_missed)
            return STEP_DONE;
        begin_round(intake);
    }
    uint32_t started = intake->started;
    int budget = TICK_BUDGET;
    if (started < intake->list->count && !intake->stream.waits_at)
        reads_start(&store->reads, &intake->stream, &budget);
    return intake->started > started ? STEP_AGAIN : STEP_WAIT;
}

/* ---- Lists ---- */

/* Without a geometry it is noted, and is checked like a restored block's when an engine comes. */
static bool accept_size(struct space *space, uint32_t g, uint32_t pages)
{
    if (space->geometry)
        return g < space->geometry->group_count && pages == space->geometry->groups[g].pages;
    if (!space->restored_pages[g])
        space->restored_pages[g] = pages;
    return pages == space->restored_pages[g];
}

static enum receipt enter_space(struct intake *intake, const struct space_description *described)
{
    struct blocks *blocks = &intake->store->blocks;
    struct space *space = space_find(blocks, &described->id);
    struct tenant *tenant = space ? space->tenant : blocks_find_tenant(blocks, described->tenant);
    if (!tenant)
        return RECEIPT_NO_TENANT;
    struct share_use **use = &intake->uses[tenant->share->number];
    if (!(intake->use = *use = *use ? *use : calloc(1, sizeof **use)) ||
        (!space && !(space = space_add(blocks, tenant, &described->id, described->label))))
        return RECEIPT_NO_ROOM;
    if (!intake->use->turn)
        intake->use->turn = policy_begin_for_peer(intake->store->policy, space);
    space->slots++;
    intake->space = space;
    intake->drops = space->drops;
    intake->geometry = space->geometry;
    for (uint32_t g = 0; g < MAX_GROUPS; g++) {
        if (described->pages[g] && !accept_size(space, g, described->pages[g]))
            return RECEIPT_OTHER_SIZES;
    }
    return RECEIPT_ABSENT;
}

void intake_begin_list(struct intake *intake, struct block_list *list, int64_t deadline_ns)
{
    struct store *store = intake->store;
    intake->list = list;
    memset(list->receipts, RECEIPT_ABSENT, sizeof list->receipts);
    memset(intake->refusers, 0, sizeof intake->refusers);
    begin_round(intake);
    enum receipt refusal = enter_space(intake, &list->space);
    if (refusal != RECEIPT_ABSENT) {
        refuse_from(list, 0, refusal);
        intake_end_list(intake);
        return;
    }
    uint32_t lane = (uint32_t)(intake->space->tenant - store->blocks.tenants);
    intake->stream =
        (struct read_stream){take_turn, &list->space.id, lane, READ_AHEAD, deadline_ns};
}

void intake_end_list(struct intake *intake)
{
    struct store *store = intake->store;
    if (!intake->space)
        return;
    for (uint32_t i = intake->settled; i < intake->started; i++) {
        if (intake->ids[i])
            block_unpin(store, intake->ids[i]);
        intake->ids[i] = 0;
        intake->is_read[i] = false;
    }
    reads_end(&store->reads, &intake->stream, true);
    intake->space->slots--;
    space_free_if_unused(&store->blocks, intake->space);
    intake->space = NULL;
}
