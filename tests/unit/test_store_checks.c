/* Checksums and overwriting, with a page worker that does its jobs only when it is told to. */
#include "tests/unit/store_rig.h"

enum {
    PAGES = 64,
    KEYS = 20,
};

static struct rig rig;
static struct member *engine;
static uint64_t contents[PAGES]; /* a word stands for a page */
static struct page_job *jobs[MAX_PAGE_JOBS];

static void take_job(struct page_worker *worker, struct page_job *job)
{
    (void)worker;
    ck_assert_ptr_null(jobs[job->number]);
    jobs[job->number] = job;
}

static void do_job(struct page_job *job)
{
    for (uint32_t i = 0; i < job->pages.block_count; i++)
        job->hashes[i] = contents[job->pages.extents[job->pages.blocks[i].first_extent].page];
    for (uint32_t i = 0; job->zeroes && i < job->pages.extent_count; i++)
        memset(&contents[job->pages.extents[i].page], 0,
               job->pages.extents[i].count * sizeof *contents);
}

static void end_job(struct page_job *job)
{
    jobs[job->number] = NULL;
    store_page_job_done(rig.store, job);
}

static bool work(bool only_awaited)
{
    bool any = false;
    rig_pass_time(&rig, only_awaited ? 0 : 2 * SECOND);
    for (uint32_t i = 0; i < MAX_PAGE_JOBS; i++) {
        if (jobs[i] && (jobs[i]->is_awaited || !only_awaited)) {
            do_job(jobs[i]);
            end_job(jobs[i]);
            any = true;
        }
    }
    return any;
}

static void work_to_the_end(void)
{
    while (work(false))
        continue;
}

static void reopen(void)
{
    store_leave(rig.store, engine);
    memset(jobs, 0, sizeof jobs);
    rig_reopen(&rig);
    rig_pass_time(&rig, 0);
    engine = rig_join_plain(&rig, "a", PAGE_BYTES);
}

/* Chain 1 lies in the first pages, in its order, and has its checksums. */
static void start(void)
{
    static struct page_worker worker = {take_job};
    rig_start(&rig, PAGES);
    rig.config.worker = &worker;
    rig.config.table.is_sealed = true;
    rig.config.date_ms = 1000;
    engine = rig_join_plain(&rig, "a", PAGE_BYTES);
    reopen();
    for (uint32_t page = 0; page < PAGES; page++)
        contents[page] = page + 1;
    rig_save(&rig, engine, 1, 0, KEYS);
    work_to_the_end();
}

static void stop(void)
{
    store_leave(rig.store, engine);
    rig_stop(&rig);
}

/* The background job never ends meanwhile. */
static uint32_t finish_with_checks(struct rig_request *request)
{
    ck_assert_int_eq(rig_advance(&rig, request), STEP_WAIT);
    for (enum step step = STEP_WAIT; step != STEP_DONE; step = rig_advance(&rig, request))
        ck_assert(step == STEP_COPY || work(true));
    uint32_t count = request->request.count;
    store_release(rig.store, engine, request->request.lease);
    rig_free(request);
    return count;
}

START_TEST(every_kind_of_lookup_has_its_blocks_verified_first_and_hits_up_to_the_damage)
{
    start();
    reopen();
    contents[15] ^= 1;
    ck_assert_uint_eq(rig_finish(&rig, rig_request(store_probe, engine, 1, 0, KEYS)).count, KEYS);
    struct rig_request *request =
        rig_request(_i & 4 ? store_prefetch : store_lookup, engine, 1, 0, KEYS);
    request->request.is_ram_only = _i & 1;
    request->request.deadline_ns = _i & 2 ? 0 : NEVER;
    ck_assert_uint_eq(finish_with_checks(request), 15);
    ck_assert_uint_eq(store_stats(rig.store).damaged_blocks, 1);
    stop();
}

