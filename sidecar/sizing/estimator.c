#include "sidecar/sizing/estimator.h"

#include <semaphore.h>
#include <stdlib.h>

#include "base/background.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"

#define QUEUE_BYTES (32 * MIB)
#define NICENESS 10 /* a tenth of a processor that another thread wants */
#define TURN_NS (5 * MILLISECOND)
/* So it takes a sixteenth of an idle one, or a quarter once its queue is half full. */
#define REST_PER_WORK 15
#define HURRIED_REST_PER_WORK 3
#define MIN_REST_NS (10 * MILLISECOND)
#define MAX_NAP_NS (100 * MILLISECOND)
#define FADE_PERIOD_NS (10 * MINUTE)
#define FADE 0.89

struct estimator {
    struct original original;
    struct traffic_queue queue;
    pthread_t thread;
    sem_t woken;
    _Atomic bool sleeps, stopping;
    _Atomic uint64_t lost[MAX_TENANTS];
    _Atomic uint64_t counted; /* up to this position of the queue */
    _Atomic unsigned waiters; /* for whom it does not rest */
    _Atomic uint64_t memory_bytes;

    struct miniature_scale scale; /* the control thread sets it before the first event */

    pthread_mutex_t lock; /* never the control thread's */
    struct estimate estimates[MAX_TENANTS];
    int64_t fade_due_ns;

    /* The estimate thread's own. */
    struct miniatures *miniatures;
    uint32_t thinning;
    uint64_t most_queued; /* in words */
    uint64_t ids[MAX_KEYS];
};

/* ---- Counts ---- */

/* to = to * kept + added */
static void blend(struct estimate_counts *to, double kept, const struct estimate_counts *added)
{
    to->lookups = to->lookups * kept + added->lookups;
    to->keys = to->keys * kept + added->keys;
    to->sampled_keys = to->sampled_keys * kept + added->sampled_keys;
    to->hit_keys = to->hit_keys * kept + added->hit_keys;
    to->played = to->played * kept + added->played;
    to->lost = to->lost * kept + added->lost;
    for (unsigned i = 0; i < MAX_MINIATURES; i++)
        to->missed_keys[i] = to->missed_keys[i] * kept + added->missed_keys[i];
}

/* With the lock. Returns the tenant's estimate, as of now. */
static struct estimate *add(struct estimator *estimator, uint32_t tenant,
                            struct estimate_counts counts)
{
    for (int64_t now_ns = clock_now_ns(); estimator->fade_due_ns <= now_ns;
         estimator->fade_due_ns += FADE_PERIOD_NS) {
        for (uint32_t i = 0; i < estimator->original.tenant_count; i++)
            blend(&estimator->estimates[i].recent, FADE, &(struct estimate_counts){0});
    }
    struct estimate *estimate = &estimator->estimates[tenant];
    counts.lost += (double)atomic_exchange(&estimator->lost[tenant], 0);
    blend(&estimate->total, 1, &counts);
    blend(&estimate->recent, 1, &counts);
    return estimate;
}

struct estimate estimator_read(struct estimator *estimator, uint32_t tenant)
{
    pthread_mutex_lock(&estimator->lock);
    struct estimate estimate = *add(estimator, tenant, (struct estimate_counts){0});
    pthread_mutex_unlock(&estimator->lock);
    return estimate;
}

/* ---- The estimate thread ---- */

/* A queue that fills shows that the thread is too slow, so it takes a thinner sample. */
static void choose_miniatures(struct estimator *estimator)
{
    const struct traffic_queue *queue = &estimator->queue;
    uint64_t sixteenths = 16 * (queue->written - queue->read) / queue->word_count;
    struct miniature_scale scale = estimator->scale;
    scale.thinning = sixteenths >= 15 ? 16 : sixteenths >= 12 ? 4 : 1;
    if (scale.thinning > estimator->thinning)
        scale.thinning = MIN(scale.thinning, miniature_max_thinning(&estimator->original, scale));
    if (estimator->miniatures && scale.thinning <= estimator->thinning)
        return;
    if (scale.thinning > estimator->thinning)
        log_info(
            "the estimate of other sizes fell behind, and warms up again with 1/%u of its sample",
            scale.thinning);
    estimator->thinning = scale.thinning = MAX(scale.thinning, estimator->thinning);
    miniatures_close(estimator->miniatures);
    estimator->miniatures = miniatures_open(&estimator->original, scale);
}

static int play(struct estimator *estimator, struct traffic_event *event,
                struct estimate_counts *counts, struct error *error)
{
    choose_miniatures(estimator);
    if (!estimator->miniatures)
        return FAIL_MEMORY(error);
    int code =
        miniatures_play(estimator->miniatures, event, estimator->ids, counts->missed_keys, error);
    if (code != 0 || event->kind != TRAFFIC_LOOKUP) {
        *counts = (struct estimate_counts){0};
        return code;
    }
    counts->lookups = 1;
    counts->keys = event->key_count;
    counts->sampled_keys = event->id_count;
    counts->hit_keys = event->hit_count;
    return 0;
}

static void play_and_count(struct estimator *estimator, struct traffic_event *event)
{
    struct estimate_counts counts = {0};
    struct error error;
    int code = play(estimator, event, &counts, &error);
    if (code != 0)
        log_warning("the estimate of other sizes has lost a request: %s", error.text);
    *(code == 0 ? &counts.played : &counts.lost) = 1;
    pthread_mutex_lock(&estimator->lock);
    struct estimate *estimate = add(estimator, event->tenant, counts);
    for (unsigned i = 0; code == 0 && i < miniature_count(&estimator->original); i++)
        estimate->has_filled[i] =
            bare_has_filled(miniatures_store(estimator->miniatures, i), event->tenant);
    pthread_mutex_unlock(&estimator->lock);
}

