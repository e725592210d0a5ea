#include "sidecar/admin/commands.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"
#include "base/log.h"
#include "shmipc/command.h"
#include "sidecar/admin/actions.h"
#include "sidecar/admin/drain.h"
#include "sidecar/admin/erase.h"
#include "sidecar/admin/estimate.h"
#include "sidecar/admin/health.h"
#include "sidecar/admin/metrics.h"
#include "sidecar/admin/record.h"
#include "sidecar/admin/report.h"
#include "sidecar/admin/subscription.h"
#include "sidecar/admin/trace.h"
#include "sidecar/admin/why.h"
#include "sidecar/ssd/ssd.h"

#define SEND_NS (5 * SECOND)
#define FORGET_NS (4 * SECOND)

struct call {
    struct admin *admin;
    struct question question;
    json_t *result;
    struct message answer; /* for its descriptors */
    int socket_fd;         /* of the asker, if that is ipcctl */
    bool has_answered;     /* in messages of its own */
};

/* Takes no part of the control thread. ipcctl decodes the IPC rings, from read-only copies. */
static int list_channels(struct call *call, struct error *error)
{
    struct connections *connections = &call->admin->server->connections;
    struct message *answer = &call->answer;
    answer->fds = calloc(MESSAGE_MAX_FDS, sizeof *answer->fds);
    call->result = json_array();
    int code = answer->fds ? 0 : FAIL_MEMORY(error);
    pthread_mutex_lock(&connections->lock);
    const struct connection *connection;
    TAILQ_FOREACH (connection, &connections->all, link) {
        if (code != 0 || !connection->client || answer->fd_count == MESSAGE_MAX_FDS ||
            !tenant_may_see(call->question.viewer, connection->listener->tenant))
            continue;
        char path[64];
        snprintf(path, sizeof path, "/proc/self/fd/%d", connection->client->channel_fd);
        int fd = open(path, O_RDONLY | O_CLOEXEC);
        if (fd < 0) {
            code = FAIL_ERRNO(error, "cannot open %s", path);
            continue;
        }
        answer->fds[answer->fd_count++] = fd;
        json_array_append_new(call->result, json_integer((json_int_t)connection->id));
    }
    pthread_mutex_unlock(&connections->lock);
    return code;
}

static int gather(struct call *call, report_function *report, struct error *error)
{
    return report(call->admin, &call->question, &call->result, error);
}

static int describe_status(struct call *call, struct error *error)
{
    struct admin *admin = call->admin;
    int code = gather(call, report_status, error);
    if (code != 0 || call->question.viewer != ADMIN)
        return code;
    json_t *problems = json_array();
    if (health_check(admin, ADMIN, error) != 0)
        json_array_append_new(problems, json_string(error->text));
    json_object_set_new(
        call->result, "gpus",
        gpus_report(admin->server->gpus, problems, json_object_get(call->result, "warnings")));
    json_object_set_new(call->result, "cluster", cluster_report(admin->cluster, problems));
    ssd_report_problems(admin->ssd, problems);
    erase_report_problems(admin, problems);
    json_object_set_new(call->result, "healthy", json_boolean(json_array_size(problems) == 0));
    json_object_set_new(call->result, "problems", problems);
    return 0;
}

static int check_health(struct call *call, struct error *error)
{
    call->result = json_pack("{sb}", "alive", true);
    return health_check(call->admin, call->question.viewer, error);
}

static int list_clients(struct call *call, struct error *error)
{
    return gather(call, report_clients, error);
}

static int list_tenants(struct call *call, struct error *error)
{
    return gather(call, report_tenants, error);
}

static int explain(struct call *call, struct error *error)
{
    int code = gather(call, why_report, error);
    if (code == 0 && *call->question.argument && json_array_size(call->result) == 0)
        return FAIL(error, ENOENT, "no instance '%.200s' is attached; see `ipcctl clients`",
                    call->question.argument);
    return code;
}

static int follow(struct call *call, struct error *error)
{
    return gather(call, trace_report, error);
}

static int estimate(struct call *call, struct error *error)
{
    return gather(call, estimate_report, error);
}

static int record(struct call *call, struct error *error)
{
    return record_command(call->admin, &call->question, call->socket_fd, &call->result, error);
}

static int list_namespaces(struct call *call, struct error *error)
{
    int code = gather(call, report_namespaces, error);
    uint32_t viewer = call->question.viewer;
    if (code == 0)
        ssd_report_namespaces(call->admin->ssd, call->result,
                              viewer == ADMIN ? NULL
                                              : call->admin->server->tenants->all[viewer].name);
    return code;
}

static int subscribe_to_instance(struct call *call, struct error *error)
{
    call->has_answered = true;
    return subscription_serve_instance(call->admin, &call->question, call->socket_fd, error);
}

static int subscribe_to_namespace(struct call *call, struct error *error)
{
    call->has_answered = true;
    int code = list_namespaces(call, error);
    return code ? code
                : subscription_serve_namespace(call->admin, &call->question, call->result,
                                               call->socket_fd, error);
}

static int list_ssd_rings(struct call *call, struct error *error)
{
    (void)error;
    call->result = ssd_report_rings(call->admin->ssd);
    return 0;
}

static int list_gpu_copies(struct call *call, struct error *error)
{
    (void)error;
    call->result = gpus_report_copies(call->admin->server->gpus);
    return 0;
}

static int list_peers(struct call *call, struct error *error)
{
    (void)error;
    call->result = cluster_report_peers(call->admin->cluster);
    return 0;
}

