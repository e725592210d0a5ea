#include "tests/unit/store_rig.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "base/mapping.h"

#define SLICE 7 /* small and odd, so that every phase is cut at many places */

unsigned rig_eviction;

void rig_start(struct rig *rig, uint32_t page_count)
{
    static const struct tenant_config only = {"tenant"};
    *rig = (struct rig){.config = {
                            .tenants = &only,
                            .tenant_count = 1,
                            .table = {mapping_reserve(table_bytes(page_count))},
                            .page_count = page_count,
                            .zone_count = 1,
                            .eviction = rig_eviction,
                            .lease_timeout_ns = RIG_TIMEOUT_NS,
                            .shard_timeout_ns = RIG_TIMEOUT_NS,
                        }};
    rig->store = store_open(&rig->config);
    ck_assert_ptr_nonnull(rig->store);
}

/*
 * An assertion that holds writes to Check's log, and a process that is killed meanwhile tears the
 * log. So what such a process calls is silent unless it fails.
 */
void rig_reopen(struct rig *rig)
{
    store_destroy(rig->store);
    if (!(rig->store = store_open(&rig->config)))
        ck_abort_msg("the store did not open");
}

void rig_pass_time(struct rig *rig, int64_t ns)
{
    rig->now_ns += ns;
    while (store_tick(rig->store, rig->now_ns) <= rig->now_ns)
        continue;
}

void rig_stop(struct rig *rig)
{
    rig_pass_time(rig, 0);
    struct store_stats stats = store_stats(rig->store);
    ck_assert_uint_eq(stats.pins, 0);
    ck_assert_uint_eq(stats.leases, 0);
    ck_assert_uint_eq(stats.instances, 0);
    store_destroy(rig->store);
    munmap(rig->config.table.image, table_bytes(rig->config.page_count));
}

struct member *rig_join(struct rig *rig, struct rig_engine engine)
{
    struct run_spec runs[RIG_MAX_GROUPS];
    struct attach_spec spec = {.instance = engine.instance,
                               .shard = engine.shard,
                               .shard_count = MAX(engine.shard_count, 1)};
    for (uint32_t g = 0; g < RIG_MAX_GROUPS && engine.groups[g].span; g++, spec.group_count++) {
        runs[g] = (struct run_spec){.length = engine.groups[g].bytes, .repeat = 1};
        spec.groups[g] = (struct group_spec){
            "", engine.groups[g].span, engine.groups[g].window, MAX_KEYS, 1, &runs[g]};
    }
    struct member *member = NULL;
    struct error error = {""};
    int code;
    while ((code = store_join(rig->store, engine.tenant, &spec, &member, &error)) == -EAGAIN)
        store_tick(rig->store, rig->now_ns);
    if (code != 0)
        ck_abort_msg("%s", error.text);
    return member;
}

struct member *rig_join_plain(struct rig *rig, const char *instance, uint64_t block_bytes)
{
    return rig_join(rig, (struct rig_engine){instance, .groups = {{1, 0, block_bytes}}});
}

struct key rig_key(uint64_t chain, uint32_t place)
{
    uint64_t name = chain << 32 | (uint32_t)(place + 1);
    return (struct key){mix64(name), name};
}

struct rig_request *rig_request(enum step (*step)(struct store *, struct request *, int *),
                                struct member *member, uint64_t chain, uint32_t first,
                                uint32_t count)
{
    struct rig_request *made = calloc(1, sizeof *made);
    made->step = step;
    made->keys = calloc(count + 1, sizeof *made->keys);
    made->blocks = calloc((size_t)RIG_MAX_GROUPS * count + 1, sizeof *made->blocks);
    for (uint32_t i = 0; i <= count; i++)
        made->keys[i] = rig_key(chain, first + i - 1);
    for (uint32_t i = 0; i < RIG_MAX_GROUPS * count; i++)
        made->blocks[i] = i;
    made->request = (struct request){.member = member,
                                     .keys = made->keys + 1,
                                     .parent = first ? made->keys : NULL,
                                     .blocks = made->blocks,
                                     .key_count = count,
                                     .first_key = first,
                                     .deadline_ns = NEVER};
    return made;
}

enum step rig_advance(struct rig *rig, struct rig_request *request)
{
    enum step step;
    do {
        int budget = SLICE;
        step = request->step(rig->store, &request->request, &budget);
        rig->budget_spent += SLICE - budget;
    } while (step == STEP_AGAIN);
    return step;
}

void rig_free(struct rig_request *request)
{
    free(request->keys);
    free(request->blocks);
    free(request);
}

struct request rig_finish(struct rig *rig, struct rig_request *request)
{
    for (enum step step; (step = rig_advance(rig, request)) != STEP_DONE;) {
        if (step == STEP_WAIT)
            ck_abort_msg("the request waits for another");
    }
    struct request ended = request->request;
    rig_free(request);
    return ended;
}

uint32_t rig_save(struct rig *rig, struct member *member, uint64_t chain, uint32_t first,
                  uint32_t count)
{
    return rig_finish(rig, rig_request(store_save, member, chain, first, count)).count;
}

uint32_t rig_hit(struct rig *rig, struct member *member, uint64_t chain, uint32_t count)
{
    struct request hit = rig_finish(rig, rig_request(store_lookup, member, chain, 0, count));
    store_release(rig->store, member, hit.lease);
    rig_pass_time(rig, 0);
    return hit.count;
}
