/* A reliable connection from one of our cards to one of theirs. For its link's thread. */
#pragma once

#include "sidecar/peer/verbs/nics.h"

#define QUEUE_DEPTH 256

enum pair_role {
    PAIR_READS,  /* and lets the other side do nothing */
    PAIR_SERVES, /* and lets it read */
};

/* What each side must know of the other's queue pair. Both fields have 24 bits. */
struct pair_end {
    uint32_t number, first_packet;
};

struct read {
    struct pull *pull;
    uint64_t target, source;
    uint32_t target_key, source_key, bytes;
};

struct pair {
    struct card *card;
    struct offer ours, theirs;
    struct pair_end end;
    struct ibv_comp_channel *channel;
    struct ibv_cq *completions;
    struct ibv_qp *queue;
    uint32_t depth;

    /* A page that is read once, to prove the path. It is large enough to need the whole MTU. */
    char proof[PAGE_BYTES];
    struct ibv_mr *proof_region;

    /* A ring with free-running positions: ended <= posted <= queued. */
    struct read *reads;
    uint64_t capacity, ended, posted, queued;
    uint64_t waiting_bytes;
};

/* ---- pair.c ---- */

/* NULL on failure. */
struct pair *pair_open(struct nics *nics, enum pair_role role, const struct offer *ours,
                       const struct offer *theirs, struct error *error);

/* On RoCE the kernel looks the neighbour up first, which takes a second where there is none. */
int pair_connect(struct pair *pair, struct pair_end theirs, struct error *error);

/* Afterwards no byte lands. It touches no pull. NULL is ignored. */
void pair_close(struct pair *pair);

/* ---- reads.c ---- */

/* Counts the read in its pull. It starts with a later pair_post(). */
int pair_queue(struct pair *pair, const struct read *read, struct error *error);
int pair_post(struct pair *pair, struct error *error);

/* Never waits. Returns how many reads ended; channel->fd is readable when more may have. */
int pair_advance(struct pair *pair, struct error *error);
