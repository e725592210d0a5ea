#include "sidecar/store/ops/checks.h"

#include <stdlib.h>

#include "sidecar/store/ops/stale.h"

/* Hashing takes memory bandwidth from copies, so it waits for a pause in them, but not for ever. */
#define QUIET_NS (2 * MILLISECOND)
#define MAX_DELAY_NS SECOND
#define SLOTS_PER_UNIT 512 /* of the budget, in a search for a set bit */
#define BLOCK_COST 4

struct check_job {
    struct page_job job;
    uint32_t pages;
    struct {
        uint32_t id;
        bool verifies; /* else the hash becomes its checksum */
    } blocks[PAGE_JOB_BLOCKS];
};

struct checks {
    struct check_job background, awaited[AWAITED_PAGE_JOBS];
    struct check_job *gathering; /* the awaited job that has yet to start, or NULL */

    /* A bit for each slot that was published since the background job last took it. */
    uint64_t *fresh;
    uint32_t fresh_count, fresh_at;

    uint32_t verify_from; /* the slots from here down have yet to be verified */
    int64_t overdue_ns;   /* from then on the background job waits for no pause */
    uint64_t failures;
    bool owes_notice;
};

/* ---- Results ---- */

static void take_verdict(struct store *store, uint32_t id, uint64_t hash)
{
    struct blocks *blocks = &store->blocks;
    struct block *block = block_at(blocks, id);
    /* The stamp of an erased block has changed, and it can never be used. */
    if (block_stamp(store, id)->expires_ms == ERASED_MS) {
        block_set_check(blocks, block, CHECK_DONE);
    } else if (table_extra(&blocks->table, id)->checksum ==
               seal_checksum(&blocks->table, id, hash)) {
        block_set_check(blocks, block, CHECK_DONE);
        policy_note_verified(store->policy, id);
        store->stats.verified_blocks++;
    } else {
        if (store->checks->failures++ == 0)
            store_notify(store,
                         (struct store_notice){NOTICE_DAMAGED, space_of(blocks, block)->record});
        store->stats.damaged_blocks++;
        block_dismiss(store, id, LOSS_DROPPED);
    }
}

/* A slot that went to another block meanwhile is not unverified, and is fresh again. */
static void end_job(struct store *store, struct page_job *ended)
{
    struct check_job *job = CONTAINER_OF(ended, struct check_job, job);
    struct blocks *blocks = &store->blocks;
    bool has_verified = ended->is_awaited;
    for (uint32_t i = 0; i < ended->pages.block_count; i++) {
        uint32_t id = job->blocks[i].id;
        struct block *block = block_at(blocks, id);
        has_verified |= job->blocks[i].verifies;
        if (!block_is_published(block))
            continue;
        if (job->blocks[i].verifies && block_is_unverified(block)) {
            take_verdict(store, id, ended->hashes[i]);
        } else if (!job->blocks[i].verifies && !bit_is_set(store->checks->fresh, id)) {
            atomic_store_explicit(&table_extra(&blocks->table, id)->checksum,
                                  seal_checksum(&blocks->table, id, ended->hashes[i]),
                                  memory_order_relaxed);
            block_set_check(blocks, block, CHECK_DONE);
        }
    }
    job->pages = ended->pages.block_count = ended->pages.extent_count = 0;
    if (has_verified) {
        store->changes++;
        store->remote_due_ns = 0;
    }
}

/* ---- Jobs ---- */

static bool is_full(const struct check_job *job)
{
    return job->job.pages.block_count == PAGE_JOB_BLOCKS || job->pages >= PAGE_JOB_PAGES;
}

static bool add_block(struct store *store, struct check_job *job, uint32_t id, bool verifies)
{
    uint32_t i = job->job.pages.block_count;
    if (!block_add_to_transfer(&store->blocks, id, (struct transfer_block){0}, &job->job.pages))
        return false;
    job->blocks[i].id = id;
    job->blocks[i].verifies = verifies;
    job->pages += block_pages(&store->blocks, id);
    return true;
}

static void start_job(struct store *store, struct check_job *job)
{
    job->job.is_out = true;
    store->config.worker->start(store->config.worker, &job->job);
}

static void start_gathered(struct store *store)
{
    if (store->checks->gathering)
        start_job(store, store->checks->gathering);
    store->checks->gathering = NULL;
}

void check_demand(struct store *store, uint32_t id)
{
    struct checks *checks = store->checks;
    struct block *block = block_at(&store->blocks, id);
    if (block->check != CHECK_DUE)
        return;
    for (uint32_t i = 0; !checks->gathering && i < AWAITED_PAGE_JOBS; i++) {
        if (!checks->awaited[i].job.is_out)
            checks->gathering = &checks->awaited[i];
    }
    if (!checks->gathering || !add_block(store, checks->gathering, id, true))
        return;
    block_set_check(&store->blocks, block, CHECK_AWAITED);
    if (is_full(checks->gathering))
        start_gathered(store);
}

