/* Which address of a card, which cards together, and which card for a read. Pure functions. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdint.h>

#define MAX_CARDS 16
#define MAX_PAIRS (2 * MAX_CARDS) /* each pair brings in a card of one side at least */
#define MAX_ROUNDS 4
#define CARD_NAME_BYTES (IBV_SYSFS_NAME_MAX + 8)

/* An address's rank is the sum of what it is. Higher is better, and only equals can be paired. */
enum {
    RANK_IPV4 = 1,
    RANK_ROUTABLE = 2,
    RANK_ROCE_V2 = 4,
    RANK_INFINIBAND = 8, /* alone */
};

#define MAX_CARD_OFFERS RANK_INFINIBAND /* the ranks of RoCE lie below it */
#define MAX_OFFERS (MAX_CARDS * MAX_CARD_OFFERS)

uint32_t rank_gid(const struct ibv_gid_entry *entry);
const char *rank_name(uint32_t rank);

#define ANY_GID (-1)

/* The port's entry at `index`, or else its first of each rank, best first. Returns their number. */
uint32_t choose_gids(const struct ibv_gid_entry *table, size_t count, uint32_t port, int index,
                     struct ibv_gid_entry chosen[static MAX_CARD_OFFERS]);

/* One address of one card, as it goes to the other side. */
struct offer {
    char name[CARD_NAME_BYTES];
    uint8_t gid[16];
    uint32_t card; /* its position on its host */
    uint32_t rank, gid_index, lid;
    uint32_t mtu; /* enum ibv_mtu */
    uint32_t reads_at_once, read_pages;
};

struct offers {
    struct offer items[MAX_OFFERS];
    uint32_t count;
};

/* Positions among each side's offers. */
struct pairing {
    uint32_t dialler, owner;
};

/* What the rounds so far have shown. Starts zeroed. */
struct pairings {
    struct pairing tried[MAX_ROUNDS * MAX_PAIRS];
    uint32_t tried_count;
    uint32_t dialler_cards, owner_cards; /* a bit for each card that is in a proved pair */
};

/*
 * The next round, of MAX_ROUNDS at most: for each card that has no pair yet, the likeliest partner
 * not tried before. Notes them as tried, and returns their number.
 */
uint32_t choose_pairings(struct pairings *past, const struct offers *dialler,
                         const struct offers *owner, struct pairing round[static MAX_PAIRS]);

struct pair_load {
    int node; /* of our card; -1 if unknown */
    uint64_t waiting_bytes;
};

/* The least busy pair on that NUMA node, or of all where it has none or is -1. */
uint32_t choose_pair(const struct pair_load *pairs, uint32_t count, int node);
