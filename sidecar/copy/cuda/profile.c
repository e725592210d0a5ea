/* Each geometry's copy methods on a GPU: choosing them once, remembering them, counting calls. */
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"
#include "base/units.h"
#include "shmipc/footprint.h"
#include "sidecar/copy/cuda/internal.h"

#define MAX_IDLE_PROFILES 32 /* of a GPU */
#define TURN_WAIT_NS (5 * SECOND)
#define MIN_WARNED_PIECES 32 /* of a part; fewer calls than this cost little */

enum gpu_method gpu_untimed_method(const struct gpu *gpu)
{
    enum gpu_method wanted = gpu->gpus->config.method;
    if (wanted > GPU_COPY_BATCH)
        return wanted;
    return gpu->batch_obstacle ? GPU_COPY_2D : GPU_COPY_BATCH;
}

static void choose_untimed(const struct gpu *gpu, struct gpu_choice choices[static COPY_KINDS])
{
    for (enum copy_kind kind = 0; kind < COPY_KINDS; kind++)
        choices[kind] = (struct gpu_choice){gpu_untimed_method(gpu)};
}

/* Of all that shapes the calls, which leaves out where the memory begins. */
static uint64_t digest_of(const struct attach_spec *spec)
{
    uint64_t digest = spec->regions[0].kind;
    for (uint32_t g = 0; g < spec->group_count; g++) {
        const struct group_spec *group = &spec->groups[g];
        digest = mix64(digest + group->run_count);
        for (const struct run_spec *run = group->runs; run < group->runs + group->run_count;
             run++) {
            bool follows = run > group->runs && run->region == run[-1].region;
            uint64_t facts[] = {follows ? run->offset - run[-1].offset : UINT64_MAX,
                                (uint64_t)run->block_stride,
                                (uint64_t)run->repeat_stride,
                                run->length,
                                run->repeat,
                                run->layer};
            for (size_t i = 0; i < COUNT_OF(facts); i++)
                digest = mix64(digest + facts[i]);
        }
    }
    return digest;
}

/* With the lock, as is the next. */
static void forget_excess(struct gpu *gpu)
{
    uint32_t idle = 0;
    for (struct gpu_profile *at = TAILQ_FIRST(&gpu->profiles), *next; at; at = next) {
        next = TAILQ_NEXT(at, link);
        if (at->users == 0 && ++idle > MAX_IDLE_PROFILES) {
            TAILQ_REMOVE(&gpu->profiles, at, link);
            free(at);
        }
    }
}

static struct gpu_profile *find_or_add(struct gpu *gpu, uint64_t digest, uint64_t piece_bytes)
{
    struct gpu_profile *profile;
    TAILQ_FOREACH (profile, &gpu->profiles, link) {
        if (profile->digest == digest)
            break;
    }
    if (profile) {
        TAILQ_REMOVE(&gpu->profiles, profile, link);
    } else if ((profile = malloc(sizeof *profile))) {
        *profile = (struct gpu_profile){gpu, digest, piece_bytes,
                                        .settled = gpu->gpus->config.method != GPU_COPY_AUTO ||
                                                   piece_bytes == 0};
        choose_untimed(gpu, profile->choices);
    } else {
        return NULL;
    }
    TAILQ_INSERT_HEAD(&gpu->profiles, profile, link);
    profile->users++;
    return profile;
}

static void log_choice(const struct layout *layout, enum copy_kind kind,
                       const struct gpu_choice *choice)
{
    const char *label = layout->gpu->label, *instance = layout->spec->instance;
    if (*choice->failure.text)
        log_warning("%s, instance '%s': %s", label, instance, choice->failure.text);
    if (choice->is_timed)
        log_info("%s, instance '%s': %s use %s, timed at %s/s", label, instance,
                 copy_kind_plural(kind), gpu_method_name(choice->method),
                 units_format_size(choice->bytes_a_second[choice->method]).text);
}

/*
 * With the lock, which it lets go of meanwhile. A GPU times one layout at a time, so that it needs
 * only one scratch and the timings do not disturb each other.
 */