/* ---- The background ---- */

static void gather_fresh(struct store *store, int *budget)
{
    struct checks *checks = store->checks;
    uint32_t slot_count = blocks_slot_count(&store->blocks);
    for (; checks->fresh_count > 0 && *budget > 0 && !is_full(&checks->background); --*budget) {
        uint32_t end = MIN(checks->fresh_at + SLOTS_PER_UNIT, slot_count);
        uint32_t id = find_bit(checks->fresh, checks->fresh_at, end, true);
        checks->fresh_at = id % slot_count;
        if (id == end)
            continue;
        if (block_is_published(block_at(&store->blocks, id)) &&
            !add_block(store, &checks->background, id, false))
            return;
        clear_bit(checks->fresh, id);
        checks->fresh_count--;
        *budget -= BLOCK_COST;
    }
}

static void gather_restored(struct store *store, int *budget)
{
    struct checks *checks = store->checks;
    for (; checks->verify_from > 0 && *budget > 0 && !is_full(&checks->background);
         checks->verify_from--, --*budget) {
        const struct block *block = block_at(&store->blocks, checks->verify_from);
        if (block_is_published(block) && block->check == CHECK_DUE &&
            !add_block(store, &checks->background, checks->verify_from, true))
            return;
    }
}

static void note_end_of_verifying(struct store *store)
{
    struct checks *checks = store->checks;
    if (!checks->owes_notice || blocks_unverified(&store->blocks) > 0)
        return;
    checks->owes_notice = false;
    checks->verify_from = 0;
    store_notify(store, (struct store_notice){NOTICE_VERIFIED, NULL, store->stats.verified_blocks,
                                              checks->failures});
}

int64_t check_some(struct store *store)
{
    struct checks *checks = store->checks;
    if (!checks)
        return NEVER;
    start_gathered(store);
    note_end_of_verifying(store);
    if (checks->background.job.is_out)
        return NEVER;
    if (checks->fresh_count == 0 && checks->verify_from == 0)
        return checks->overdue_ns = NEVER;
    checks->overdue_ns = MIN(checks->overdue_ns, store->now_ns + MAX_DELAY_NS);
    int64_t due_ns =
        MIN(checks->overdue_ns, store->transfers ? NEVER : store->transferred_ns + QUIET_NS);
    if (store->now_ns < due_ns)
        return due_ns;
    int budget = TICK_BUDGET;
    gather_fresh(store, &budget);
    gather_restored(store, &budget);
    if (checks->background.job.pages.block_count == 0)
        return store->now_ns;
    start_job(store, &checks->background);
    return NEVER;
}

/* ---- Coming and going ---- */

void checks_note_missing(struct store *store, uint32_t id)
{
    struct checks *checks = store->checks;
    if (!checks)
        return;
    block_set_check(&store->blocks, block_at(&store->blocks, id), CHECK_MISSING);
    if (bit_is_set(checks->fresh, id))
        return;
    set_bit(checks->fresh, id);
    if (checks->fresh_count++ == 0)
        checks->fresh_at = id;
}

void checks_note_restored(struct store *store, uint32_t id)
{
    struct block *block = block_at(&store->blocks, id);
    block->check = CHECK_DONE;
    store->blocks.in_check[CHECK_DONE]++;
    if (!store->checks || table_extra(&store->blocks.table, id)->checksum == NO_CHECKSUM) {
        checks_note_missing(store, id);
        return;
    }
    block_set_check(&store->blocks, block, CHECK_DUE);
    store->checks->verify_from = MAX(store->checks->verify_from, id);
    store->checks->owes_notice = true;
}

bool checks_init(struct store *store)
{
    if (!store->config.worker || !store->config.table.is_sealed)
        return true;
    struct checks *checks = store->checks = calloc(1, sizeof *checks);
    if (!checks)
        return false;
    for (uint32_t i = 0; i < AWAITED_PAGE_JOBS; i++)
        checks->awaited[i].job = (struct page_job){i, .is_awaited = true, .end = end_job};
    checks->background.job = (struct page_job){AWAITED_PAGE_JOBS, .end = end_job};
    checks->overdue_ns = NEVER;
    checks->fresh = calloc(1, bits_bytes(store->blocks.table.slot_limit));
    return checks->fresh != NULL;
}

void checks_free(struct store *store)
{
    struct checks *checks = store->checks;
    if (!checks)
        return;
    for (uint32_t i = 0; i < AWAITED_PAGE_JOBS; i++)
        transfer_free(&checks->awaited[i].job.pages);
    transfer_free(&checks->background.job.pages);
    free(checks->fresh);
    free(checks);
}
