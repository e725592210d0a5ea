#include "sidecar/admin/health.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/service.h"
#include "sidecar/admin/task.h"

#define CHECKS_PER_TIMEOUT 6
#define SOCKET_PAUSE_NS SECOND
#define DESCRIPTORS_OF_AN_ATTACH 8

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

int health_check_alive(struct admin *admin, uint32_t viewer, struct error *error)
{
    const struct listeners *listeners = &admin->server->listeners;
    for (uint32_t i = 0; i < listeners->count; i++) {
        if (tenant_may_see(viewer, listeners->all[i].tenant) &&
            listener_check_reachable(&listeners->all[i], error) != 0)
            return -ENOENT;
    }
    struct client_ref stuck = {0};
    int code = admin_task_visit_clients(admin, ADMIN, find_stuck_copies, &stuck, error);
    if (code != 0 || !stuck.id)
        return code;
    if (!tenant_may_see(viewer, stuck.tenant))
        return FAIL(error, ETIMEDOUT, "some copies have not moved for --copy-timeout");
    return FAIL(error, ETIMEDOUT, "the copies of client %llu have not moved for --copy-timeout",
                (unsigned long long)stuck.id);
}

static int check_descriptors(struct error *error)
{
    int fds[DESCRIPTORS_OF_AN_ATTACH], code = 0;
    for (size_t i = 0; i < COUNT_OF(fds); i++) {
        if ((fds[i] = eventfd(0, EFD_CLOEXEC)) < 0)
            code = FAIL_ERRNO(error, "no engine can attach; raise the limit (ulimit -n)");
    }
    for (size_t i = 0; i < COUNT_OF(fds); i++)
        fd_close(&fds[i]);
    return code;
}

struct fullness {
    uint32_t viewer;
    const char *tenant, *limit;
};

static void find_full_tenant(struct admin *admin, void *argument)
{
    struct fullness *full = argument;
    for (uint32_t i = 0; i < admin->server->tenants->count && !full->limit; i++) {
        if (!tenant_may_see(full->viewer, i))
            continue;
        full->tenant = admin->server->tenants->all[i].name;
        if (admin->server->control.tenants[i].clients == MAX_CLIENTS)
            full->limit = "clients";
        else if (!store_can_add_namespace(admin->store, i))
            full->limit = "namespaces in use";
    }
}

int health_check(struct admin *admin, uint32_t viewer, struct error *error)
{
    struct fullness full = {viewer};
    int code = health_check_alive(admin, viewer, error);
    if (code != 0 || (code = check_descriptors(error)) != 0 ||
        (code = admin_task_run(admin, find_full_tenant, &full, error)) != 0 || !full.limit)
        return code;
    return FAIL(error, EUSERS, "no new engine can attach: tenant %s has its limit of %s; stop one",
                full.tenant, full.limit);
}

struct health_watch health_start_watch(const struct admin *admin)
{
    int64_t pause_ns = (int64_t)(admin->config.stuck_timeout_ns / CHECKS_PER_TIMEOUT);
    if (service_watchdog_ns() >= 0)
        pause_ns = MIN(pause_ns, service_watchdog_ns());
    int64_t now_ns = clock_now_ns();
    return (struct health_watch){now_ns + MIN(pause_ns, SOCKET_PAUSE_NS), pause_ns,
                                 clock_after(now_ns, pause_ns), NEVER};
}

static void check_if_stuck(struct admin *admin, struct health_watch *watch)
{
    struct error error;
    if (health_check_alive(admin, ADMIN, &error) == 0) {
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
    watch->check_due_ns = clock_after(clock_now_ns(), watch->check_pause_ns);
}

void health_keep_watch(struct admin *admin, struct health_watch *watch)
{
    listeners_restore(&admin->server->listeners);
    if (clock_now_ns() >= watch->check_due_ns)
        check_if_stuck(admin, watch);
    watch->due_ns = MIN(watch->check_due_ns, clock_now_ns() + SOCKET_PAUSE_NS);
}
