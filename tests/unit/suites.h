/* Each test file adds its tests to one case. */
#pragma once

#include <check.h>
#include <stdbool.h>
#include <string.h>

#include "base/util.h"

void add_units_tests(TCase *tests);
void add_protocol_tests(TCase *tests);
void add_pages_tests(TCase *tests);
void add_inventory_tests(TCase *tests);
void add_store_tests(TCase *tests);
void add_store_property_tests(TCase *tests);
void add_remote_tests(TCase *tests);
void add_read_tests(TCase *tests);
void add_slice_tests(TCase *tests);
void add_policy_tests(TCase *tests);
void add_plan_tests(TCase *tests);
void add_restore_tests(TCase *tests);
void add_check_tests(TCase *tests);
void add_generation_tests(TCase *tests);
void add_api_tests(TCase *tests);
void add_link_choice_tests(TCase *tests);
void add_link_tcp_tests(TCase *tests);
void add_link_rdma_tests(TCase *tests);
void add_location_tests(TCase *tests);
void add_catalog_tests(TCase *tests);
void add_tls_tests(TCase *tests);

/* Property tests take their seed from Check's loop index, so a failure names it. */

#define ck_assert_contains(text, part)                                                             \
    ck_assert_msg(strstr(text, part), "'%s' does not contain '%s'", text, part)
