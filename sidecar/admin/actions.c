#include "sidecar/admin/actions.h"

#include <errno.h>

#include "base/json.h"

static json_t *count_writes(struct admin *admin, void *count)
{
    struct store_stats stats = store_stats(admin->store);
    *(uint64_t *)count =
        MAX(stats.ssd_pending_writes - ssd_stuck_writes(admin->ssd), stats.pending_checksums);
    return json_null();
}

static json_t *begin_flush(struct admin *admin, void *deadline_ns)
{
    store_flush(admin->store, *(const int64_t *)deadline_ns);
    return json_null();
}

/* Each change in the count of writes puts the deadline `patience_ns` away. */
static int flush(struct admin *admin, int64_t deadline_ns, int64_t patience_ns, struct error *error)
{
    uint64_t waiting = 0;
    json_t *nothing;
    int code = admin_task_run(admin, begin_flush, &deadline_ns, &nothing, error);
    if (code != 0)
        return code;
    for (int64_t pause_ns = 50 * MICROSECOND;; pause_ns = MIN(pause_ns * 5 / 4, 5 * MILLISECOND)) {
        uint64_t before = waiting;
        code = admin_task_run(admin, count_writes, &waiting, &nothing, error);
        if (code != 0 || waiting == 0)
            return code;
        if (patience_ns && waiting != before)
            deadline_ns = clock_now_ns() + patience_ns;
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

int action_flush_while_it_moves(struct admin *admin, int64_t patience_ns, struct error *error)
{
    return flush(admin, NEVER, patience_ns, error);
}

struct emptying {
    uint64_t evicted, left;
    bool more;
};

static json_t *evict_some(struct admin *admin, void *argument)
{
    struct emptying *emptying = argument;
    emptying->more = store_evict_some(admin->store, &emptying->evicted);
    emptying->left = store_stats(admin->store).blocks;
    return json_null();
}

int action_evict(struct admin *admin, int64_t deadline_ns, json_t **result, struct error *error)
{
    struct emptying emptying = {.more = true};
    int code = action_flush(admin, deadline_ns, error);
    if (code != 0)
        return FAIL(error, -code, "nothing was evicted: %s", error->text);
    while (code == 0 && emptying.more && clock_now_ns() < deadline_ns)
        code = admin_task_run(admin, evict_some, &emptying, result, error);
    *result = json_object();
    json_put_count(*result, "evicted_blocks", emptying.evicted);
    json_put_count(*result, "blocks_in_use", emptying.left);
    return code;
}
