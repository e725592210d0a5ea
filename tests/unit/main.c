#include <sodium.h>

#include "base/log.h"
#include "tests/unit/store_rig.h"

static void evict_by_reuse(void)
{
    rig_eviction = EVICTION_reuse;
}

/* What holds under LRU holds under the policy that learns. */
static void add_reuse_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, evict_by_reuse, NULL);
    add_store_tests(tests);
    add_store_property_tests(tests);
    add_remote_tests(tests);
    add_read_tests(tests);
    add_restore_tests(tests);
}

int main(void)
{
    static const struct {
        const char *name;
        void (*add)(TCase *);
        const char *tags;
    } cases[] = {
        {"units", add_units_tests},
        {"protocol", add_protocol_tests, "threaded"},
        {"pages", add_pages_tests},
        {"inventory", add_inventory_tests},
        {"store", add_store_tests},
        {"store properties", add_store_property_tests},
        {"remote", add_remote_tests},
        {"reads", add_read_tests},
        {"slices", add_slice_tests},
        {"policy", add_policy_tests},
        {"plan", add_plan_tests},
        {"restore", add_restore_tests},
        {"checks", add_check_tests},
        {"reuse", add_reuse_tests},
        {"generations", add_generation_tests, "threaded"},
        {"api", add_api_tests, "threaded"},
        {"link choices", add_link_choice_tests, "threaded"},
        {"link tcp", add_link_tcp_tests, "threaded"},
        {"link rdma", add_link_rdma_tests, "threaded"},
        {"location", add_location_tests},
        {"catalog", add_catalog_tests},
        {"tls", add_tls_tests},
    };
    if (sodium_init() < 0)
        return 1;
    log_configure((struct log_config){LOG_ERROR});
    Suite *suite = suite_create("kvring");
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        TCase *tests = tcase_create(cases[i].name);
        tcase_set_timeout(tests, 120);
        tcase_set_tags(tests, cases[i].tags);
        cases[i].add(tests);
        suite_add_tcase(suite, tests);
    }
    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);
    int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed != 0;
}
