/*
 * How two sides find the pairs of cards that work. They exchange their cards' addresses; then, in
 * rounds, the dialler names pairings, both connect them, and the dialler proves each with a read.
 */
#pragma once

#include "sidecar/peer/verbs/pair.h"

#define REASON_BYTES ((uint32_t)sizeof(struct error))

struct trial {
    struct pairing pairing;
    struct pair_end end;
};

struct trial_answer {
    struct pair_end end; /* its number is 0 if the owner could not connect */
    uint64_t proof_address, proof_checksum;
    uint32_t proof_key, unused;
};

/* Each step gives -ETIMEDOUT while what it awaits has not come. */
typedef int agreement_step(struct agreement *agreement, struct error *error);

struct agreement {
    struct link *link;
    agreement_step *step; /* the next; NULL when only the last frame has yet to leave */
    struct offers ours, theirs;
    int64_t deadline_ns;
    int64_t give_up_ns;  /* on RDMA, early enough that TCP can still be agreed on */
    struct error reason; /* the first thing that kept a card from being used */

    struct pair *round[MAX_PAIRS]; /* NULL where a trial has failed */
    uint32_t round_count, rounds;
    uint32_t pending; /* a bit for each trial whose proof is awaited */

    /* The dialler's. */
    struct pairings past;
    struct trial_answer answers[MAX_PAIRS];
    struct pull proofs[MAX_PAIRS];
    uint32_t proved;
    int64_t proofs_due_ns; /* NEVER unless it awaits proofs */
};

/* Each side's first step. */
agreement_step dialler_take_offers, owner_take_offers;

/* At any point. It closes the trials that are under way. */
void agreement_end(struct link *link);

void agreement_queue_offers(struct agreement *agreement);
int agreement_take_offers(struct agreement *agreement, struct error *error);

/* Keeps the first reason only: the likeliest pairings are tried first. */
__attribute__((format(printf, 2, 3))) void agreement_note(struct agreement *agreement,
                                                          const char *format, ...);

/* False, with a note, unless the trial is connected. */
bool agreement_connect(struct agreement *agreement, struct pair *pair, struct pair_end theirs);

/* Moves the trials whose bit is set to the link, and closes the others. */
void agreement_end_round(struct agreement *agreement, uint32_t proved);

int pair_end_check(struct pair_end end, struct error *error);
