/*
 * Peers reading this host's blocks. What is only on the SSD is read into buffers, which are in no
 * index and are free again when the remote read ends. So however much peers read, they displace no
 * more than a fixed part of the common share, at its cold end. Remote reads wait for that part in
 * turn, and hold nothing meanwhile. At the disks they take turns with the tenants, as one more.
 */
#include "base/clock.h"
#include "sidecar/store/ops/checks.h"
#include "sidecar/store/ops/stale.h"

#define MAX_BUFFER_BYTES (256 * MIB)
#define BUFFER_POOL_DIVISOR 8
#define READ_COST 12

uint64_t store_remote_buffer_bytes(const struct store *store)
{
    return MIN(store->blocks.shares[COMMON_SHARE].page_limit * PAGE_BYTES / BUFFER_POOL_DIVISOR,
               MAX_BUFFER_BYTES);
}

bool store_has_remote_reads(const struct store *store)
{
    return store->stats.loans > 0;
}

/* ---- Finding ---- */

/* This host need have no engine of that namespace. If it has one, its own word on sizes counts. */
static void correct_shapes(const struct space *space, struct remote_read *read)
{
    for (uint32_t g = 0; space && space->geometry && g < space->geometry->group_count; g++) {
        if (read->segments[g]) {
            *read->segments[g] = space->geometry->groups[g].segments;
            read->batch.shapes[g].pages = space->geometry->groups[g].pages;
        }
    }
}

static struct holder *find_on_ssd(const struct remote_read *read, uint32_t i)
{
    struct tier *tier = read->store->config.tier;
    const struct batch_block *wanted = &read->batch.blocks[i];
    struct block_name name = {&read->batch.id, wanted->group, wanted->key};
    struct tier_copy copy;
    bool is_there = read->tiers & ON_SSD && tier && tier->find(tier, &name, &copy) &&
                    copy.pages == read->batch.shapes[name.group].pages;
    return is_there ? copy.holder : NULL;
}

/* With its tenant's time to live here, which the requester may not have. */
static struct block_stamp stamp_to_send(const struct store *store, const struct space *space,
                                        uint32_t id)
{
    struct block_stamp stamp = *block_stamp(store, id);
    if (space && space->ttl_ms)
        stamp.expires_ms = stamp_expiry_ms(&stamp, space->ttl_ms);
    return stamp;
}

/* A pin outlasts an erasure, and a requester of release 0.1 can neither erase nor expire. */
static bool may_send(const struct remote_read *read, const struct space *space, uint32_t id)
{
    const struct store *store = read->store;
    struct block_stamp stamp = stamp_to_send(store, space, id);
    /* With no namespace in RAM its tenant is unknown, so any erasure may be its own. */
    if (read->era < store->erasures.count &&
        (!space ||
         erasure_list_match(&store->erasures, &read->batch.id, space->record->tenant, stamp.tag)
                 .era > read->era))
        return false;
    return read->keeps_stamps || (!stamp.tag && !stamp.expires_ms);
}

/*
 * Notes the leading blocks that are here and the buffers that they need, and pins none. False if it
 * should be done again, once those from the pool file are verified.
 */
static bool survey(struct remote_read *read, bool may_read)
{
    const struct blocks *blocks = &read->store->blocks;
    struct read_batch *batch = &read->batch;
    const struct space *space = space_find(blocks, &batch->id);
    correct_shapes(space, read);
    read->era = read->store->erasures.count;
    bool is_verified = true;
    read->found = 0;
    read->buffer_bytes = 0;
    for (uint32_t i = 0; i < batch->count; i++) {
        struct batch_block *wanted = &batch->blocks[i];
        uint32_t pages = batch->shapes[wanted->group].pages;
        uint32_t id = block_find_fresh(read->store, space, wanted->group, wanted->key);
        wanted->lacking = id ? block_pages(blocks, id) != pages || !may_send(read, space, id)
                             : !find_on_ssd(read, i);
        if (block_is_unverified(block_at(blocks, id))) {
            check_demand(read->store, id);
            is_verified = false;
        }
        if (!is_verified || wanted->lacking || read->found < i || (!id && !may_read))
            continue;
        read->slots[read->found++] = id;
        wanted->tier = id ? IN_RAM : ON_SSD;
        read->buffer_bytes += id ? 0 : pages * PAGE_BYTES;
    }
    return is_verified || !may_read;
}

