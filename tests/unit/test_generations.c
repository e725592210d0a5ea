#include <pthread.h>
#include <sched.h>
#include <stdlib.h>

#include "sidecar/ssd/log_entries.h"
#include "tests/unit/suites.h"

static struct generations table;
static struct ssd_namespaces namespaces = {.lock = PTHREAD_MUTEX_INITIALIZER};
static struct log_entries rings[2];
static const struct namespace_id space = {{1}};
static const struct block_name name = {&space, 0, {1, 2}};
static char events[16];

static void record_event(void *unused, const struct block_name *changed,
                         struct generation generation, bool visible)
{
    (void)unused, (void)changed;
    size_t length = strlen(events);
    if (length + 2 < sizeof events) {
        events[length] = visible ? '+' : '-';
        events[length + 1] = (char)('0' + generation.begin % 10);
    }
}

static void start(void)
{
    generations_register_thread();
    ck_assert(
        generations_init(&table, (struct key){5, 7}, (struct generation_listener){record_event}));
    ck_assert(generations_add_filter(&table, 256));
    for (uint32_t i = 0; i < COUNT_OF(rings); i++)
        rings[i] =
            (struct log_entries){&table, i, &namespaces, .kinds_lock = PTHREAD_MUTEX_INITIALIZER};
}

static void stop(void)
{
    log_entries_free(&rings[0]);
    log_entries_free(&rings[1]);
    for (uint32_t i = 0; i <= table.filter_mask; i++)
        ck_assert_uint_eq(table.filter[i], 0);
    generations_free(&table);
    generations_unregister_thread();
}

static struct generation_entry *begin_write(uint32_t ring, const struct block_name *of,
                                            uint64_t begin)
{
    struct listing listing = {{*of->id}, {.key = of->key, .pages = 1}};
    struct generation_entry *entry = log_entries_make(&rings[ring], &listing, begin, 0);
    entry_list_append(&rings[ring].entries, entry);
    return entry;
}

static void retire_before(struct log_entries *ring, uint64_t position)
{
    while (ring->entries.first && ring->entries.first->begin < position)
        log_entries_retire_first(ring, &ring->entries);
}

static int64_t visible_begin(void)
{
    struct found_record copy;
    return generations_find(&table, &name, &copy) ? (int64_t)copy.generation.begin : -1;
}

START_TEST(a_generation_is_visible_from_its_commit_until_the_ring_passes_it)
{
    struct generation_entry *entry = begin_write(0, &name, 3);
    ck_assert_int_eq(visible_begin(), -1);
    ck_assert(generations_commit(&table, entry, NULL));
    retire_before(&rings[0], 3);
    ck_assert_int_eq(visible_begin(), 3);
    retire_before(&rings[0], 4);
    ck_assert_int_eq(visible_begin(), -1);
    ck_assert_str_eq(events, "+3-3");
}

START_TEST(nothing_that_befalls_an_old_generation_touches_a_newer_one)
{
    uint32_t old_ring = (uint32_t)_i;
    struct generation_entry *old = begin_write(old_ring, &name, 1);
    ck_assert(generations_commit(&table, begin_write(0, &name, 2), NULL));
    ck_assert(!generations_commit(&table, old, NULL));
    ck_assert(!generations_retire(&table, &name, entry_generation(old)));
    retire_before(&rings[old_ring], 2);
    ck_assert_int_eq(visible_begin(), 2);
    ck_assert_str_eq(events, "+2");
}

START_TEST(a_rewrite_on_another_ring_replaces_only_the_generation_that_it_names)
{
    struct generation_entry *first = begin_write(0, &name, 9);
    struct generation named = entry_generation(first);
    ck_assert(generations_commit(&table, first, NULL));
    ck_assert(generations_commit(&table, begin_write(1, &name, 4), &named));
    ck_assert(!generations_commit(&table, begin_write(0, &name, 10), &named));
    ck_assert_str_eq(events, "+9-9+4");
}

static _Atomic bool writing = true;