START_TEST(a_lookup_whose_time_runs_out_hits_only_what_was_verified)
{
    start();
    reopen();
    ck_assert_uint_eq(finish_with_checks(rig_request(store_lookup, engine, 1, 0, 5)), 5);
    struct rig_request *request = rig_request(store_lookup, engine, 1, 0, KEYS);
    request->request.deadline_ns = _i ? rig.now_ns + SECOND : 0;
    ck_assert_int_eq(rig_advance(&rig, request), STEP_WAIT);
    rig_pass_time(&rig, request->request.wake_ns - rig.now_ns);
    struct request hit = rig_finish(&rig, request);
    ck_assert_uint_eq(hit.count, 5);
    store_release(rig.store, engine, hit.lease);
    stop();
}

START_TEST(a_save_takes_only_a_verified_block_for_a_duplicate)
{
    start();
    reopen();
    contents[15] ^= 1;
    ck_assert_uint_eq(finish_with_checks(rig_request(store_save, engine, 1, 0, KEYS)), KEYS);
    ck_assert_uint_eq(store_stats(rig.store).saved_blocks, 1);
    ck_assert_uint_eq(rig_hit(&rig, engine, 1, KEYS), KEYS);
    stop();
}

START_TEST(a_slot_that_is_reused_while_it_is_hashed_gets_the_checksum_of_its_new_block)
{
    start();
    rig_save(&rig, engine, 2, 0, KEYS);
    rig_pass_time(&rig, SECOND);
    struct page_job *job = jobs[AWAITED_PAGE_JOBS];
    do_job(job);
    while (store_evict_some(rig.store, &(uint64_t){0}))
        continue;
    rig_save(&rig, engine, 3, 0, PAGES);
    for (uint32_t page = 0; page < PAGES; page++)
        contents[page] += PAGES;
    end_job(job);
    ck_assert_uint_eq(store_stats(rig.store).pending_checksums, PAGES);
    work_to_the_end();
    reopen();
    work_to_the_end();
    ck_assert_uint_eq(store_stats(rig.store).verified_blocks, PAGES);
    stop();
}

START_TEST(overwriting_waits_for_a_lease_of_erased_blocks_while_saves_go_on)
{
    start();
    struct request hit = rig_finish(&rig, rig_request(store_lookup, engine, 1, 0, KEYS));
    store_erase(rig.store, &(struct erasure){.kind = ERASE_TENANT, .tenant = "tenant"});
    rig_pass_time(&rig, 0);
    store_begin_overwrite(rig.store, 1);
    work(false);
    struct rig_request *save = rig_request(store_save, engine, 2, 0, KEYS);
    ck_assert_int_eq(rig_advance(&rig, save), STEP_COPY);
    for (uint32_t i = 0; i < KEYS; i++)
        contents[save->request.transfer.extents[i].page] = UINT64_MAX;
    ck_assert_uint_eq(rig_finish(&rig, save).count, KEYS);
    for (unsigned i = 0; i < 10; i++) {
        rig_pass_time(&rig, 20 * MILLISECOND);
        work(true);
    }
    ck_assert_uint_eq(store_overwrite_progress(rig.store).ended, 0);
    ck_assert_uint_eq(contents[0], 1);
    store_release(rig.store, engine, hit.lease);
    for (unsigned i = 0; i < 2 * PAGES; i++)
        work(false);
    ck_assert_uint_eq(store_overwrite_progress(rig.store).ended, 1);
    uint32_t unzeroed = 0;
    for (uint32_t page = 0; page < PAGES; page++)
        unzeroed += contents[page] != 0;
    ck_assert_uint_eq(unzeroed, KEYS);
    ck_assert_uint_eq(store_stats(rig.store).used_bytes, KEYS * PAGE_BYTES);
    stop();
}

void add_check_tests(TCase *tests)
{
    tcase_add_loop_test(
        tests, every_kind_of_lookup_has_its_blocks_verified_first_and_hits_up_to_the_damage, 0, 5);
    tcase_add_loop_test(tests, a_lookup_whose_time_runs_out_hits_only_what_was_verified, 0, 2);
    tcase_add_test(tests, a_save_takes_only_a_verified_block_for_a_duplicate);
    tcase_add_test(tests,
                   a_slot_that_is_reused_while_it_is_hashed_gets_the_checksum_of_its_new_block);
    tcase_add_test(tests, overwriting_waits_for_a_lease_of_erased_blocks_while_saves_go_on);
}