/* ---- Buffers ---- */

static void free_buffer(struct store *store, uint32_t id)
{
    struct share *share = &store->blocks.shares[COMMON_SHARE];
    share->pinned_pages -= block_pages(&store->blocks, id);
    block_free(&store->blocks, share, id);
}

static bool read_into_buffer(struct remote_read *read, struct holder *holder)
{
    struct store *store = read->store;
    struct share *share = &store->blocks.shares[COMMON_SHARE];
    struct wanted_block wanted = {.name = read->batch.blocks[read->started], .holder = holder};
    wanted.shape = read->batch.shapes[wanted.name.group];
    if (wanted.shape.segments->segment_count == 0)
        wanted.shape.segments = NULL; /* neither host has an engine of the namespace */
    if (!(wanted.id = block_allocate(&store->blocks, share, wanted.shape.pages, 0)))
        return false;
    block_set_state(block_at(&store->blocks, wanted.id), BLOCK_BUFFER);
    block_at(&store->blocks, wanted.id)->buffer = BUFFER_READING;
    share->pinned_pages += wanted.shape.pages;
    if (!reads_add(&store->reads, &read->stream, &wanted)) {
        free_buffer(store, wanted.id);
        return false;
    }
    read->slots[read->started] = wanted.id;
    return true;
}

static struct holder *take_turn(struct read_stream *stream, int *budget)
{
    struct remote_read *read = CONTAINER_OF(stream, struct remote_read, stream);
    struct store *store = read->store;
    for (; read->started < read->found; read->started++) {
        if (read->slots[read->started])
            continue;
        struct holder *holder = find_on_ssd(read, read->started);
        uint32_t pages = read->batch.shapes[read->batch.blocks[read->started].group].pages;
        if (holder && !reads_may_add(&store->reads, stream, holder))
            return holder;
        enum room room =
            holder ? block_make_room(store, &store->blocks.shares[COMMON_SHARE], pages, budget)
                   : ROOM_NONE;
        if (room == ROOM_LATER)
            return holder;
        if (room == ROOM_NONE || !read_into_buffer(read, holder))
            break;
        *budget -= READ_COST;
    }
    store->remote_due_ns = 0;
    return NULL;
}

void remote_read_note_buffer(struct store *store, uint32_t id, bool has_arrived)
{
    block_at(&store->blocks, id)->buffer = has_arrived ? BUFFER_FILLED : BUFFER_FAILED;
    store->remote_due_ns = 0;
}

static bool has_buffer(const struct remote_read *read, uint32_t i, enum buffer_state state)
{
    return read->slots[i] && read->batch.blocks[i].tier == ON_SSD &&
           block_at(&read->store->blocks, read->slots[i])->buffer == state;
}

/* ---- Answering ---- */

static void answer(struct store *store, struct remote_read *read)
{
    struct read_batch *batch = &read->batch;
    const struct space *space = space_find(&store->blocks, &batch->id);
    reads_end(&store->reads, &read->stream, true);
    for (; batch->delivered < read->found; batch->delivered++) {
        uint32_t i = batch->delivered;
        bool in_ram = batch->blocks[i].tier == IN_RAM;
        if (!in_ram && !has_buffer(read, i, BUFFER_FILLED))
            break;
        batch->blocks[i].lacking = !may_send(read, space, read->slots[i]);
        if (batch->blocks[i].lacking ||
            !block_add_to_transfer(&store->blocks, read->slots[i], (struct transfer_block){0},
                                   &batch->transfer))
            break;
        batch->blocks[i].stamp = stamp_to_send(store, space, read->slots[i]);
        ++*(in_ram ? &store->stats.lent_ram_blocks : &store->stats.lent_ssd_blocks);
    }
    read->is_answered = true;
    store->remote_due_ns = 0;
    store->config.cluster->answered(store->config.cluster, read);
}

