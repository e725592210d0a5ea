#include "sidecar/admin/confirmations.h"

#include <errno.h>

#include "base/json.h"

#define FIRST_PAUSE_NS (2 * MILLISECOND)
#define LONGEST_PAUSE_NS (250 * MILLISECOND)
#define POLL_NS (3 * SECOND)   /* within what ipcctl allows beyond --wait */
#define OUTAGE_NS (2 * SECOND) /* a directory that is down for longer is not waited for */

static bool is_over(struct admin *admin, int64_t deadline_ns)
{
    pthread_rwlock_rdlock(&admin->web.lock);
    bool is_stopping = admin->web.phase == PHASE_STOPPING;
    pthread_rwlock_unlock(&admin->web.lock);
    return is_stopping || clock_now_ns() >= deadline_ns;
}

int confirmations_await_own(struct admin *admin, uint32_t era, int64_t deadline_ns,
                            struct error *error)
{
    int code;
    do
        code = eraser_wait(admin->eraser, era, MIN(deadline_ns, clock_now_ns() + LONGEST_PAUSE_NS),
                           error);
    while (code == -ETIMEDOUT && !is_over(admin, deadline_ns));
    return code;
}

static size_t count_in_state(const json_t *hosts, const char *state)
{
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(hosts); i++)
        count += strcmp(json_text(json_array_get(hosts, i), "state"), state) == 0;
    return count;
}

/* Gives the last poll's rows and its error. */
static int poll_hosts(struct admin *admin, const struct erasure *erasure, int own_code,
                      const char *own_reason, int64_t deadline_ns, json_t *hosts,
                      struct error *error)
{
    const char *own_state = own_code == 0            ? "confirmed"
                            : own_code == -ETIMEDOUT ? "pending"
                                                     : "failed";
    int64_t answered_ns = clock_now_ns();
    for (int64_t pause_ns = FIRST_PAUSE_NS;; pause_ns = MIN(pause_ns * 3 / 2, LONGEST_PAUSE_NS)) {
        json_array_clear(hosts);
        int code =
            cluster_poll_erasure(admin->cluster, erasure, own_state, own_code ? own_reason : NULL,
                                 hosts, clock_now_ns() + POLL_NS, error);
        int64_t now_ns = clock_now_ns();
        if (code == 0 || code == -EAGAIN)
            answered_ns = now_ns;
        if ((code == 0 && count_in_state(hosts, "pending") == 0) || code == -EOPNOTSUPP ||
            now_ns - answered_ns > OUTAGE_NS || is_over(admin, deadline_ns))
            return code;
        clock_sleep(MIN(pause_ns, MAX(deadline_ns - now_ns, 0)));
    }
}

static int await_cluster(struct admin *admin, const struct erasure *erasure, int own_code,
                         int64_t deadline_ns, json_t *hosts, struct error *error)
{
    struct error own = *error;
    int code = poll_hosts(admin, erasure, own_code, own.text, deadline_ns, hosts, error);
    size_t missing = json_array_size(hosts) - count_in_state(hosts, "confirmed");
    if (code == 0 && missing > 0)
        code = FAIL(error, EAGAIN, "%zu of %zu hosts %s not confirmed it", missing,
                    json_array_size(hosts), missing == 1 ? "has" : "have");
    return code ? FAIL(error, -code, "its blocks are misses on this host, but %s", error->text) : 0;
}

void confirmations_await_all(struct admin *admin, const struct erasure *erasure, uint32_t era,
                             int64_t deadline_ns, json_t *result)
{
    struct error error = {""};
    json_t *hosts = NULL;
    int code = confirmations_await_own(admin, era, deadline_ns, &error);
    if (erasure->flags & ERASURE_IS_LOCAL) {
        if (code != 0)
            error_set(&error, "its blocks are misses now, but it is not confirmed: %s", error.text);
    } else if (!admin->cluster) {
        code = FAIL(&error, EINVAL, "this sidecar has no --meta now, so it cannot ask other hosts");
    } else {
        hosts = json_array();
        code = hosts ? await_cluster(admin, erasure, code, deadline_ns, hosts, &error)
                     : FAIL_MEMORY(&error);
    }
    json_object_set_new(result, "confirmed", json_boolean(code == 0));
    if (code != 0)
        json_put_text(result, "problem", error.text);
    if (hosts)
        json_object_set_new(result, "hosts", hosts);
}
