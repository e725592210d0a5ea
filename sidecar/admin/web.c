#include "sidecar/admin/web.h"

#include "sidecar/admin/health.h"
#include "sidecar/admin/metrics.h"

static bool write_while_serving(struct admin *admin, enum http_page page, FILE *out)
{
    struct error error = {"ok"};
    int code = page == HTTP_METRICS  ? metrics_of_sidecar(admin, out, &error)
               : page == HTTP_HEALTH ? health_check_alive(admin, ADMIN, &error)
                                     : health_check(admin, ADMIN, &error);
    if (code != 0 || page != HTTP_METRICS)
        fprintf(out, "%s\n", error.text);
    return code == 0;
}

static bool write_page(void *context, enum http_page page, FILE *out)
{
    struct admin *admin = context;
    bool is_well = page == HTTP_HEALTH;
    pthread_rwlock_rdlock(&admin->web.lock);
    if (admin->web.phase == PHASE_SERVING)
        is_well = write_while_serving(admin, page, out);
    else
        fputs(admin->web.phase == PHASE_STARTING ? "starting\n" : "stopping\n", out);
    pthread_rwlock_unlock(&admin->web.lock);
    return is_well;
}

int web_open(struct admin *admin, struct error *error)
{
    admin->web =
        (struct web){{write_page, admin}, PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP};
    return http_open(&admin->web.http, admin->config.http, error);
}

void web_set_phase(struct web *web, enum sidecar_phase phase)
{
    pthread_rwlock_wrlock(&web->lock);
    web->phase = phase;
    pthread_rwlock_unlock(&web->lock);
}
