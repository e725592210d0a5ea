#include "sidecar/store/policy/write_limit.h"

#include <math.h>

#include "base/clock.h"
#include "base/util.h"

#define HOURS_A_DAY 24

static double bucket_bytes(const struct write_limit *limit)
{
    return (double)limit->daily_bytes / HOURS_A_DAY;
}

/* By its root, so that small chances are told apart too. */
static unsigned class_of(float gain)
{
    return gain > 0 ? (unsigned)(sqrtf(MIN(gain, 1)) * (GAIN_CLASSES - 1)) : 0;
}

void write_limit_set_time(struct write_limit *limit, int64_t now_ns)
{
    if (now_ns <= limit->now_ns)
        return;
    int64_t last_minute = now_ns / MINUTE;
    for (int64_t minute = MAX(limit->now_ns / MINUTE, last_minute - RATE_MINUTES);
         minute < last_minute;)
        limit->written_bytes[++minute % RATE_MINUTES] = 0;
    if (limit->spent_bytes > 0) {
        double days = (double)(now_ns - limit->now_ns) / (double)(MINUTE * 60 * HOURS_A_DAY);
        limit->spent_bytes =
            MAX(limit->spent_bytes - days * (HOURS_A_DAY - 1) * bucket_bytes(limit), 0);
    }
    limit->now_ns = now_ns;
}

bool write_limit_admits(const struct write_limit *limit, float gain, uint64_t bytes)
{
    if (!limit->daily_bytes)
        return true;
    double half = bucket_bytes(limit) / 2, left = 2 * half - limit->spent_bytes, better = 0;
    for (unsigned class = class_of(gain) + 1; class < GAIN_CLASSES; class ++)
        better += limit->offered_bytes[class];
    return left >= MIN((double)bytes, 2 * half) && better * half <= left * limit->all_offered_bytes;
}

void write_limit_note_offer(struct write_limit *limit, float gain, uint64_t bytes)
{
    if (!limit->daily_bytes)
        return;
    limit->offered_bytes[class_of(gain)] += (double)bytes;
    limit->all_offered_bytes += (double)bytes;
    if (limit->all_offered_bytes < (double)limit->daily_bytes)
        return;
    limit->all_offered_bytes /= 2;
    for (unsigned class = 0; class < GAIN_CLASSES; class ++)
        limit->offered_bytes[class] /= 2;
}

bool write_limit_has_room(const struct write_limit *limit, uint64_t bytes)
{
    return !limit->daily_bytes || limit->spent_bytes + (double)bytes <= bucket_bytes(limit);
}

void write_limit_spend(struct write_limit *limit, uint64_t bytes)
{
    limit->spent_bytes = MIN(limit->spent_bytes + (double)bytes, (double)limit->daily_bytes);
    limit->written_bytes[limit->now_ns / MINUTE % RATE_MINUTES] += bytes;
}

uint64_t write_limit_daily_rate(const struct write_limit *limit)
{
    uint64_t bytes = 0;
    for (unsigned minute = 0; minute < RATE_MINUTES; minute++)
        bytes += limit->written_bytes[minute];
    return bytes * HOURS_A_DAY;
}