static void settle(struct gpu_profile *profile, const struct layout *layout)
{
    struct gpu *gpu = profile->gpu;
    struct gpus *gpus = gpu->gpus;
    int64_t deadline_ns = clock_now_ns() + TURN_WAIT_NS;
    while (!profile->settled && gpu->calibrating &&
           thread_wait_until(&gpus->changed, &gpus->lock, deadline_ns))
        continue;
    if (profile->settled)
        return;
    struct gpu_choice choices[COPY_KINDS];
    choose_untimed(gpu, choices);
    if (gpu->calibrating) {
        error_set(&choices[KIND_LOAD].failure,
                  "copies use %s, untimed, since the timing of another layout has not ended",
                  gpu_method_name(choices[KIND_LOAD].method));
    } else {
        gpu->calibrating = true;
        pthread_mutex_unlock(&gpus->lock);
        gpu_calibrate(layout, choices);
        pthread_mutex_lock(&gpus->lock);
        gpu->calibrating = false;
        pthread_cond_broadcast(&gpus->changed);
    }
    profile->settled = true;
    for (enum copy_kind kind = 0; kind < COPY_KINDS; kind++) {
        profile->choices[kind] = choices[kind];
        profile->settled &= !*choices[kind].failure.text;
        log_choice(layout, kind, &choices[kind]);
    }
}

struct gpu_profile *gpu_profile_open(const struct layout *layout)
{
    struct gpus *gpus = layout->gpu->gpus;
    uint64_t digest = digest_of(layout->spec);
    uint64_t piece_bytes = footprint_piece_bytes(layout->spec);
    pthread_mutex_lock(&gpus->lock);
    struct gpu_profile *profile = find_or_add(layout->gpu, digest, piece_bytes);
    if (profile)
        settle(profile, layout);
    pthread_mutex_unlock(&gpus->lock);
    return profile;
}

void gpu_profile_close(struct gpu_profile *profile)
{
    struct gpu *gpu = profile->gpu;
    pthread_mutex_lock(&gpu->gpus->lock);
    profile->users--;
    forget_excess(gpu);
    pthread_mutex_unlock(&gpu->gpus->lock);
}

void gpu_profiles_free(struct gpu *gpu)
{
    for (struct gpu_profile *at = TAILQ_FIRST(&gpu->profiles), *next; at; at = next) {
        next = TAILQ_NEXT(at, link);
        free(at);
    }
}

static enum copy_kind kind_of(const struct copy_job *job)
{
    if (job->direction == COPY_SAVE)
        return KIND_SAVE;
    return job->by_layer ? KIND_LOAD_BY_LAYER : KIND_LOAD;
}

enum gpu_method gpu_profile_method(const struct copy_job *job)
{
    struct gpus *gpus = job->layout->gpu->gpus;
    pthread_mutex_lock(&gpus->lock);
    enum gpu_method method = job->layout->gpu_profile->choices[kind_of(job)].method;
    pthread_mutex_unlock(&gpus->lock);
    return method;
}

static void explain_fallback(const struct copy_job *job, bool pitch_exceeded)
{
    struct gpu_profile *profile = job->layout->gpu_profile;
    const struct gpu *gpu = profile->gpu;
    struct error reason = {"its layers lie at no regular stride in one allocation"};
    if (job->by_layer)
        error_set(&reason, "it loads layer by layer");
    else if (pitch_exceeded)
        error_set(&reason, "its strides exceed the largest pitch of %s",
                  units_format_size((uint64_t)gpu->max_pitch).text);
    error_set(&profile->fallback,
              "2d falls back to a call for every one or two pieces for instance '%s', since "
              "%s and its blocks are scattered; %s%s",
              job->layout->spec->instance, reason.text,
              job->by_layer ? "load whole blocks" : "use a block-major KV layout",
              gpu->gpus->config.method == GPU_COPY_2D ? ", or use --gpu-copy auto" : "");
    log_warning("%s: %s", gpu->label, profile->fallback.text);
}

void gpu_profile_count(const struct copy_job *job, struct cuda_copy_counts counts)
{
    struct gpu_profile *profile = job->layout->gpu_profile;
    struct cuda_copy_counts *sum = &profile->counts[kind_of(job)];
    struct gpu *gpu = profile->gpu;
    pthread_mutex_lock(&gpu->gpus->lock);
    if (!*profile->fallback.text &&
        counts.fallback_pieces >= MAX(MIN_WARNED_PIECES, counts.pieces / 2))
        explain_fallback(job, counts.pitch_exceeded);
    if (gpu->batch_obstacle && gpu->gpus->config.method == GPU_COPY_BATCH)
        counts.fallback_pieces = counts.pieces;
    sum->calls += counts.calls;
    sum->pieces += counts.pieces;
    sum->fallback_pieces += counts.fallback_pieces;
    gpu->fallback_pieces += counts.fallback_pieces;
    pthread_mutex_unlock(&gpu->gpus->lock);
}
