/* What a start does before it touches the pool or a disk: sockets, ports, secrets and the log. */
#include <errno.h>
#include <unistd.h>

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

/* A secret may have been given in place of its file, and findings go into bug reports. */
static void hide_mistaken_secret(const struct cluster_config *cluster, struct error *error)
{
    const char *const files[][2] = {
        {"--secret-file", cluster->credentials.secret_file},
        {"--tls-key", cluster->credentials.certificates.key},
        {"--tls-cert", cluster->credentials.certificates.certificate},
        {"--meta-password-file", cluster->meta_password_file},
        {"--meta-tls-key", cluster->meta_tls.key},
        {"--meta-tls-cert", cluster->meta_tls.certificate},
    };
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        if (files[i][1] && access(files[i][1], F_OK) != 0) {
            error_set_errno(error, "%s must be the path of a file, and names none", files[i][0]);
            return;
        }
    }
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
    if (code == 0 &&
        (code = check_port(cluster_open(&cluster, config->cluster, 0, error), config)) != 0)
        hide_mistaken_secret(config->cluster, error);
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
