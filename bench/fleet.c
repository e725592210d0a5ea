#include "bench/fleet.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/json.h"
#include "sidecar/store/store.h"

static void start_host(struct fleet *fleet, uint32_t host, const struct bench_options *options)
{
    const struct fleet_plan *plan = &fleet->plan;
    const char *flags[24] = {"--eviction", eviction_name(options->eviction)};
    size_t count = 2;
    char size[32];
    char pool_file[sizeof fleet->pool_folders->path + 8];
    char url[sizeof fleet->meta.socket + 16];
    if (plan->ssd_records) {
        /* A record has a page of header, and the ring's summaries take one page in 127. */
        uint64_t pages = plan->ssd_records * (divide_up(plan->block_bytes, 4096) + 1);
        snprintf(size, sizeof size, "%" PRIu64, MAX((pages * 127 / 126 + 32) * 4096, 2 * MIB));
        fleet->ring_folders[host] = scratch_create(options->ssd_dir);
        const char *more[] = {"--ssd-dir", fleet->ring_folders[host].path, "--ssd-size", size};
        for (size_t i = 0; i < COUNT_OF(more); i++)
            flags[count++] = more[i];
    }
    if (options->concurrency > 1) { /* the players' buffers would be taken for engines' caches */
        flags[count++] = "--log-level";
        flags[count++] = "error";
    }
    if (plan->writes_on_evict) {
        fleet->pool_folders[host] = scratch_create("/dev/shm");
        snprintf(pool_file, sizeof pool_file, "%s/pool", fleet->pool_folders[host].path);
        flags[count++] = "--pool-file";
        flags[count++] = pool_file;
    }
    if (plan->hosts > 1) {
        snprintf(url, sizeof url, "kvring://%s", fleet->meta.socket);
        const char *more[] = {"--meta", url,    "--listen",     "127.0.0.1:0",
                              "--nics", "none", "--peer-tiers", plan->peer_tiers};
        for (size_t i = 0; i < COUNT_OF(more); i++)
            flags[count++] = more[i];
    }
    if (plan->hosts > 1 && !options->recompute_ns) { /* a modelled engine gets the defaults */
        const char *more[] = {PATIENT_FLAGS};
        for (size_t i = 0; i < COUNT_OF(more); i++)
            flags[count++] = more[i];
    }
    fleet->sidecars[host] = sidecar_start(plan->pool_bytes, flags);
    if (plan->hosts > 1)
        sidecar_await_directory(&fleet->sidecars[host]);
    sidecar_tell(&fleet->sidecars[host], "flush");
}

void fleet_start(struct fleet *fleet, struct fleet_plan plan, const struct bench_options *options)
{
    *fleet = (struct fleet){.plan = plan};
    if (plan.hosts > 1)
        fleet->meta = meta_start();
    for (uint32_t host = 0; host < plan.hosts; host++)
        start_host(fleet, host, options);
}

void fleet_settle(const struct fleet *fleet, uint32_t host)
{
    if (!fleet->plan.writes_on_evict)
        sidecar_tell(&fleet->sidecars[host], "flush");
    for (bool is_writing = fleet->plan.writes_on_evict; is_writing;) {
        json_t *status = sidecar_ask(&fleet->sidecars[host], "status");
        is_writing = json_count(status, "ssd_pending_writes") > 0;
        json_decref(status);
        clock_sleep(is_writing ? 200 * MICROSECOND : 0);
    }
}

void fleet_stop(struct fleet *fleet)
{
    for (uint32_t host = 0; host < fleet->plan.hosts; host++) {
        server_stop(&fleet->sidecars[host]);
        if (fleet->plan.ssd_records)
            scratch_remove(&fleet->ring_folders[host]);
        if (fleet->plan.writes_on_evict)
            scratch_remove(&fleet->pool_folders[host]);
    }
    server_stop(&fleet->meta);
}
