/* Whose turn it is at each holder, and the batches that a turn sends there. */
#include <stdlib.h>

#include "base/clock.h"
#include "sidecar/store/reads/reads.h"

/*
 * A holder is given what it reads in two round trips and this long. That keeps it busy, and is all
 * that a newcomer waits behind, or that a silent holder keeps pinned.
 */
#define QUEUED_NS (16 * MILLISECOND)
#define MIN_DEPTH_BYTES (256 * KIB)
#define MAX_DEPTH_BYTES (64 * MIB)
#define DEPTH_POOL_DIVISOR 4
#define MIN_DEPTH_BLOCKS 2
#define BATCH_PAGES (READ_BATCH_BYTES / PAGE_BYTES)
#define TURN_COST 16

/* A holder that has not been measured may be very slow. */
#define UNKNOWN_DEPTH_BYTES (2 * MIB)

/* A peer's batch arrives whole or not at all, so a slow peer gets small ones. */
#define REMOTE_BATCH_NS (8 * MILLISECOND)
#define MIN_BATCH_BYTES (256 * KIB)

/* A batch is overdue after twice the time that was expected, and this. */
#define OVERDUE_NS (10 * MILLISECOND)

void reads_init(struct reads *reads, struct blocks *blocks, read_ending *ended)
{
    *reads = (struct reads){.blocks = blocks, .ended = ended};
    TAILQ_INIT(&reads->ready);
}

/* ---- Room at a holder ---- */

static void set_depth(const struct reads *reads, struct holder *holder)
{
    struct read_speed speed = forecast_speed(reads, holder, holder->last_path);
    const struct meter *meter = &holder->meters[holder->last_path];
    /* Reads that were cancelled at once leave the hopeful guess standing. */
    bool is_known = meter_is_known(meter, reads->now_ns) && meter->bytes > 0;
    double bytes = speed.bytes_per_ns * (double)(2 * speed.latency_ns + QUEUED_NS);
    bytes = MIN(MAX(bytes, (double)MIN_DEPTH_BYTES),
                (double)(is_known ? MAX_DEPTH_BYTES : UNKNOWN_DEPTH_BYTES));
    holder->depth_pages =
        MIN((uint64_t)bytes / PAGE_BYTES, reads->blocks->page_count / DEPTH_POOL_DIVISOR);
    bytes = is_known ? speed.bytes_per_ns * (double)REMOTE_BATCH_NS : 0;
    bytes = MIN(MAX(bytes, (double)MIN_BATCH_BYTES), (double)READ_BATCH_BYTES);
    holder->batch_pages = holder->source->is_remote ? (uint64_t)bytes / PAGE_BYTES : BATCH_PAGES;
}

/* Prefetches fill only half of it. With `for_a_turn`, the room is worth a batch. */
static bool has_room(const struct holder *holder, enum read_priority priority, bool for_a_turn)
{
    uint64_t depth = priority == READ_AHEAD ? holder->depth_pages / 2 : holder->depth_pages;
    uint64_t wanted = for_a_turn ? MIN(depth / 2, holder->batch_pages) : 0;
    return holder->blocks_out < MIN_DEPTH_BLOCKS || holder->pages_out + wanted < depth;
}

bool reads_has_room(const struct holder *holder, enum read_priority priority)
{
    return has_room(holder, priority, false);
}

/* ---- Queues ---- */

static enum read_priority first_priority(const struct holder *holder)
{
    return holder->turns[READ_AWAITED].waiting ? READ_AWAITED : READ_AHEAD;
}

static void update_ready(struct reads *reads, struct holder *holder)
{
    enum read_priority priority = first_priority(holder);
    bool is_ready = holder->turns[priority].waiting && has_room(holder, priority, true);
    if (is_ready && !holder->is_ready)
        TAILQ_INSERT_TAIL(&reads->ready, holder, ready_link);
    else if (!is_ready && holder->is_ready)
        TAILQ_REMOVE(&reads->ready, holder, ready_link);
    holder->is_ready = is_ready;
}

static void enqueue(struct reads *reads, struct read_stream *stream, struct holder *holder)
{
    struct turns *turns = &holder->turns[stream->priority];
    if (!(turns->waiting >> stream->lane & 1))
        TAILQ_INIT(&turns->lanes[stream->lane]);
    turns->waiting |= UINT64_C(1) << stream->lane;
    TAILQ_INSERT_TAIL(&turns->lanes[stream->lane], stream, link);
    turns->waiting_streams++;
    turns->waiting_pages += stream->pages_left;
    stream->waits_at = holder;
    update_ready(reads, holder);
}

