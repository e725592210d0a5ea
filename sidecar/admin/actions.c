#include "sidecar/admin/actions.h"

#include <errno.h>

#include "base/json.h"

static void count_writes(struct admin *admin, void *count)
{
    struct store_stats stats = store_stats(admin->store);
    *(uint64_t *)count =
        MAX(stats.ssd_pending_writes - ssd_stuck_writes(admin->ssd), stats.pending_checksums);
}

static void begin_flush(struct admin *admin, void *deadline_ns)
{
    store_flush(admin->store, *(const int64_t *)deadline_ns);
}

/* Each change in the count of writes puts the deadline `stall_ns` away. */
static int flush(struct admin *admin, int64_t deadline_ns, int64_t stall_ns, struct error *error)
{
    uint64_t waiting = 0;
    int code = admin_task_run(admin, begin_flush, &deadline_ns, error);
    if (code != 0)
        return code;
    for (int64_t pause_ns = 50 * MICROSECOND;; pause_ns = MIN(pause_ns * 5 / 4, 5 * MILLISECOND)) {
        uint64_t before = waiting;
        code = admin_task_run(admin, count_writes, &waiting, error);
        if (code != 0 || waiting == 0)
            return code;
        if (stall_ns && waiting != before)
            deadline_ns = clock_now_ns() + stall_ns;
        if (clock_now_ns() >= deadline_ns)
            return FAIL(error, ETIMEDOUT,
                        "%llu blocks are still waiting for the SSD or for their checksums",
                        (unsigned long long)waiting);
        clock_sleep(pause_ns);
    }
}

int action_flush(struct admin *admin, int64_t deadline_ns, struct error *error)
{
    return flush(admin, deadline_ns, 0, error);
}

int action_flush_while_it_moves(struct admin *admin, int64_t stall_ns, struct error *error)
{
    return flush(admin, NEVER, stall_ns, error);
}

struct emptying {
    uint64_t evicted, left;
    bool more;
};

static void evict_some(struct admin *admin, void *argument)
{
    struct emptying *emptying = argument;
    emptying->more = store_evict_some(admin->store, &emptying->evicted);
    emptying->left = store_stats(admin->store).blocks;
}

int action_evict(struct admin *admin, int64_t deadline_ns, json_t **result, struct error *error)
{
    struct emptying emptying = {.more = true};
    int code = action_flush(admin, deadline_ns, error);
    if (code != 0)
        return FAIL(error, -code, "nothing was evicted: %s", error->text);
    while (code == 0 && emptying.more && clock_now_ns() < deadline_ns)
        code = admin_task_run(admin, evict_some, &emptying, error);
    *result = json_object();
    json_put_count(*result, "evicted_blocks", emptying.evicted);
    json_put_count(*result, "blocks_in_use", emptying.left);
    return code;
}
