/* The pause before another try to connect. Any thread. */
#pragma once

#include <sodium.h>

#include "base/clock.h"
#include "base/util.h"

#define FIRST_BACK_OFF_NS (50 * MILLISECOND)
#define LONGEST_BACK_OFF_NS (2 * SECOND)

/* Doubles from 50 ms to 2 s, and is spread so that many hosts do not all come back at once. */
static inline int64_t back_off(int64_t *pause_ns)
{
    *pause_ns = MIN(MAX(2 * *pause_ns, FIRST_BACK_OFF_NS), LONGEST_BACK_OFF_NS);
    return *pause_ns - randombytes_uniform((uint32_t)(*pause_ns / 2));
}
