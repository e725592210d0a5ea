/* The GPUs, their copy methods and their troubles, for ipcctl. */
#include "base/json.h"
#include "sidecar/copy/cuda/internal.h"

#define STUCK_NS SECOND
#define ERROR_SHOWN_NS MINUTE

static void put_rate(json_t *object, const char *name, uint64_t bytes_a_second)
{
    json_object_set_new(object, name,
                        bytes_a_second ? json_integer((json_int_t)bytes_a_second) : json_null());
}

/* The methods are those of the layout that attached last. */
static json_t *describe(const struct gpu *gpu)
{
    const struct gpu_profile *last = TAILQ_FIRST(&gpu->profiles);
    struct gpu_choice untimed = {gpu_untimed_method(gpu)};
    const struct gpu_choice *load = last ? &last->choices[KIND_LOAD] : &untimed;
    const struct gpu_choice *save = last ? &last->choices[KIND_SAVE] : &untimed;
    json_t *object = json_object();
    json_put_text(object, "uuid", gpu->label);
    json_put_text(object, "name", gpu->name);
    json_object_set_new(object, "numa_node", json_integer(gpu->numa_node));
    json_put_text(object, "copy_method", gpu_method_name(load->method));
    put_rate(object, "load_bytes_a_second", load->bytes_a_second[load->method]);
    json_put_text(object, "save_method", gpu_method_name(save->method));
    put_rate(object, "save_bytes_a_second", save->bytes_a_second[save->method]);
    json_put_count(object, "fallback_pieces", gpu->fallback_pieces);
    json_put_count(object, "pinned_bytes", gpu->gpus->pinned_bytes);
    json_put_count(object, "errors", gpu->errors);
    json_put_text(object, "last_error", gpu->errors ? gpu->last_error.text : NULL);
    return object;
}

static void warn_of(json_t *warnings, const struct gpu *gpu, const struct error *what)
{
    if (*what->text)
        json_array_append_new(warnings, json_sprintf("%s: %s", gpu->label, what->text));
}

static void list_warnings(const struct gpu *gpu, json_t *warnings)
{
    if (gpu->batch_obstacle && gpu->gpus->config.method == GPU_COPY_BATCH)
        json_array_append_new(warnings,
                              json_sprintf("%s: --gpu-copy batch falls back to 2d, since %s",
                                           gpu->label, gpu->batch_obstacle));
    const struct gpu_profile *profile;
    TAILQ_FOREACH (profile, &gpu->profiles, link) {
        if (profile->users == 0)
            continue;
        for (enum copy_kind kind = 0; kind < COPY_KINDS; kind++)
            warn_of(warnings, gpu, &profile->choices[kind].failure);
        warn_of(warnings, gpu, &profile->fallback);
    }
}

json_t *gpus_report(struct gpus *gpus, json_t *problems, json_t *warnings)
{
    json_t *report = json_array();
    int64_t now_ns = clock_now_ns();
    pthread_mutex_lock(&gpus->lock);
    for (uint32_t i = 0; i < gpus->count; i++) {
        const struct gpu *gpu = gpus->all[i];
        if (gpu->ready) {
            json_array_append_new(report, describe(gpu));
            list_warnings(gpu, warnings);
        }
        if (gpu->errors && now_ns - gpu->last_error_ns < ERROR_SHOWN_NS)
            json_array_append_new(problems,
                                  json_sprintf("%s: %s", gpu->label, gpu->last_error.text));
    }
    if (gpus->pinning_failed)
        json_array_append_new(
            problems, json_string("the pool cannot all be pinned, so GPU memory is staged"));
    int64_t loading_since_ns = gpus->loading_since_ns;
    if (loading_since_ns && now_ns - loading_since_ns >= STUCK_NS)
        json_array_append_new(problems, json_sprintf("cuInit has been in the driver for %.0f s",
                                                     clock_seconds(now_ns - loading_since_ns)));
    const struct activity *stuck;
    TAILQ_FOREACH (stuck, &gpus->activities, link) {
        if (now_ns - stuck->since_ns >= STUCK_NS)
            json_array_append_new(problems,
                                  json_sprintf("%s: %s%s%s has been in the driver for %.0f s",
                                               stuck->gpu->label, stuck->what,
                                               stuck->instance ? " for instance " : "",
                                               stuck->instance ? stuck->instance : "",
                                               clock_seconds(now_ns - stuck->since_ns)));
    }
    pthread_mutex_unlock(&gpus->lock);
    return report;
}

static const char *chooser_of(const struct gpu *gpu, const struct gpu_choice *choice)
{
    if (choice->is_timed)
        return "timing";
    return choice->method == gpu->gpus->config.method ? "flag" : "fallback";
}

static json_t *describe_copies(const struct gpu_profile *profile, enum copy_kind kind)
{
    static const char *const kind_names[COPY_KINDS] = {"load", "save", "load_by_layer"};
    static const char *const rate_names[GPU_METHODS] = {
        [GPU_COPY_BATCH] = "batch_bytes_a_second",
        [GPU_COPY_2D] = "2d_bytes_a_second",
        [GPU_COPY_PLAIN] = "plain_bytes_a_second",
    };
    const struct gpu *gpu = profile->gpu;
    const struct gpu_choice *choice = &profile->choices[kind];
    json_t *object = json_object();
    json_put_text(object, "uuid", gpu->label);
    json_put_count(object, "piece_bytes", profile->piece_bytes);
    json_put_count(object, "clients", profile->users);
    json_put_text(object, "op", kind_names[kind]);
    json_put_text(object, "method", gpu_method_name(choice->method));
    json_put_text(object, "chosen_by", chooser_of(gpu, choice));
    for (enum gpu_method method = GPU_COPY_BATCH; method < GPU_METHODS; method++)
        put_rate(object, rate_names[method], choice->bytes_a_second[method]);
    json_put_count(object, "calls", profile->counts[kind].calls);
    json_put_count(object, "pieces", profile->counts[kind].pieces);
    json_put_count(object, "fallback_pieces", profile->counts[kind].fallback_pieces);
    json_put_text(object, "no_batch_because",
                  gpu->gpus->config.method <= GPU_COPY_BATCH ? gpu->batch_obstacle : NULL);
    return object;
}

json_t *gpus_report_copies(struct gpus *gpus)
{
    json_t *rows = json_array();
    pthread_mutex_lock(&gpus->lock);
    for (uint32_t i = 0; i < gpus->count; i++) {
        const struct gpu_profile *profile;
        TAILQ_FOREACH (profile, &gpus->all[i]->profiles, link) {
            for (enum copy_kind kind = 0; kind < COPY_KINDS; kind++)
                json_array_append_new(rows, describe_copies(profile, kind));
        }
    }
    pthread_mutex_unlock(&gpus->lock);
    return rows;
}
