#include "sidecar/store/store.h"
#include "tests/unit/suites.h"

/* Its peers announce that parent to routers, and a link for eviction may pass over blocks. */
START_TEST(a_drain_names_a_parent_only_if_it_is_known_to_be_the_block_before)
{
    const uint64_t known_parents[] = {11, 12, 0};
    struct inventory inventory = {0};
    inventory_reserve(&inventory, 3);
    inventory.count = 3;
    inventory.items[0] = (struct item){.space = UINT32_MAX};
    inventory.items[1] = (struct item){.key = {.low = 11}, .value = 2, .slot = 1};
    inventory.items[2] = (struct item){
        .key = {.low = 13}, .parent_key_low = known_parents[_i], .slot = 2, .parent = 1};
    inventory_rank(&inventory);
    ck_assert_uint_eq(inventory.items[1].key.low, 13);
    ck_assert_uint_eq(inventory.items[1].parent, _i == 0 ? 0 : NO_PARENT);
    inventory_free(&inventory);
}

void add_inventory_tests(TCase *tests)
{
    tcase_add_loop_test(tests, a_drain_names_a_parent_only_if_it_is_known_to_be_the_block_before, 0,
                        3);
}
