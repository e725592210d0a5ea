#include "sidecar/admin/health.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/service.h"
#include "sidecar/admin/task.h"

#define CHECKS_PER_TIMEOUT 6

/* Keeps the first such client. Ids begin at 1. */
static void find_stuck_copies(struct admin *admin, const struct client *client, void *argument)
{
    struct client_ref *stuck = argument;
    if (stuck->id || client->copies_in_flight == 0)
        return;
    int64_t load_ns = client->flows[COPY_LOAD].moved_ns;
    int64_t save_ns = client->flows[COPY_SAVE].moved_ns;
    if (clock_now_ns() - MAX(load_ns, save_ns) >= (int64_t)admin->config.copy_timeout_ns)
        *stuck = client_ref_of(client);
}

int health_check(struct admin *admin, uint32_t viewer, struct error *error)
{
    struct client_ref stuck = {0};
    int code = admin_task_visit_clients(admin, ADMIN, find_stuck_copies, &stuck, error);
    if (code != 0 || !stuck.id)
        return code;
    if (!tenant_may_see(viewer, stuck.tenant))
        return FAIL(error, ETIMEDOUT, "some copies have not moved for --copy-timeout");
    return FAIL(error, ETIMEDOUT, "the copies of client %llu have not moved for --copy-timeout",
                (unsigned long long)stuck.id);
}

struct health_watch health_start_watch(const struct admin *admin)
{
    int64_t pause_ns = (int64_t)(admin->config.stuck_timeout_ns / CHECKS_PER_TIMEOUT);
    if (service_watchdog_ns() >= 0)
        pause_ns = MIN(pause_ns, service_watchdog_ns());
    return (struct health_watch){pause_ns, clock_after(clock_now_ns(), pause_ns), NEVER};
}

void health_keep_watch(struct admin *admin, struct health_watch *watch)
{
    struct error error;
    if (health_check(admin, ADMIN, &error) == 0) {
        service_notify("WATCHDOG=1");
        watch->exit_ns = NEVER;
    } else if (clock_now_ns() < watch->exit_ns) {
        log_error("the health check fails: %s", error.text);
        watch->exit_ns = MIN(watch->exit_ns,
                             clock_after(clock_now_ns(), (int64_t)admin->config.stuck_timeout_ns));
    } else {
        log_error("exiting after --stuck-timeout, to be restarted: %s", error.text);
        log_stop_writer();
        _exit(EXIT_FAILURE);
    }
    watch->due_ns = clock_after(clock_now_ns(), watch->pause_ns);
}
