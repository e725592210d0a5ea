/* The operations of a member. Each is stepped until it is done. For the control thread. */
#pragma once

#include "sidecar/store/policy/policy.h"

struct store;
struct member;

enum step {
    STEP_AGAIN, /* the budget ran out */
    STEP_COPY,  /* move `transfer`, set `outcome` if that failed, then step again */
    STEP_WAIT,  /* step again once store_changes() is different, or at `wake_ns` */
    STEP_DONE,
};

/* The caller zeroes it, fills in the question, and keeps it in place until STEP_DONE. */
struct request {
    struct member *member;
    const struct key *keys;   /* all but a load */
    const struct key *parent; /* save; may be NULL */
    const uint32_t *blocks;   /* save, load: per group, key_count / span of them, or NO_BLOCK */
    uint32_t key_count;
    uint32_t first_key; /* load */
    uint32_t zone;      /* where new blocks should go */
    uint64_t lease;     /* a load's question; a lookup's answer */
    /*
     * It waits no longer for reads or for others' copies, and answers with what there is by then.
     * A lookup with a deadline of 0 leaves its first reads running, for the next one to find.
     */
    int64_t deadline_ns;
    struct save_terms {
        const void *tag; /* may be NULL */
        uint32_t tag_bytes;
        int64_t ttl_ms; /* 0 for none */
        bool has_era;   /* if not, it is the present one */
        uint32_t era;   /* in which its data came to be; it stores nothing that was erased since */
        /* NULL for none. Key i's annex ends at annex_ends[i], where the next begins. */
        const uint32_t *annex_ends;
        const unsigned char *annexes;
    } save;
    struct hint_terms {
        uint32_t flags; /* HINT_FLAG_*, with no conflict */
        int64_t keep_ns;
    } hint;
    bool is_ram_only;  /* lookup: it reads nothing */
    bool is_cancelled; /* all but a save or load: may be set before any step */

    int64_t wake_ns;
    struct transfer transfer;
    enum outcome outcome;
    uint32_t count; /* leading keys hit, stored, loaded or kept; after a prefetch, in RAM */
    uint32_t found; /* lookup, prefetch: the hit if every read had succeeded in time */
    uint32_t hit_blocks[HIT_SOURCES]; /* lookup */
    struct {
        uint32_t ram_count;
        uint64_t pages[HIT_SOURCES];
        int64_t expected_ns;
    } probe;

    /* The store's own. */
    struct {
        unsigned phase;
        uint32_t position;
        union {
            struct lease *lease;
            struct save *save;
            struct search *search;
        };
        struct hinting *hinting;
    } state;
};

/* How long the hit would be, and what it would cost. It reads, pins and uses nothing. */
enum step store_probe(struct store *store, struct request *request, int *budget);

/* Brings the hit into RAM, after all lookups. It leaves no pin, and is no use of the blocks. */
enum step store_prefetch(struct store *store, struct request *request, int *budget);

/* Brings the hit into RAM, uses it, and leases it. */
enum step store_lookup(struct store *store, struct request *request, int *budget);

/* Acts on what a client says of a conversation. With "soon" or a keep it is also a prefetch. */
enum step store_hint(struct store *store, struct request *request, int *budget);

enum step store_save(struct store *store, struct request *request, int *budget);
enum step store_load(struct store *store, struct request *request, int *budget);

/* Does nothing unless the member holds that lease. */
void store_release(struct store *store, struct member *member, uint64_t lease);

/* Counts the events that a waiting request may be waiting for. */
uint64_t store_changes(const struct store *store);
