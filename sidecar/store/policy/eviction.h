/*
 * What an eviction policy fills in. To add one, write a file like reuse.c and name it in EVICTIONS.
 *
 * A policy values turns. A turn is one request with the blocks that no later request has used. The
 * least valuable turn is evicted from its tail. Pins, prefixes, hints and reclaimable blocks are
 * seen to before the policy is asked. Time is the share's count of turns. For the control thread.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/util.h"

#define AGE_STEPS 44 /* two to each doubling */

enum turn_kind {
    TURN_LOOKUP,
    TURN_SAVE,     /* that continues no recent lookup */
    TURN_PREFETCH, /* or a hint that the prefix is needed soon */
    TURN_PEER,     /* another host read the blocks, or handed them over */
    TURN_KINDS,
};

enum turn_hint {
    TURN_UNHINTED,
    TURN_NEEDED_SOON,
    TURN_CALLED_TOOL,
    TURN_ENDED,
    TURN_HINTS,
};

#define MAX_SIZE_CLASS 15
#define GAP_FRACTIONS 4

/* What is known of a turn. A size class is the count of bits in a count of keys. */
struct reuse_class {
    uint8_t kind, hint, tenant;
    uint8_t earlier_turns;              /* of its conversation. Without any, the gaps are 0. */
    uint8_t gap;                        /* the age step of the turn before, when this one came */
    uint8_t usual_gap;                  /* a moving average of those, times GAP_FRACTIONS */
    uint8_t size, known_size, new_size; /* all its keys, those seen before, and the rest */
    uint8_t new_eighths;
};

struct worth {
    float value;        /* hits for each turn of time that a block is kept */
    unsigned last_step; /* up to this age step, the value does not fall below that */
};

/* A policy that leaves all of this zero is LRU. So is any other, until blocks have come back. */
struct eviction {
    /* Each share has a state. The pool file keeps it, so a damaged one must only cost hits. */
    size_t state_bytes;
    uint32_t state_version;
    void (*reset)(void *state);
    bool (*is_sound)(const void *state);

    /* Of a turn's blocks, the part `waiting` reached that age step, and `returned` came back in it.
     */
    void (*learn)(void *state, const struct reuse_class *reuse_class, unsigned step, float waiting,
                  float returned);

    struct worth (*value)(const void *state, const struct reuse_class *reuse_class, unsigned step);

    /* That a block of age `age` comes back before it is `end` old. */
    float (*chance)(const void *state, const struct reuse_class *reuse_class, uint64_t age,
                    uint64_t end);
};

static inline unsigned bit_count_of(uint64_t value)
{
    return value ? 64U - (unsigned)__builtin_clzll(value) : 0;
}

static inline unsigned age_step(uint64_t age)
{
    unsigned bits = bit_count_of(age | 4) - 1;
    return age < 4 ? (unsigned)age
                   : MIN(2 * bits + (unsigned)(age >> (bits - 1) & 1), AGE_STEPS - 1U);
}

/* The least age of a step. */
static inline uint32_t step_start(unsigned step)
{
    return step < 4 ? step : (2U + step % 2) << (step / 2 - 1);
}
