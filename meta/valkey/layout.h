/* The keys and values that the directory keeps in Valkey or Redis; see docs/valkey.md. */
#pragma once

#include "base/block_name.h"
#include "base/net/address.h"

/* With the layout's version, so that releases never misread each other. */
#define KEY_PREFIX "kvring1:"
#define OWNER_PREFIX KEY_PREFIX "owner:"

/* Hashes for each namespace and group. More would spread better, and make a plan more commands. */
#define PARTS 1024

struct epoch_id {
    uint8_t owner[6]; /* a hash of its address */
    uint8_t nonce[5];
};

/* A block's value is these, end to end. An epoch writes only its own. */
struct record {
    struct epoch_id epoch;
    uint8_t tiers;
};

/* Names a hash, whose fields are blocks' keys. */
struct part {
    struct namespace_id id;
    uint32_t group, number;
};

/* Never holds a brace, so a cluster places it by the whole of it. */
struct key_name {
    char text[112];
};

struct epoch_id epoch_id_create(const struct address *owner);

static inline bool epoch_id_equal(const struct epoch_id *left, const struct epoch_id *right)
{
    return memcmp(left, right, sizeof *left) == 0;
}

struct part part_of(const struct namespace_id *id, uint32_t group, struct key key);

struct key_name name_of_part(const struct part *part);
bool part_from_name(struct part *part, const char *name);

/*
 * Holds the id of the owner's one live epoch and then its address, and expires with that epoch. A
 * zero byte and u32 features follow, and perhaps a claim, which release 0.1 neither writes nor
 * reads.
 */
struct key_name name_of_owner(const struct epoch_id *epoch);

/* Holds how often the epoch has written to one shard. `number` steers it there. */
struct key_name name_of_mark(const struct epoch_id *epoch, uint32_t number);
