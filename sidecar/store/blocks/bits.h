/* Sets of pages or slots, with a bit for each. Any thread. */
#pragma once

#include <stdbool.h>

#include "base/util.h"

static inline bool bit_is_set(const uint64_t *bits, uint32_t at)
{
    return bits[at / 64] >> at % 64 & 1;
}

static inline void set_bit(uint64_t *bits, uint32_t at)
{
    bits[at / 64] |= UINT64_C(1) << at % 64;
}

/* The first place from `at` whose bit is `value`, or `end`. */
static inline uint32_t find_bit(const uint64_t *bits, uint32_t at, uint32_t end, bool value)
{
    for (; at < end; at = (at / 64 + 1) * 64) {
        uint64_t word = (value ? bits[at / 64] : ~bits[at / 64]) >> at % 64;
        if (word)
            return MIN(at + (uint32_t)__builtin_ctzll(word), end);
    }
    return end;
}

static inline void clear_bit(uint64_t *bits, uint32_t at)
{
    bits[at / 64] &= ~(UINT64_C(1) << at % 64);
}

static inline void set_bits(uint64_t *bits, uint32_t at, uint32_t end)
{
    for (uint32_t count; at < end; at += count) {
        count = MIN(64 - at % 64, end - at);
        bits[at / 64] |= UINT64_MAX >> (64 - count) << at % 64;
    }
}

static inline size_t bits_bytes(uint32_t count)
{
    return (count / 64 + 1) * sizeof(uint64_t);
}
