/* What a start does before it touches the pool or a disk: sockets, ports, secrets and the log. */
#include "base/net/http.h"
#include "sidecar/doctor/checks.h"

static int check_port(int code, const struct doctor_config *config)
{
    return code == -EADDRINUSE && config->has_running_sidecar ? 0 : code;
}

static bool refuse_page(void *context, enum http_page page, FILE *out)
{
    (void)context, (void)page, (void)out;
    return false;
}

static int try_start(const struct doctor_config *config, struct error *error)
{
    static struct listeners listeners;
    static struct eraser eraser;
    static struct http http = {refuse_page};
    struct cluster *cluster;
    if (*config->refusal)
        return FAIL(error, EINVAL, "%s", config->refusal);
    int code = listeners_check(&listeners, config->tenants, config->admin_socket, error);
    if (code == 0)
        code = eraser_open(&eraser, config->erasure_log, listeners.all[listeners.count - 1].path,
                           error);
    if (code == 0)
        code = check_port(cluster_open(&cluster, config->cluster, 0, error), config);
    if (code == 0)
        code = check_port(http_open(&http, config->http, error), config);
    return code;
}

void check_start(const struct doctor_config *config)
{
    struct error error;
    if (try_start(config, &error) == 0)
        doctor_note("start", VERDICT_OK, NULL, "the sockets, ports and secrets can be used");
    else
        doctor_note("start", VERDICT_FAILED, NULL, "%s", error.text);
}
