#include "sidecar/admin/health.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/service.h"
#include "sidecar/admin/task.h"

#define CHECKS_PER_TIMEOUT 6

static json_t *find_stuck_copies(struct admin *admin, void *viewer)
{
    const struct client *client;
    TAILQ_FOREACH (client, &admin->server->control.clients, link) {
        int64_t load_ns = client->sources[COPY_LOAD].moved_ns;
        int64_t save_ns = client->sources[COPY_SAVE].moved_ns;
        int64_t still_ns = clock_now_ns() - MAX(load_ns, save_ns);
        if (client->copies_in_flight == 0 || still_ns < (int64_t)admin->config.copy_timeout_ns)
            continue;
        return tenant_may_see(*(uint32_t *)viewer, client->tenant)
                   ? json_sprintf("the copies of client %llu have not moved for --copy-timeout",
                                  (unsigned long long)client->id)
                   : json_string("some copies have not moved for --copy-timeout");
    }
    return json_null();
}

int health_check(struct admin *admin, uint32_t viewer, struct error *error)
{
    json_t *problem = NULL;
    int code = admin_task_run(admin, find_stuck_copies, &viewer, &problem, error);
    if (code == 0 && json_is_string(problem))
        code = FAIL(error, ETIMEDOUT, "%s", json_string_value(problem));
    json_decref(problem);
    return code;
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
