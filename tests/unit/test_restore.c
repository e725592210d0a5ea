/* A new store over the table that another one left. */
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/unit/store_rig.h"

enum {
    PAGES = 400
};

static struct rig rig;

/* Only if no page is lost, or held twice, does one block of the pool's size fit. */
static void assert_all_pages_come_free(void)
{
    struct member *whole = rig_join_plain(&rig, "whole", PAGES * PAGE_BYTES);
    ck_assert_uint_eq(rig_save(&rig, whole, 1, 0, 1), 1);
    ck_assert_uint_eq(store_stats(rig.store).used_bytes, PAGES * PAGE_BYTES);
    ck_assert_uint_eq(store_stats(rig.store).blocks, 1);
    store_leave(rig.store, whole);
}

static void churn(uint64_t seed, uint32_t saves)
{
    struct member *engines[] = {rig_join_plain(&rig, "a", 4096), rig_join_plain(&rig, "b", 50000)};
    for (uint32_t i = 0; i < saves; i++)
        rig_save(&rig, engines[i % 8 == 0], random_below(&seed, 300), 0,
                 1 + random_below(&seed, 3));
    store_leave(rig.store, engines[0]);
    store_leave(rig.store, engines[1]);
}

START_TEST(recency_and_the_order_of_a_prefix_survive_a_restart)
{
    rig_start(&rig, 30);
    struct member *engine = rig_join_plain(&rig, "a", 4096);
    for (uint64_t chain = 1; chain <= 3; chain++) {
        rig_save(&rig, engine, chain, 0, 5);
        rig_save(&rig, engine, chain, 5, 5);
    }
    rig_hit(&rig, engine, 1, 10);
    store_leave(rig.store, engine);
    rig_reopen(&rig);
    engine = rig_join_plain(&rig, "a", 4096);
    rig_save(&rig, engine, 4, 0, 13);
    ck_assert_uint_eq(rig_hit(&rig, engine, 2, 10), 0);
    ck_assert_uint_eq(rig_hit(&rig, engine, 3, 10), 7);
    ck_assert_uint_eq(rig_hit(&rig, engine, 1, 10), 10);
    store_leave(rig.store, engine);
    rig_stop(&rig);
}

/* The child does nothing but change the table, so each kill lands in the middle of that. */
START_TEST(a_kill_at_any_instruction_leaves_a_sound_table)
{
    rig_start(&rig, PAGES);
    ck_assert_ptr_ne(mmap(rig.config.table.image, table_bytes(PAGES), PROT_READ | PROT_WRITE,
                          MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
                     MAP_FAILED);
    uint64_t seed = 1, restored = 0;
    for (uint32_t kills = 0; kills < 300; kills++) {
        pid_t child = fork();
        if (child == 0) {
            rig_reopen(&rig);
            if (kills % 2) {
                churn(~(uint64_t)kills, 50);
                raise(SIGSTOP);
            }
            churn(kills, UINT32_MAX);
        }
        /* Half the kills race the restart. The others wait for blocks, however slow the machine. */
        if (kills % 2) {
            waitpid(child, NULL, WUNTRACED);
            kill(child, SIGCONT);
        }
        clock_sleep(random_below(&seed, 3 * MILLISECOND));
        kill(child, SIGKILL);
        waitpid(child, NULL, 0);
        rig_reopen(&rig);
        ck_assert_uint_eq(store_stats(rig.store).damaged_blocks, 0);
        restored += store_stats(rig.store).restored_blocks;
        if (kills % 10 == 0)
            assert_all_pages_come_free();
    }
    ck_assert_uint_gt(restored, 300);
    rig_stop(&rig);
}

START_TEST(a_damaged_table_gives_no_page_twice_and_loses_none)
{
    uint64_t seed = (uint64_t)_i << 32;
    rig_start(&rig, PAGES);
    churn(seed, 2000);
    struct table_image *image = rig.config.table.image;
    for (unsigned i = 0; i < 200; i++) {
        uint32_t *words = (uint32_t *)&image->slots[1 + random_below(&seed, image->slots_made - 1)];
        words[random_below(&seed, 16)] = random_below(&seed, i % 4 ? PAGES : UINT32_MAX);
    }
    rig_reopen(&rig);
    ck_assert_uint_gt(store_stats(rig.store).damaged_blocks, 0);
    churn(seed, 100);
    assert_all_pages_come_free();
    rig_stop(&rig);
}

START_TEST(a_damaged_link_from_another_tenant_does_not_keep_a_share_above_its_new_quota)
{
    static struct tenant_config tenants[] = {{"first"}, {"second"}};
    struct rig_engine limited = {"limited", .groups = {{1, 0, PAGE_BYTES}}, .tenant = 1};
    rig_start(&rig, PAGES);
    rig.config.tenants = tenants;
    rig.config.tenant_count = COUNT_OF(tenants);
    rig_reopen(&rig);
    struct member *engines[] = {rig_join(&rig, limited), rig_join_plain(&rig, "a", PAGE_BYTES)};
    for (unsigned i = 0; i < COUNT_OF(engines); i++) {
        rig_save(&rig, engines[i], 1, 0, 100);
        store_leave(rig.store, engines[i]);
    }
    rig.config.table.image->slots[101].block.parent = 100;
    tenants[1].quota_pages = 10;
    rig_reopen(&rig);
    engines[0] = rig_join(&rig, limited);
    ck_assert_uint_eq(rig_save(&rig, engines[0], 2, 0, PAGES), 10);
    store_leave(rig.store, engines[0]);
    rig_stop(&rig);
}

void add_restore_tests(TCase *tests)
{
    tcase_add_test(tests, recency_and_the_order_of_a_prefix_survive_a_restart);
    tcase_add_test(tests, a_kill_at_any_instruction_leaves_a_sound_table);
    tcase_add_test(tests,
                   a_damaged_link_from_another_tenant_does_not_keep_a_share_above_its_new_quota);
    tcase_add_loop_test(tests, a_damaged_table_gives_no_page_twice_and_loses_none, 0, 20);
}
