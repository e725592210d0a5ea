/*
 * Where to fetch a prefix from: the question that a sidecar puts to the directory, and the answer.
 *
 * The legs are for a requester that knows nothing of speeds. For each key they take the first of
 * these that holds it: the requester's RAM, a peer's RAM, the requester's SSD, a peer's SSD. Among
 * peers that are equal in this, the plan takes few and long legs. The choices say who else holds
 * each key, so that the requester can go by what it has measured.
 */
#pragma once

#include "base/block_name.h"
#include "base/net/address.h"

#define PLAN_KEYS 4096 /* in one question; a longer prefix is asked for in parts */
#define PLAN_OWNERS 8
#define PLAN_EXCLUDED 32

struct plan_question {
    const struct namespace_id *id;
    uint32_t group;
    const struct key *keys;
    const uint8_t *held; /* for each key, the tiers in which the requester has it */
    uint32_t key_count;
    uint8_t tiers;  /* of peers, that may be used */
    bool with_gaps; /* a key without a source is passed over, and does not end the plan */
    /* Owners to leave out: the requester itself, and peers that it cannot reach. */
    const struct address *excluded;
    uint32_t excluded_count;
};

/* Keys that one peer holds in one tier. */
struct plan_leg {
    uint16_t first, count;
    uint8_t owner; /* within plan.owners */
    uint8_t tier;
};

/* Keys that the same peers hold. Bit n stands for plan.owners[n], and is in at most one set. */
struct plan_choice {
    uint16_t first, count;
    uint8_t in_ram, on_ssd;
};

struct plan {
    uint32_t key_count; /* leading keys that have a source; with gaps, all that were asked for */
    uint32_t owner_count;
    uint32_t leg_count;
    struct address owners[PLAN_OWNERS];
    /* In order. Keys outside them are the requester's own, or gaps. */
    struct plan_leg legs[PLAN_KEYS];

    /* A kvring-meta of release 0.1 leaves these 0. */
    uint32_t spare_count; /* owners that have no leg. They follow the others in `owners`. */
    uint32_t choice_count;
    struct plan_choice choices[PLAN_KEYS]; /* in order */
};
