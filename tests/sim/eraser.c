/*
 * What the eraser does. A host's log has an erasure at once, and its rings in their own time. Other
 * hosts hear of one for the whole cluster some time later.
 */
#include <stdlib.h>

#include "sidecar/ssd/maintenance.h"
#include "tests/sim/origins.h"
#include "tests/sim/tasks.h"

#define ERASURE(...) RULE("erasure", __VA_ARGS__)
#define MAX_OWN_ERASURES (MAX_ERASURES / 2)

static struct order {
    struct erasure erasure;
    uint32_t models, classes; /* that it ends, a bit each */
} spread[MAX_ERASURES - MAX_OWN_ERASURES];

/* ---- Confirming ---- */

static bool overwrite_pool(struct host *host, const struct erased *erased)
{
    store_begin_overwrite(host->store, ++host->overwrites);
    while (store_overwrite_progress(host->store).ended != host->overwrites) {
        if (!task_pause())
            return false;
    }
    /* A peer's copy is refused only after it has landed here. */
    ERASURE(host->is_dying || world.host_count > 1 ||
                !holds_erased_bytes(host->pool, host->page_count * PAGE_BYTES, host, erased),
            "erased bytes outlasted an overwrite of the pool");
    counts.pool_overwrites++;
    return true;
}

static bool overwrite_rings(struct host *host, const struct erased *erased)
{
    while (task_is_running(host, TASK_UPKEEP)) {
        if (!task_pause())
            return false;
    }
    for (struct disk *disk = host->disks; disk < host->disks + world.ring_count; disk++) {
        if (ssd_ring_overwrite(disk->ring, &host->ssd.is_stopping) != 0 || host->is_dying)
            return false;
        ERASURE(!holds_erased_bytes(disk->bytes, disk->length, host, erased),
                "erased bytes outlasted an overwrite of a ring");
        counts.ring_overwrites++;
    }
    return true;
}

static void confirm(struct host *host)
{
    struct erase_target *rings = &host->ssd.erase_target;
    while (host->confirmed_era < host->erasures.count && task_pause()) {
        uint32_t era = host->erasures.count;
        struct erased erased = host->erased;
        struct error error;
        if (store_swept_era(host->store) >= era &&
            rings->persist(rings, era, clock_now_ns() + SECOND, &error) == 0 && !host->is_dying &&
            (host->overwriting_era <= host->confirmed_era ||
             (overwrite_rings(host, &erased) && overwrite_pool(host, &erased))))
            host->confirmed_era = era;
    }
}

void eraser_resume(struct host *host)
{
    if (host->confirmed_era < host->erasures.count)
        task_start(host, TASK_ERASER, confirm);
}

/* ---- Applying ---- */

static void apply(struct host *host, struct order order)
{
    store_erase(host->store, &order.erasure);
    host->ssd.erase_target.hide(&host->ssd.erase_target, &order.erasure);
    if (!erasure_list_add(&host->erasures, &order.erasure))
        abort();
    for (uint32_t m = 0; m < MODELS; m++) {
        for (uint32_t class = 0; class < CLASSES; class ++) {
            if (order.models >> m & 1 && order.classes >> class & 1)
                host->erased.last[m][class] =
                    (struct last_erasure){world.now_ns, host->erasures.count};
        }
    }
    if (order.erasure.flags & ERASURE_OVERWRITES)
        host->overwriting_era = host->erasures.count;
    eraser_resume(host);
}

static struct order choose_order(const struct host *host)
{
    uint32_t m = below(MODELS), class = below(CLASSES), tenants_models = 0;
    const char *tenant = host->tenants[models[m].tenant].name, *tag = class_tag(class);
    for (uint32_t i = 0; i < MODELS; i++)
        tenants_models |= (uint32_t)(models[i].tenant == models[m].tenant) << i;
    struct order order = {.models = tenants_models, .classes = UINT32_MAX};
    if (tag) {
        order.erasure.kind = ERASE_TAG;
        order.erasure.tag = stamp_hash_tag(tenant, tag, strlen(tag));
        order.classes = 1U << class;
        counts.erased_tags++;
    } else if (below(4) == 0) {
        order.erasure.kind = ERASE_TENANT;
        memcpy(order.erasure.tenant, tenant, sizeof order.erasure.tenant);
    } else {
        order.erasure.kind = ERASE_NAMESPACE;
        order.erasure.namespace_id = models[m].id;
        order.models = 1U << m;
    }
    return order;
}

void eraser_erase(struct host *host)
{
    if (host->erasures.count >= MAX_OWN_ERASURES)
        return;
    struct order order = choose_order(host);
    memcpy(order.erasure.id, &world.events, sizeof world.events);
    order.erasure.made_ms = host_date_ms(host);
    order.erasure.flags = below(2) ? 0 : ERASURE_OVERWRITES;
    /* Only from the slowest clock. A faster one would bar the others' blocks for hours. */
    if (host == hosts && below(2)) {
        spread[world.spread_erasures++] = order;
        host->heard_erasures++;
    } else {
        order.erasure.flags |= ERASURE_IS_LOCAL;
    }
    apply(host, order);
    counts.drops++;
}

void eraser_hear(struct host *host)
{
    for (; host->heard_erasures < world.spread_erasures; counts.remote_erasures++)
        apply(host, spread[host->heard_erasures++]);
}