static void release(struct store *store, struct remote_read *read)
{
    for (uint32_t i = 0; i < read->found; i++) {
        if (read->batch.blocks[i].tier == IN_RAM)
            block_unpin(store, read->slots[i]);
        else if (read->slots[i])
            free_buffer(store, read->slots[i]);
    }
    transfer_free(&read->batch.transfer);
    store->stats.staged_bytes -= read->buffer_bytes;
    store->stats.loans--;
    store->remote_due_ns = 0;
    store->config.cluster->released(store->config.cluster, read);
}

/* At its deadline it is answered with what is ready, but only the end of a read frees pages. */
static void follow_reading(struct store *store, struct remote_read *read)
{
    while (read->checked < read->started && !has_buffer(read, read->checked, BUFFER_READING))
        read->checked++;
    if (read->checked == read->started && !read->stream.waits_at) {
        TAILQ_REMOVE(&store->remote_reading, read, link);
        read->is_reading = false;
    }
    if (read->is_ended && !read->is_reading)
        release(store, read);
    else if (!read->is_answered && (!read->is_reading || store->now_ns >= read->batch.deadline_ns))
        answer(store, read);
    else if (!read->is_answered)
        store->remote_due_ns = MIN(store->remote_due_ns, read->batch.deadline_ns);
}

/* A batch larger than the whole part goes alone. */
static bool has_room(const struct store *store, const struct remote_read *read)
{
    uint64_t taken = store->stats.staged_bytes;
    return taken == 0 || taken + read->buffer_bytes <= store_remote_buffer_bytes(store);
}

static void start(struct store *store, struct remote_read *read)
{
    struct policy_cursor cursor = {0};
    int budget = TICK_BUDGET;
    for (uint32_t i = 0; i < read->found; i++) {
        if (read->slots[i]) {
            block_pin(&store->blocks, read->slots[i]);
            policy_hit_by_peer(store->policy, &cursor, read->slots[i]);
        }
    }
    store->stats.staged_bytes += read->buffer_bytes;
    read->stream = (struct read_stream){take_turn, &read->batch.id, PEER_LANE, READ_AWAITED,
                                        read->batch.deadline_ns};
    read->is_reading = true;
    TAILQ_INSERT_TAIL(&store->remote_reading, read, link);
    reads_start(&store->reads, &read->stream, &budget);
    follow_reading(store, read);
}

void store_begin_remote_read(struct store *store, struct remote_read *read)
{
    store->stats.loans++;
    read->store = store;
    if (survey(read, true) && (read->buffer_bytes == 0 ||
                               (TAILQ_EMPTY(&store->remote_waiting) && has_room(store, read)))) {
        start(store, read);
    } else {
        TAILQ_INSERT_TAIL(&store->remote_waiting, read, link);
        store->remote_due_ns = MIN(store->remote_due_ns, read->batch.deadline_ns);
    }
}

void store_end_remote_read(struct store *store, struct remote_read *read)
{
    read->is_ended = true;
    if (!read->is_reading)
        release(store, read);
}

static void follow_waiting(struct store *store, struct remote_read *read)
{
    bool is_late = store->now_ns >= read->batch.deadline_ns;
    if (is_late || read == TAILQ_FIRST(&store->remote_waiting)) {
        if (survey(read, !is_late) && (read->buffer_bytes == 0 || has_room(store, read))) {
            TAILQ_REMOVE(&store->remote_waiting, read, link);
            start(store, read);
            return;
        }
    }
    store->remote_due_ns = MIN(store->remote_due_ns, read->batch.deadline_ns);
}

int64_t remote_reads_advance(struct store *store)
{
    if (store->now_ns < store->remote_due_ns)
        return store->remote_due_ns;
    store->remote_due_ns = NEVER;
    for (struct remote_read *read = TAILQ_FIRST(&store->remote_reading), *next; read; read = next) {
        next = TAILQ_NEXT(read, link);
        follow_reading(store, read);
    }
    for (struct remote_read *read = TAILQ_FIRST(&store->remote_waiting), *next; read; read = next) {
        next = TAILQ_NEXT(read, link);
        follow_waiting(store, read);
    }
    return store->remote_due_ns;
}
