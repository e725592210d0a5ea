/*
 * Which of a block's holders a search reads it from, and what it does about those that are slow.
 * README.md in the folder above has the rules. For the control thread.
 */
#pragma once

#include "sidecar/store/ops/search.h"

/* What a probe has given to each holder so far, where a fetch would have given it reads. */
struct tally {
    struct tally_entry {
        uint64_t pages[READ_PATHS];
        uint8_t paths; /* a bit for each that is used */
    } of[MAX_SOURCES][MAX_QUERY_HOLDERS];
    uint64_t queued_pages; /* of a prefetch that is reading this very hit */
};

/* ---- choice.c ---- */

/* The holder that should deliver it first. `tally` is NULL but in a probe. */
struct choice choice_make(struct search *search, uint32_t g, uint32_t at,
                          const struct tally *tally);

/* When it should have delivered so many pages more. */
int64_t choice_expected_ns(const struct search *search, const struct choice *choice, uint64_t pages,
                           const struct tally *tally);

/* Whether a block would be late even if the holder were twice as fast as it has been. */
bool choice_is_too_slow(struct search *search, uint32_t g, uint32_t at,
                        const struct choice *choice);

/* Whether a remote source has the block; and whether a local one has it, and is not too slow. */
bool choice_has_remote(const struct search *search, uint32_t g, uint32_t at);
bool choice_has_timely_local(const struct search *search, uint32_t g, uint32_t at);

/* ---- takeover.c ---- */

/* Frees overdue blocks for a faster holder. True if the search must go through its reads again. */
bool takeover_review(struct search *search, int *budget);

/* Likewise, for each block that is on its way from another host and that a local source has. */
void takeover_by_local_sources(struct search *search, int *budget);

/* Has later searches not join the block's read, if that is from another host. */
void takeover_abandon_remote(struct search *search, uint32_t g, uint32_t at);

/* ---- trial.c ---- */

/* For a holder that was passed over as slow. Notes a trial of it, if one is due. */
void trial_propose(struct search *search, uint32_t g, uint32_t at, const struct choice *slow);

/* Starts the trial that was noted, if any. Call it after the search's own reads have their room. */
void trial_start(struct search *search, int *budget);