/* False if there was no event. */
static bool take_turn(struct estimator *estimator)
{
    struct traffic_event event;
    bool worked = false;
    uint64_t queued = estimator->queue.written - estimator->queue.read;
    estimator->most_queued = MAX(estimator->most_queued, queued);
    for (int64_t end_ns = clock_now_ns() + TURN_NS;
         (!worked || clock_now_ns() < end_ns) &&
         traffic_pop(&estimator->queue, &event, estimator->ids);
         worked = true)
        play_and_count(estimator, &event);
    uint64_t bytes = estimator->most_queued * sizeof(uint64_t);
    for (unsigned i = 0; estimator->miniatures && i < miniature_count(&estimator->original); i++)
        bytes += bare_memory_bytes(miniatures_store(estimator->miniatures, i));
    estimator->memory_bytes = bytes;
    estimator->counted = estimator->queue.read;
    return worked;
}

/* It sets its flag and then looks, and the feeder writes and then reads the flag. */
static void sleep_until_fed(struct estimator *estimator)
{
    estimator->sleeps = true;
    atomic_thread_fence(memory_order_seq_cst);
    if (estimator->queue.written == estimator->queue.read)
        sem_wait(&estimator->woken);
    estimator->sleeps = false;
}

static int64_t rest_per_work(const struct estimator *estimator)
{
    uint64_t queued_bytes = (estimator->queue.written - estimator->queue.read) * sizeof(uint64_t);
    return queued_bytes < QUEUE_BYTES / 2 ? REST_PER_WORK : HURRIED_REST_PER_WORK;
}

static void rest(const struct estimator *estimator, int64_t worked_ns)
{
    int64_t until_ns = clock_now_ns() + MAX(rest_per_work(estimator) * worked_ns, MIN_REST_NS);
    while (!estimator->stopping && !estimator->waiters && clock_now_ns() < until_ns)
        clock_sleep(MIN(until_ns - clock_now_ns(), MAX_NAP_NS));
}

/* While traffic flows it polls, so that the control thread seldom has to wake it. */
static void *run(void *argument)
{
    struct estimator *estimator = argument;
    background_give_way(NICENESS);
    while (!estimator->stopping) {
        int64_t began_ns = clock_read_ns(CLOCK_THREAD_CPUTIME_ID);
        if (!take_turn(estimator))
            sleep_until_fed(estimator);
        else
            rest(estimator, clock_read_ns(CLOCK_THREAD_CPUTIME_ID) - began_ns);
    }
    return NULL;
}

/* ---- The other threads ---- */

uint64_t estimator_sample_rate(struct estimator *estimator, uint64_t key_bytes)
{
    if (!estimator->scale.key_bytes)
        estimator->scale = miniature_choose_scale(&estimator->original, key_bytes);
    return miniature_sample_rate(estimator->scale.page_bytes, key_bytes);
}

void estimator_feed(struct estimator *estimator, struct traffic_event event, const struct key *keys,
                    uint64_t sample_rate)
{
    if (!traffic_push(&estimator->queue, event, keys, sample_rate)) {
        estimator->lost[event.tenant]++;
        return;
    }
    atomic_thread_fence(memory_order_seq_cst); /* pairs with that in sleep_until_fed() */
    if (estimator->sleeps && atomic_exchange(&estimator->sleeps, false))
        sem_post(&estimator->woken);
}

bool estimator_catch_up(struct estimator *estimator, int64_t deadline_ns, const _Atomic bool *stop)
{
    uint64_t fed = estimator->queue.written;
    estimator->waiters++;
    while (estimator->counted < fed && clock_now_ns() < deadline_ns && !*stop)
        clock_sleep(MILLISECOND);
    estimator->waiters--;
    return estimator->counted >= fed;
}

const struct original *estimator_original(const struct estimator *estimator)
{
    return &estimator->original;
}

uint64_t estimator_memory_bytes(const struct estimator *estimator)
{
    return estimator->memory_bytes;
}

static void destroy(struct estimator *estimator)
{
    miniatures_close(estimator->miniatures);
    traffic_close(&estimator->queue);
    sem_destroy(&estimator->woken);
    free(estimator);
}

int estimator_start(struct estimator **started, const struct original *original,
                    struct error *error)
{
    struct estimator *estimator = calloc(1, sizeof *estimator);
    if (!estimator)
        return FAIL_MEMORY(error);
    estimator->original = *original;
    estimator->thinning = 1;
    estimator->fade_due_ns = clock_now_ns() + FADE_PERIOD_NS;
    pthread_mutex_init(&estimator->lock, NULL);
    sem_init(&estimator->woken, 0, 0);
    int code = traffic_open(&estimator->queue, QUEUE_BYTES, error);
    if (code == 0)
        code = thread_start(&estimator->thread, "estimate", run, estimator, error);
    if (code == 0)
        *started = estimator;
    else
        destroy(estimator);
    return code;
}

bool estimator_stop(struct estimator *estimator, int64_t timeout_ns)
{
    if (!estimator)
        return true;
    estimator->stopping = true;
    sem_post(&estimator->woken);
    if (!thread_join_within(estimator->thread, timeout_ns))
        return false;
    destroy(estimator);
    return true;
}
