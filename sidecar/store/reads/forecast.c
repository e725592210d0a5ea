#include "base/clock.h"
#include "sidecar/store/reads/reads.h"

#define LONGEST_NS (1000 * MINUTE)

struct read_speed source_measured_speed(const struct holder *holder, int64_t now_ns)
{
    return meter_speed(&holder->meters[PATH_DIRECT], now_ns);
}

/* A peer's SSD that has not been measured is no faster than its link. */
struct read_speed forecast_speed(const struct reads *reads, const struct holder *holder,
                                 enum read_path path)
{
    const struct meter *behind = &holder->meters[PATH_BEHIND];
    if (path == PATH_DIRECT)
        return holder->source->estimate(holder, reads->now_ns);
    struct read_speed speed = meter_speed(behind, reads->now_ns);
    if (meter_is_known(behind, reads->now_ns))
        return speed;
    struct read_speed link = holder->source->estimate(holder, reads->now_ns);
    return (struct read_speed){speed.latency_ns + link.latency_ns,
                               MIN(speed.bytes_per_ns, link.bytes_per_ns)};
}

static double moving_ns(struct read_speed speed, uint64_t pages)
{
    return (double)(pages * PAGE_BYTES) / speed.bytes_per_ns;
}

static int64_t bounded(double ns)
{
    return (int64_t)MIN(ns, (double)LONGEST_NS);
}

int64_t forecast_idle_ns(const struct reads *reads, const struct holder *holder,
                         enum read_path path, uint64_t pages)
{
    struct read_speed speed = forecast_speed(reads, holder, path);
    return speed.latency_ns + bounded(moving_ns(speed, pages));
}

/* A long history hides a stall, so one that has been silent is taken to be so for as long again. */
static int64_t finish_ns(const struct reads *reads, const struct holder *holder,
                         enum read_path awaited, const uint64_t *more_pages)
{
    const struct read_batch *open = holder->open_batch;
    double ns = 0;
    for (enum read_path path = PATH_DIRECT; path < READ_PATHS; path++) {
        uint64_t pages = more_pages[path] + (open && open->path == path ? open->pages : 0);
        if (path != awaited && pages + holder->sent_pages[path] == 0)
            continue;
        struct read_speed speed = forecast_speed(reads, holder, path);
        double sent_ns = (double)(path == awaited ? speed.latency_ns : 0) +
                         moving_ns(speed, holder->sent_pages[path]);
        ns += MAX(sent_ns, (double)meter_silence_ns(&holder->meters[path], reads->now_ns)) +
              moving_ns(speed, pages);
    }
    return bounded(ns);
}

int64_t forecast_in_flight_ns(const struct reads *reads, const struct holder *holder,
                              enum read_path path)
{
    return finish_ns(reads, holder, path, (uint64_t[READ_PATHS]){0});
}

/* Lookups go before a prefetch with all that they have. Equals get a turn for each of its own. */
static uint64_t pages_ahead(const struct holder *holder, const struct demand *demand)
{
    const struct turns *turns = &holder->turns[demand->priority];
    uint32_t streams = turns->waiting_streams - (demand->queued_pages && turns->waiting_streams);
    uint64_t own =
        MAX(demand->pages[PATH_DIRECT] + demand->pages[PATH_BEHIND], holder->batch_pages);
    uint64_t others = turns->waiting_pages - MIN(demand->queued_pages, turns->waiting_pages);
    return MIN(others, streams * own) +
           (demand->priority == READ_AHEAD ? holder->turns[READ_AWAITED].waiting_pages : 0);
}

int64_t forecast_ns(const struct reads *reads, const struct holder *holder,
                    const struct demand *demand)
{
    uint64_t pages[READ_PATHS] = {demand->pages[PATH_DIRECT], demand->pages[PATH_BEHIND]};
    if (holder != reads->granted)
        pages[holder->last_path] += pages_ahead(holder, demand);
    return finish_ns(reads, holder, demand->path, pages);
}