static void *read_until_done(void *torn)
{
    generations_register_thread();
    for (uint64_t i = 0; writing; i++) {
        struct block_name asked = {&space, 0, {i % 500, 0}};
        struct found_record copy;
        if (generations_find(&table, &asked, &copy) && copy.generation.begin % 500 != i % 500)
            *(bool *)torn = true;
    }
    generations_unregister_thread();
    return NULL;
}

START_TEST(a_reader_without_a_lock_never_sees_a_freed_or_foreign_entry)
{
    pthread_t reader;
    bool torn = false;
    pthread_create(&reader, NULL, read_until_done, &torn);
    for (uint64_t begin = 0; begin < 100000; begin++) {
        struct block_name written = {&space, 0, {begin % 500, 0}};
        generations_commit(&table, begin_write(0, &written, begin), NULL);
        retire_before(&rings[0], begin - MIN(begin, 300 + begin / 1000 % 400));
    }
    writing = false;
    pthread_join(reader, NULL);
    ck_assert(!torn);
}

/*
 * liburcu keeps the entries and the buckets in one list, with flags in the low bits of its links.
 * A search for an absent key walks from its bucket towards the next.
 */
__attribute__((no_sanitize("thread"))) static size_t
longest_chain(const struct generation_entry *entries, size_t count)
{
    size_t longest = 0, length = 0;
    struct cds_lfht_iter first;
    urcu_memb_read_lock();
    cds_lfht_first(table.table, &first);
    for (const struct cds_lfht_node *node = cds_lfht_iter_get_node(&first); node;
         node = (const struct cds_lfht_node *)((uintptr_t)node->next & ~(uintptr_t)7)) {
        bool is_entry = (uintptr_t)node - (uintptr_t)entries < count * sizeof *entries;
        length = is_entry ? length + 1 : 0;
        longest = MAX(longest, length);
    }
    urcu_memb_read_unlock();
    return longest;
}

static void commit_range(struct generation_entry *entries, size_t first, size_t end)
{
    static struct ssd_namespace owner;
    static struct record_kind kind = {{{1}}, .pages = 1, .space = &owner};
    for (size_t i = first; i < end; i++) {
        entries[i] = (struct generation_entry){.begin = i, .kind = &kind};
        key_fold(&entries[i].key, &i, sizeof i, 1);
        generations_commit(&table, &entries[i], NULL);
    }
}

#define FIRST_RECORDS 4096
#define RECORDS 200000

/* Any thread that this one wakes on its processor runs at once, and to its end. */
static void *commit_first_records(void *entries)
{
    sched_setscheduler(0, SCHED_IDLE, &(struct sched_param){0});
    generations_register_thread();
    commit_range(entries, 0, FIRST_RECORDS);
    generations_unregister_thread();
    return NULL;
}

START_TEST(chains_stay_short_though_a_resize_overtakes_the_commit_that_caused_it)
{
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET((unsigned)sched_getcpu(), &one);
    stop();
    ck_assert_int_eq(sched_setaffinity(0, sizeof one, &one), 0);
    start();
    struct generation_entry *entries = calloc(RECORDS, sizeof *entries);
    pthread_t ring;
    pthread_create(&ring, NULL, commit_first_records, entries);
    pthread_join(ring, NULL);
    commit_range(entries, FIRST_RECORDS, RECORDS);
    size_t longest = longest_chain(entries, RECORDS);
    ck_assert_uint_gt(longest, 0);
    ck_assert_uint_lt(longest, 6 * MAX_ENTRIES_PER_BUCKET);
    for (size_t i = 0; i < RECORDS; i++)
        generations_retire(&table, &(struct block_name){&space, 0, entries[i].key},
                           entry_generation(&entries[i]));
    generations_wait_for_readers();
    free(entries);
}

void add_generation_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, start, stop);
    tcase_add_test(tests, a_generation_is_visible_from_its_commit_until_the_ring_passes_it);
    tcase_add_loop_test(tests, nothing_that_befalls_an_old_generation_touches_a_newer_one, 0, 2);
    tcase_add_test(tests, a_rewrite_on_another_ring_replaces_only_the_generation_that_it_names);
    tcase_add_test(tests, a_reader_without_a_lock_never_sees_a_freed_or_foreign_entry);
    tcase_add_test(tests, chains_stay_short_though_a_resize_overtakes_the_commit_that_caused_it);
}
