/*
 * The limit on SSD writes a day. It is a token bucket that holds an hour's worth and refills with
 * the other 23, so no 24 hours exceed the limit. Once the bucket is half empty, only the more
 * valuable of the writes that are offered get through, and the fewer the emptier it is.
 * For the control thread.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define GAIN_CLASSES 64
#define RATE_MINUTES 60

struct write_limit {
    uint64_t daily_bytes; /* 0 for none */
    double spent_bytes;   /* of the bucket. Writes that an operator asked for may overdraw it, by a
                             day. */
    int64_t now_ns;
    double offered_bytes[GAIN_CLASSES], all_offered_bytes; /* lately */
    uint64_t written_bytes[RATE_MINUTES];
};

void write_limit_set_time(struct write_limit *limit, int64_t now_ns);

/* Of writes that belong together. `gain` is the chance, from 0 to 1, that they bring hits. */
bool write_limit_admits(const struct write_limit *limit, float gain, uint64_t bytes);

/* For each write that is worth making, whether it gets through or not. */
void write_limit_note_offer(struct write_limit *limit, float gain, uint64_t bytes);
bool write_limit_has_room(const struct write_limit *limit, uint64_t bytes);
void write_limit_spend(struct write_limit *limit, uint64_t bytes);

/* The last hour's bytes, times 24. */
uint64_t write_limit_daily_rate(const struct write_limit *limit);
