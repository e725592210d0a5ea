/* The names of blocks, which the store, the SSD, peers and the directory all use. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* An engine's hash of a run of tokens, folded to 128 bits. */
struct key {
    uint64_t low, high;
};

/* The BLAKE2b-256 of everything that decides what a block's bytes mean. */
struct namespace_id {
    uint8_t bytes[32];
};

struct block_name {
    const struct namespace_id *id;
    uint32_t group;
    struct key key;
};

/* Where a host holds a block. A set of tiers is these bits together. */
#define IN_RAM 1U
#define ON_SSD 2U
#define ANY_TIER (IN_RAM | ON_SSD)

static inline bool key_equal(struct key left, struct key right)
{
    return left.low == right.low && left.high == right.high;
}

/* Zeros stand for no key, such as the parent of a first block. */
static inline bool key_is_none(struct key key)
{
    return !key.low && !key.high;
}

static inline bool namespace_id_equal(const struct namespace_id *left,
                                      const struct namespace_id *right)
{
    return memcmp(left, right, sizeof *left) == 0;
}

/* Clients choose keys, so a secret seed keeps them from choosing buckets too. */
static inline uint64_t key_hash(struct key key, uint32_t kind, struct key seed)
{
    unsigned __int128 product =
        (unsigned __int128)(key.low ^ seed.low) * ((key.high ^ seed.high) + kind);
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}
