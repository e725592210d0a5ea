/* kvringd's options as a bug report shows them. For the main thread, once they are read. */
#pragma once

#include <jansson.h>

#include "base/options.h"

/* Each option's value as text, or null. The caller owns the result. */
json_t *settings_describe(const struct option_spec *options);