void reads_dequeue(struct reads *reads, struct read_stream *stream)
{
    struct holder *holder = stream->waits_at;
    if (!holder)
        return;
    struct turns *turns = &holder->turns[stream->priority];
    TAILQ_REMOVE(&turns->lanes[stream->lane], stream, link);
    if (TAILQ_EMPTY(&turns->lanes[stream->lane]))
        turns->waiting &= ~(UINT64_C(1) << stream->lane);
    turns->waiting_streams--;
    turns->waiting_pages -= stream->pages_left;
    stream->waits_at = NULL;
    update_ready(reads, holder);
}

/* The first stream of the next lane that has one. */
static struct read_stream *next_stream(struct holder *holder)
{
    struct turns *turns = &holder->turns[first_priority(holder)];
    uint64_t later = turns->waiting >> (turns->last_lane + 1) << (turns->last_lane + 1);
    turns->last_lane = (uint32_t)__builtin_ctzll(later ? later : turns->waiting);
    return TAILQ_FIRST(&turns->lanes[turns->last_lane]);
}

/* ---- Batches ---- */

static void release_batch(struct read_batch *batch)
{
    if (--batch->unanswered > 0)
        return;
    if (batch->stream)
        LIST_REMOVE(batch, link);
    query_release(batch->query);
    transfer_free(&batch->transfer);
    free(batch);
}

static struct read_batch *open_batch(struct reads *reads, struct read_stream *stream,
                                     const struct wanted_block *wanted)
{
    struct holder *holder = wanted->holder;
    if (holder->open_batch)
        return holder->open_batch;
    struct read_batch *batch = holder->open_batch = calloc(1, sizeof *batch);
    if (!batch)
        return NULL;
    holder->next_open = reads->open;
    reads->open = holder;
    batch->id = *stream->id;
    batch->deadline_ns = stream->deadline_ns;
    batch->holder = holder;
    batch->reads = reads;
    batch->era = reads->era;
    batch->unanswered = 1; /* until the source's read() has returned */
    batch->stream = stream;
    LIST_INSERT_HEAD(&stream->batches, batch, link);
    if ((batch->query = wanted->query)) {
        batch->query->references++;
        batch->holder_number = source_query_number(batch->query, holder);
    }
    return batch;
}

bool reads_may_add(struct reads *reads, const struct read_stream *stream, struct holder *holder)
{
    if (!holder->open_batch)
        set_depth(reads, holder);
    else if (holder->open_batch->pages >= holder->batch_pages)
        return false;
    bool passes_another = holder != reads->granted && (holder->turns[READ_AWAITED].waiting ||
                                                       holder->turns[stream->priority].waiting);
    return reads->turn_blocks < READ_BATCH_BLOCKS && reads->turn_pages < BATCH_PAGES &&
           !passes_another && has_room(holder, stream->priority, false);
}

bool reads_add(struct reads *reads, struct read_stream *stream, const struct wanted_block *wanted)
{
    struct holder *holder = wanted->holder;
    struct read_batch *batch = open_batch(reads, stream, wanted);
    if (!batch || !block_add_to_transfer(reads->blocks, wanted->id,
                                         (struct transfer_block){.engine_block = wanted->id},
                                         &batch->transfer))
        return false;
    INVARIANT(batch->count < READ_BATCH_BLOCKS, "a turn added more blocks than it may");
    batch->shapes[wanted->name.group] = wanted->shape;
    batch->blocks[batch->count++] = wanted->name;
    batch->unanswered++;
    batch->pages += wanted->shape.pages;
    batch->path = MAX(batch->path, forecast_path(holder, wanted->name.tier));
    holder->blocks_out++;
    holder->pages_out += wanted->shape.pages;
    reads->turn_blocks++;
    reads->turn_pages += wanted->shape.pages;
    reads->pending_blocks[holder->source->is_remote]++;
    return true;
}

static void send_batch(struct reads *reads, struct read_batch *batch)
{
    struct holder *holder = batch->holder;
    if (holder->sent_pages[batch->path] == 0)
        meter_start(&holder->meters[batch->path], reads->now_ns);
    holder->sent_pages[batch->path] += batch->pages;
    holder->last_path = batch->path;
    batch->sent_ns = reads->now_ns;
    batch->overdue_ns =
        reads->now_ns + OVERDUE_NS + 2 * forecast_in_flight_ns(reads, holder, batch->path);
    holder->source->read(holder->source, batch);
}