static int list_settings(struct call *call, struct error *error)
{
    (void)error;
    call->result = json_deep_copy(call->admin->config.settings);
    return 0;
}

static int list_recent_warnings(struct call *call, struct error *error)
{
    (void)error;
    call->result = log_recent();
    return 0;
}

static int list_metrics(struct call *call, struct error *error)
{
    return metrics_list_samples(call->admin, &call->result, error);
}

/* Flush, evict and drop answer once the directory knows what they did. */
static int flush(struct call *call, struct error *error)
{
    int64_t deadline_ns = clock_now_ns() + COMMAND_WORK_NS;
    call->result = json_object();
    int code = action_flush(call->admin, deadline_ns, error);
    return code ? code : cluster_flush(call->admin->cluster, deadline_ns, error);
}

static int evict(struct call *call, struct error *error)
{
    int64_t deadline_ns = clock_now_ns() + COMMAND_WORK_NS;
    int code = action_evict(call->admin, deadline_ns, &call->result, error);
    return code ? code : cluster_flush(call->admin->cluster, deadline_ns, error);
}

static int drain(struct call *call, struct error *error)
{
    return drain_command(call->admin, call->question.argument, call->socket_fd, &call->result,
                         error);
}

static int run_eraser(struct call *call,
                      int (*erase)(struct admin *, const char *, const json_t *, json_t **,
                                   struct error *),
                      struct error *error)
{
    struct call listing = *call;
    int code = list_namespaces(&listing, error);
    if (code == 0)
        code = erase(call->admin, call->question.argument, listing.result, &call->result, error);
    json_decref(listing.result);
    return code;
}

static int drop(struct call *call, struct error *error)
{
    int64_t deadline_ns = clock_now_ns() + COMMAND_WORK_NS;
    int code = run_eraser(call, erase_drop, error);
    return code ? code : cluster_flush(call->admin->cluster, deadline_ns, error);
}

static int erase(struct call *call, struct error *error)
{
    return run_eraser(call, erase_command, error);
}

static int list_erasures(struct call *call, struct error *error)
{
    if (*call->question.argument)
        return erase_ask_again(call->admin, call->question.argument, &call->result, error);
    call->result = erase_report(call->admin);
    return 0;
}

static int forget_host(struct call *call, struct error *error)
{
    const char *host = call->question.argument;
    call->result = json_object();
    json_put_text(call->result, "forgotten", host);
    return cluster_forget_host(call->admin->cluster, host, clock_now_ns() + FORGET_NS, error);
}

static int dispatch(struct call *call, const char *name, struct error *error)
{
    /* A tenant may not erase even its own: every host keeps each erasure for good. */
    static const struct {
        const char *name;
        int (*answer)(struct call *call, struct error *error);
        bool needs_admin;
    } commands[] = {
        {"status", describe_status},
        {"health", check_health},
        {"clients", list_clients},
        {"namespaces", list_namespaces},
        {"tenants", list_tenants},
        {"channels", list_channels},
        {"why", explain},
        {"trace", follow},
        {"estimate", estimate},
        {"record", record},
        {SUBSCRIBE_TO_INSTANCE, subscribe_to_instance},
        {SUBSCRIBE_TO_NAMESPACE, subscribe_to_namespace},
        {"ssd", list_ssd_rings, true},
        {"gpus", list_gpu_copies, true},
        {"peers", list_peers, true},
        {"settings", list_settings, true},
        {"log", list_recent_warnings, true},
        {"metrics", list_metrics, true},
        {"flush", flush, true},
        {"evict", evict, true},
        {"drain", drain, true},
        {"drop", drop, true},
        {"erase", erase, true},
        {"erasures", list_erasures, true},
        {"forget", forget_host, true},
    };
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        if (strcmp(name, commands[i].name) != 0)
            continue;
        if (commands[i].needs_admin && call->question.viewer != ADMIN)
            return FAIL(error, EACCES,
                        "%s concerns every tenant, so it needs the admin socket; run it as "
                        "kvringd's user, with --admin-socket if kvringd has one",
                        name);
        int code = commands[i].answer(call, error);
        return code || call->result || call->has_answered ? code : FAIL_MEMORY(error);
    }
    return FAIL(error, EINVAL, "this sidecar has no command '%.64s'", name);
}

int admin_ask(struct admin *admin, const char *name, json_t **result, struct error *error)
{
    struct call call = {admin, {ADMIN, ""}};
    int code = dispatch(&call, name, error);
    message_free(&call.answer);
    *result = call.result;
    return code;
}

int admin_answer(void *admin, const struct connection *connection, const struct message *command,
                 struct error *error)
{
    struct reader reader = {.at = command->payload, .left = command->bytes};
    const char *name = read_text(&reader);
    struct call call = {admin,
                        {connection->listener->tenant, read_text(&reader)},
                        .answer = {.type = MESSAGE_ANSWER},
                        .socket_fd = connection->socket_fd};
    int code = dispatch(&call, name, error);
    if (code == 0 && !call.has_answered &&
        !(call.answer.payload = json_dumps(call.result, JSON_COMPACT)))
        code = FAIL_MEMORY(error);
    if (code == 0 && !call.has_answered) {
        call.answer.bytes = (uint32_t)strlen(call.answer.payload);
        code = message_send(connection->socket_fd, &call.answer, clock_now_ns() + SEND_NS, error);
    }
    json_decref(call.result);
    message_free(&call.answer);
    return code;
}
