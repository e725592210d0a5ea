#include "sidecar/store/ops/overwrite.h"

#include <stdlib.h>

#include "base/clock.h"
#include "sidecar/store/ops/stale.h"

#define LAP_PAUSE_NS (10 * MILLISECOND)
#define SHARE_DIVISOR 64 /* saves lack at most this part of a share meanwhile */
#define SLOT_COST 4
#define SEARCH_COST 128 /* of looking through a slab */
#define TAKE_COST 8

enum phase {
    PHASE_IDLE,
    PHASE_FORGET,
    PHASE_MARK,
    PHASE_ZERO,
    PHASE_SCRUB_SLOTS,
    PHASE_SCRUB_NAMESPACES,
};

struct overwrite {
    enum phase phase;
    uint32_t number;
    uint32_t at;       /* the page, slot or namespace that is next */
    uint64_t *clean;   /* a bit for each page */
    bool lap_is_clean; /* so far */
    int64_t lap_due_ns;
    struct page_job job;
    struct share *share; /* that is charged for the job's pages */
    _Atomic uint32_t ended;
    _Atomic uint64_t steps;
};

static void enter(struct overwrite *overwrite, enum phase phase)
{
    overwrite->phase = phase;
    overwrite->at = 0;
    overwrite->lap_is_clean = true;
}

void store_begin_overwrite(struct store *store, uint32_t number)
{
    store->overwrite->number = number;
    enter(store->overwrite, PHASE_FORGET);
}

struct overwrite_progress store_overwrite_progress(const struct store *store)
{
    return (struct overwrite_progress){store->overwrite->ended, store->overwrite->steps};
}

static void mark_clean(struct store *store, uint32_t slot)
{
    struct extent_walk walk = table_walk(&store->blocks.table, slot);
    for (const struct extent *extent; (extent = table_walk_next(&walk));)
        set_bits(store->overwrite->clean, extent->page, extent->page + extent->count);
}

void overwrite_note_live(struct store *store, uint32_t id)
{
    struct overwrite *overwrite = store->overwrite;
    if (!overwrite || (overwrite->phase != PHASE_MARK && overwrite->phase != PHASE_ZERO) ||
        space_of(&store->blocks, block_at(&store->blocks, id))->is_dropping ||
        block_is_erased(store, id))
        return;
    mark_clean(store, id);
    mark_clean(store, annex_slot(&store->blocks, id));
}

/* ---- Pages ---- */

static void end_job(struct store *store, struct page_job *job)
{
    struct overwrite *overwrite = store->overwrite;
    for (uint32_t i = 0; i < job->pages.extent_count; i++) {
        struct extent extent = job->pages.extents[i];
        set_bits(overwrite->clean, extent.page, extent.page + extent.count);
        pages_give(store->blocks.pages, extent);
        overwrite->share->pages -= extent.count;
        overwrite->share->pinned_pages -= extent.count;
    }
    job->pages.extent_count = 0;
    overwrite->steps++;
}

static uint32_t room_to_lend(const struct share *share)
{
    return MIN(share->page_limit - share->pages, MAX(share->page_limit / SHARE_DIVISOR, 1));
}

static struct share *roomiest_share(struct blocks *blocks)
{
    struct share *best = blocks->shares;
    for (struct share *share = best; share < blocks->shares + blocks->share_count; share++)
        best = room_to_lend(share) > room_to_lend(best) ? share : best;
    return best;
}

/* Adds the next free pages of the slab that may not be clean. Returns how many. */
static uint32_t gather_in_slab(struct store *store, uint32_t room)
{
    struct overwrite *overwrite = store->overwrite;
    struct blocks *blocks = &store->blocks;
    uint32_t end =
        MIN((uint32_t)round_down(overwrite->at, SLAB_PAGES) + SLAB_PAGES, blocks->page_count);
    uint32_t page = find_bit(overwrite->clean, overwrite->at, end, false);
    overwrite->at = end;
    if (page == end)
        return 0;
    overwrite->lap_is_clean = false;
    struct extent extent = room ? pages_take_from(blocks->pages, page, room) : (struct extent){0};
    if (extent.count == 0)
        return 0;
    uint32_t taken_end = overwrite->at = extent.page + extent.count;
    if (find_bit(overwrite->clean, extent.page, taken_end, false) == taken_end ||
        !transfer_add_extent(&overwrite->job.pages, extent)) {
        pages_give(blocks->pages, extent);
        return 0;
    }
    overwrite->share->pages += extent.count;
    overwrite->share->pinned_pages += extent.count;
    return extent.count;
}

