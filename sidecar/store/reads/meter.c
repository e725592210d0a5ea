#include "sidecar/store/reads/meter.h"

#include "base/clock.h"
#include "base/util.h"

/* The guess: 1 MiB in a millisecond. It weighs as much as one such measurement. */
#define GUESSED_BYTES ((double)MIB)
#define GUESSED_NS ((double)MILLISECOND)
#define GUESSED_LATENCY_NS ((double)(200 * MICROSECOND))

/* It would outweigh all that is remembered of a slow holder, so it counts half after this much. */
#define TELLING_BYTES ((double)(256 * KIB))
#define TELLING_NS ((double)(10 * MILLISECOND))

/* The sums halve when they pass either, and after each idle half-life. */
#define REMEMBERED_NS ((double)(250 * MILLISECOND))
#define REMEMBERED_BYTES ((double)(64 * MIB))
#define IDLE_HALF_LIFE_NS (15 * SECOND)
#define FORGOTTEN_AFTER_NS (8 * IDLE_HALF_LIFE_NS)

static void scale(struct meter *meter, double weight)
{
    meter->bytes *= weight;
    meter->busy_ns *= weight;
    meter->starts *= weight;
}

static void fade(struct meter *meter, int64_t now_ns)
{
    int64_t idle_ns = MAX(now_ns - meter->noted_ns, 0);
    double weight = idle_ns < FORGOTTEN_AFTER_NS ? 1.0 / (1 << idle_ns / IDLE_HALF_LIFE_NS) : 0;
    scale(meter, weight);
    if (meter->latency_ns > GUESSED_LATENCY_NS)
        meter->latency_ns = GUESSED_LATENCY_NS + (meter->latency_ns - GUESSED_LATENCY_NS) * weight;
}

void meter_start(struct meter *meter, int64_t now_ns)
{
    if (!meter_is_known(meter, now_ns))
        *meter = (struct meter){0};
    fade(meter, now_ns);
    meter->starts++;
    meter->noted_ns = now_ns;
    meter->is_busy = meter->awaits_first = true;
}

void meter_stop(struct meter *meter)
{
    meter->is_busy = false;
}

void meter_note(struct meter *meter, int64_t now_ns, uint64_t bytes)
{
    double passed_ns = (double)MAX(now_ns - meter->noted_ns, 0);
    if (meter->is_doubted && bytes > 0)
        *meter = (struct meter){.starts = 1, .is_busy = true, .awaits_first = true};
    /* Not within a batch that arrives whole, since its first block has brought all of its time. */
    if (passed_ns > 0 && (meter->busy_ns > REMEMBERED_NS || meter->bytes > REMEMBERED_BYTES))
        scale(meter, 0.5);
    /* It falls at once and rises slowly, since a first read may also be a large one. */
    if (meter->awaits_first && bytes > 0 && meter->latency_ns > 0 && passed_ns > meter->latency_ns)
        meter->latency_ns += (passed_ns - meter->latency_ns) / 8;
    else if (meter->awaits_first && bytes > 0)
        meter->latency_ns = MAX(passed_ns, 1);
    meter->awaits_first = false;
    meter->busy_ns += passed_ns;
    meter->bytes += (double)bytes;
    meter->noted_ns = now_ns;
}

void meter_skip(struct meter *meter, int64_t now_ns)
{
    meter->noted_ns = now_ns;
}

void meter_doubt(struct meter *meter)
{
    meter->is_doubted = true;
}

/* A holder that has let reads fail or time out is known too: it is slow. */
bool meter_is_known(const struct meter *meter, int64_t now_ns)
{
    return meter->busy_ns > 0 && (meter->is_busy || now_ns - meter->noted_ns < FORGOTTEN_AFTER_NS);
}

struct read_speed meter_speed(const struct meter *meter, int64_t now_ns)
{
    struct meter now = *meter;
    if (now.is_busy)
        now.busy_ns += (double)MAX(now_ns - now.noted_ns, 0); /* so that a stall shows at once */
    else
        fade(&now, now_ns);
    double latency_ns = now.latency_ns > 0 ? now.latency_ns : GUESSED_LATENCY_NS;
    /* Small reads are nearly all latency, and say little of the rate. */
    double moving_ns = MAX(now.busy_ns - now.starts * latency_ns, now.busy_ns / 2);
    double guess = 1 / (1 + now.bytes / TELLING_BYTES * now.busy_ns / TELLING_NS);
    return (struct read_speed){(int64_t)latency_ns, (now.bytes + guess * GUESSED_BYTES) /
                                                        (moving_ns + guess * GUESSED_NS)};
}
