/*
 * How fast a holder has lately been read. Until it has been, and again after some idle minutes, the
 * answer is a hopeful guess, so that a source that was once slow gets another chance.
 * For the control thread. Starts zeroed.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct read_speed {
    int64_t latency_ns;
    double bytes_per_ns;
};

struct meter {
    double bytes, busy_ns, starts; /* sums that fade */
    double latency_ns;             /* 0 until it is known */
    int64_t noted_ns;
    bool is_busy, awaits_first, is_doubted;
};

/* Around each spell in which some read is under way. */
void meter_start(struct meter *meter, int64_t now_ns);
void meter_stop(struct meter *meter);

/* A read has ended; with 0 bytes if it failed. */
void meter_note(struct meter *meter, int64_t now_ns, uint64_t bytes);

/* The holder lacked a block, or was being connected to, which says nothing of its speed. */
void meter_skip(struct meter *meter, int64_t now_ns);

/* The holder may have changed: the next read that arrives replaces all that was measured. */
void meter_doubt(struct meter *meter);

struct read_speed meter_speed(const struct meter *meter, int64_t now_ns);

/* Whether that speed is measured, and not mostly the guess. */
bool meter_is_known(const struct meter *meter, int64_t now_ns);

/* For how long reads have been under way with none ending. */
static inline int64_t meter_silence_ns(const struct meter *meter, int64_t now_ns)
{
    return meter->is_busy && now_ns > meter->noted_ns ? now_ns - meter->noted_ns : 0;
}