static void send_batches(struct reads *reads)
{
    for (struct holder *holder; (holder = reads->open);) {
        struct read_batch *batch = holder->open_batch;
        reads->open = holder->next_open;
        holder->open_batch = NULL;
        if (batch->count > 0)
            send_batch(reads, batch);
        update_ready(reads, holder);
        release_batch(batch);
    }
}

void source_deliver(struct read_batch *batch, uint32_t i, bool has_arrived)
{
    struct reads *reads = batch->reads;
    struct holder *holder = batch->holder;
    INVARIANT(i < batch->count && batch->transfer.blocks[i].engine_block,
              "a source answered a read twice");
    const struct batch_block *block = &batch->blocks[i];
    uint32_t id = batch->transfer.blocks[i].engine_block, pages = batch->shapes[block->group].pages;
    batch->transfer.blocks[i].engine_block = 0;
    if (block->lacking)
        meter_skip(&holder->meters[batch->path], reads->now_ns);
    else
        meter_note(&holder->meters[batch->path], reads->now_ns,
                   has_arrived ? pages * PAGE_BYTES : 0);
    if ((holder->sent_pages[batch->path] -= pages) == 0)
        meter_stop(&holder->meters[batch->path]);
    holder->pages_out -= pages;
    holder->blocks_out--;
    reads->pending_blocks[holder->source->is_remote]--;
    reads->failed_blocks[holder->source->is_remote] += !has_arrived;
    update_ready(reads, holder);
    bool is_refused = !reads->ended(reads, id, batch, has_arrived ? block : NULL) && has_arrived;
    if ((block->lacking || is_refused) && batch->query && !batch->query->is_pending)
        batch->query->groups[block->group].refusers[block->at] = batch->holder_number;
    release_batch(batch);
}

void source_deliver_leading(struct read_batch *batch, uint32_t count)
{
    batch->unanswered++;
    // NOLINTBEGIN(clang-analyzer-unix.Malloc): that one more keeps the batch until the end
    for (uint32_t i = 0; i < batch->count; i++)
        source_deliver(batch, i, i < count);
    release_batch(batch);
    // NOLINTEND(clang-analyzer-unix.Malloc)
}

void source_mark_cancelled(struct source *source, struct read_batch *batch)
{
    (void)source;
    batch->is_cancelled = true;
}

static bool is_wanted(const struct read_batch *batch)
{
    for (uint32_t i = 0; i < batch->count; i++) {
        uint32_t id = batch->transfer.blocks[i].engine_block;
        if (id && block_at(batch->reads->blocks, id)->pins > 1)
            return true;
    }
    return false;
}

void reads_end(struct reads *reads, struct read_stream *stream, bool cancels)
{
    reads_dequeue(reads, stream);
    for (struct read_batch *batch; (batch = LIST_FIRST(&stream->batches));) {
        LIST_REMOVE(batch, link);
        batch->stream = NULL;
        if (cancels && !is_wanted(batch))
            batch->holder->source->cancel(batch->holder->source, batch);
    }
}

/* ---- Turns ---- */

static void give_turn(struct reads *reads, struct read_stream *stream, struct holder *granted,
                      int *budget)
{
    reads->granted = granted;
    reads->turn_pages = reads->turn_blocks = 0;
    struct holder *next = stream->take_turn(stream, budget);
    *budget -= TURN_COST;
    reads->granted = NULL;
    send_batches(reads);
    if (next)
        enqueue(reads, stream, next);
}

void reads_start(struct reads *reads, struct read_stream *stream, int *budget)
{
    give_turn(reads, stream, NULL, budget);
}

bool reads_dispatch(struct reads *reads, int *budget)
{
    for (struct holder *holder; *budget > 0 && (holder = TAILQ_FIRST(&reads->ready));) {
        TAILQ_REMOVE(&reads->ready, holder, ready_link); /* so that holders take turns too */
        holder->is_ready = false;
        set_depth(reads, holder);
        if (!has_room(holder, first_priority(holder), true))
            continue;
        struct read_stream *stream = next_stream(holder);
        reads_dequeue(reads, stream);
        give_turn(reads, stream, holder, budget);
    }
    return !TAILQ_EMPTY(&reads->ready);
}