static int64_t zero_some(struct store *store)
{
    struct overwrite *overwrite = store->overwrite;
    if (overwrite->at == store->blocks.page_count) {
        overwrite->lap_due_ns = store->now_ns + LAP_PAUSE_NS;
        enter(overwrite, overwrite->lap_is_clean ? PHASE_SCRUB_SLOTS : PHASE_ZERO);
        return store->now_ns;
    }
    if (store->now_ns < overwrite->lap_due_ns)
        return overwrite->lap_due_ns;
    overwrite->share = roomiest_share(&store->blocks);
    uint32_t room = MIN(room_to_lend(overwrite->share), PAGE_JOB_PAGES);
    for (int budget = TICK_BUDGET; budget > 0 && overwrite->at < store->blocks.page_count;) {
        uint32_t taken = gather_in_slab(store, room);
        budget -= taken ? TAKE_COST : SEARCH_COST;
        if (taken && (room -= taken) == 0)
            break;
    }
    if (overwrite->job.pages.extent_count == 0)
        return store->now_ns;
    overwrite->job.is_out = true;
    store->config.worker->start(store->config.worker, &overwrite->job);
    return NEVER;
}

/* ---- The phases that take one item after another ---- */

static void forget_pages(struct store *store, uint32_t word)
{
    store->overwrite->clean[word] = 0;
}

static void mark_slot(struct store *store, uint32_t id)
{
    if (block_is_published(block_at(&store->blocks, id)))
        overwrite_note_live(store, id);
}

static void scrub_slot(struct store *store, uint32_t id)
{
    table_scrub(&store->blocks.table, id);
}

static void scrub_namespace(struct store *store, uint32_t position)
{
    if (!store->blocks.spaces[position])
        memset(&store->blocks.table.memory.image->namespaces[position], 0,
               sizeof(struct namespace_record));
}

/* True once the phase is over. */
static bool take_some(struct store *store, void (*take)(struct store *, uint32_t), uint32_t count)
{
    struct overwrite *overwrite = store->overwrite;
    for (int budget = TICK_BUDGET; budget > 0 && overwrite->at < count; budget -= SLOT_COST)
        take(store, overwrite->at++);
    overwrite->steps++;
    return overwrite->at == count;
}

int64_t overwrite_some(struct store *store)
{
    struct overwrite *overwrite = store->overwrite;
    if (!overwrite || overwrite->phase == PHASE_IDLE || overwrite->job.is_out)
        return NEVER;
    uint32_t slot_count = blocks_slot_count(&store->blocks);
    switch (overwrite->phase) {
    case PHASE_FORGET:
        if (take_some(store, forget_pages, store->blocks.page_count / 64 + 1))
            enter(overwrite, PHASE_MARK);
        break;
    case PHASE_MARK:
        if (take_some(store, mark_slot, slot_count))
            enter(overwrite, PHASE_ZERO);
        break;
    case PHASE_ZERO:
        return zero_some(store);
    case PHASE_SCRUB_SLOTS:
        if (take_some(store, scrub_slot, slot_count))
            enter(overwrite, PHASE_SCRUB_NAMESPACES);
        break;
    default:
        if (take_some(store, scrub_namespace, MAX_NAMESPACES)) {
            enter(overwrite, PHASE_IDLE);
            overwrite->ended = overwrite->number;
        }
    }
    return store->now_ns;
}

bool overwrite_init(struct store *store)
{
    if (!store->config.worker)
        return true;
    struct overwrite *overwrite = store->overwrite = calloc(1, sizeof *overwrite);
    if (!overwrite)
        return false;
    overwrite->job = (struct page_job){MAX_PAGE_JOBS - 1, .zeroes = true, .end = end_job};
    overwrite->clean = calloc(1, bits_bytes(store->blocks.page_count));
    return overwrite->clean != NULL;
}

void overwrite_free(struct store *store)
{
    if (!store->overwrite)
        return;
    transfer_free(&store->overwrite->job.pages);
    free(store->overwrite->clean);
    free(store->overwrite);
}
