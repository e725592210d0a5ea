/* Further tests of the case "reads". */
#pragma once

#include "tests/unit/suites.h"

void add_source_tests(TCase *tests);
void add_plan_choice_tests(TCase *tests);
