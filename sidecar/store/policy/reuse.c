/*
 * `--eviction reuse` learns a turn's hazard: the chance that its blocks come back in an age step,
 * if they have not before. The hazard's log-odds are a sum of weights. Some belong to the step,
 * some to each part of the turn's reuse class, and some to the distance between the step and the
 * gaps of the turn's own conversation.
 *
 * Each weight has a variance, and an observation moves the uncertain ones most, as a Kalman filter
 * does. So there is no learning rate: a new pool learns within a few hundred requests, and a rare
 * trait stays near the average. Blocks that come back after their eviction count too, so what is
 * learnt does not depend on what was kept.
 */
#include <math.h>

#include "sidecar/store/blocks/blocks.h"
#include "sidecar/store/policy/eviction.h"

#define DOUBLINGS (AGE_STEPS / 2)
#define SIZE_CLASSES (MAX_SIZE_CLASS + 1)
#define TRAIT_ROWS 8
#define MAX_TERMS (2 * TRAIT_ROWS + 5)
#define MAX_LOG_ODDS 30

/* Before any traffic a twentieth comes back in each step, and far more of what was announced. */
#define PRIOR_LOG_ODDS (-3)
#define ANNOUNCED_LOG_ODDS 2
/* The variances before any traffic. The more that a weight singles out, the less is expected of it.
 */
#define WIDE_VARIANCE 1.0F
#define TRAIT_VARIANCE 0.05F
#define DETAIL_VARIANCE 0.01F
/* A variance returns to its prior over so many returns, so that the weights follow the traffic. */
#define MEMORY_RETURNS 4096

struct weight {
    float mean;
    float doubt; /* its variance, as a part of the prior one */
};

/* What one value of one trait adds: at every age, and in each doubling of the age. */
struct row {
    struct weight always, by_doubling[DOUBLINGS];
};

struct model {
    struct row base;
    struct weight by_step[AGE_STEPS];
    struct weight from_gap[2 * AGE_STEPS], from_usual_gap[2 * AGE_STEPS];
    struct row kinds[TURN_KINDS], tenants[MAX_TENANTS], earlier_turns[9];
    struct row usual_gaps[1 + DOUBLINGS], sizes[SIZE_CLASSES], new_eighths[9];
    /* For first turns, and for later ones. */
    struct row known_sizes[2][SIZE_CLASSES], new_sizes[2][SIZE_CLASSES];
    /* A hint may yet come, so these only correct the rest. No tenant's move another's. */
    struct row hints[MAX_TENANTS][TURN_HINTS - 1];
};

#define WEIGHTS (sizeof(struct model) / sizeof(struct weight))

/* The weights that apply to a turn. */
struct selection {
    const struct model *model;
    const struct row *rows[TRAIT_ROWS], *hint;
    const struct weight *gaps[2]; /* by step; NULL for a first turn */
    float always, hint_prior;     /* the part of the log-odds that is the same at every age */
    unsigned doubling;            /* for which `by_doubling` is worked out */
    float by_doubling;
};

struct terms {
    struct weight *weights[MAX_TERMS];
    float variances[MAX_TERMS];
    unsigned count;
};

static void reset(void *state)
{
    struct weight *weights = state;
    for (size_t i = 0; i < WEIGHTS; i++)
        weights[i] = (struct weight){0, 1};
}

static bool is_sound(const void *state)
{
    const struct weight *weights = state;
    for (size_t i = 0; i < WEIGHTS; i++) {
        if (!(fabsf(weights[i].mean) <= MAX_LOG_ODDS && weights[i].doubt >= 0 &&
              weights[i].doubt <= 1))
            return false;
    }
    return true;
}

static inline struct selection select_for(const struct model *model,
                                          const struct reuse_class *reuse_class)
{
    bool is_later = reuse_class->earlier_turns > 0;
    unsigned usual_gap = reuse_class->usual_gap / GAP_FRACTIONS;
    struct selection chosen = {
        model,
        {&model->kinds[reuse_class->kind], &model->tenants[reuse_class->tenant],
         &model->earlier_turns[bit_count_of(reuse_class->earlier_turns)],
         &model->usual_gaps[is_later + usual_gap / 2], &model->sizes[reuse_class->size],
         &model->new_eighths[reuse_class->new_eighths],
         &model->known_sizes[is_later][reuse_class->known_size],
         &model->new_sizes[is_later][reuse_class->new_size]},
        reuse_class->hint ? &model->hints[reuse_class->tenant][reuse_class->hint - 1] : NULL,
        {is_later ? &model->from_gap[AGE_STEPS - reuse_class->gap] : NULL,
         is_later ? &model->from_usual_gap[AGE_STEPS - usual_gap] : NULL},
        PRIOR_LOG_ODDS + (reuse_class->kind == TURN_PREFETCH ? ANNOUNCED_LOG_ODDS : 0),
        reuse_class->hint == TURN_NEEDED_SOON ? ANNOUNCED_LOG_ODDS : 0,
        DOUBLINGS,
    };
    chosen.always += model->base.always.mean;
    for (unsigned i = 0; i < TRAIT_ROWS; i++)
        chosen.always += chosen.rows[i]->always.mean;
    return chosen;
}

static inline float unhinted_log_odds(struct selection *chosen, unsigned step)
{
    if (chosen->doubling != step / 2) {
        chosen->doubling = step / 2;
        float sum = chosen->model->base.by_doubling[step / 2].mean;
        for (unsigned i = 0; i < TRAIT_ROWS; i++)
            sum += chosen->rows[i]->by_doubling[step / 2].mean;
        chosen->by_doubling = sum;
    }
    float sum = chosen->always + chosen->by_doubling + chosen->model->by_step[step].mean;
    return chosen->gaps[0] ? sum + chosen->gaps[0][step].mean + chosen->gaps[1][step].mean : sum;
}

static float hint_log_odds(const struct selection *chosen, unsigned step)
{
    const struct row *row = chosen->hint;
    return row ? chosen->hint_prior + row->always.mean + row->by_doubling[step / 2].mean : 0;
}

static float chance_of(float log_odds)
{
    return 1 / (1 + expf(-log_odds));
}

static inline float hazard(struct selection *chosen, unsigned step)
{
    return chance_of(unhinted_log_odds(chosen, step) + hint_log_odds(chosen, step));
}

/* ---- Learning ---- */

static void add_term(struct terms *terms, const struct weight *weight, float prior_variance)
{
    terms->weights[terms->count] = (struct weight *)weight;
    terms->variances[terms->count++] = prior_variance;
}

static void observe(const struct terms *terms, float log_odds, float waiting, float returned)
{
    float expected = chance_of(log_odds), variance = 0;
    float surprise = returned - waiting * expected;
    float information = waiting * expected * (1 - expected);
    for (unsigned i = 0; i < terms->count; i++)
        variance += terms->weights[i]->doubt * terms->variances[i];
    /* A return that was thought impossible carries no information, and must not overshoot. */
    float step = surprise / (1 + MAX(information, fabsf(surprise) / 4) * variance);
    float shrink = information / (1 + information * variance);
    float fade = information / MEMORY_RETURNS;
    for (unsigned i = 0; i < terms->count; i++) {
        struct weight *weight = terms->weights[i];
        float own = weight->doubt * terms->variances[i];
        float mean = weight->mean + own * step, doubt = weight->doubt * (1 - own * shrink);
        *weight = (struct weight){MIN(MAX(mean, -MAX_LOG_ODDS), MAX_LOG_ODDS),
                                  doubt + (1 - doubt) * fade};
    }
}

static void learn(void *state, const struct reuse_class *reuse_class, unsigned step, float waiting,
                  float returned)
{
    const struct model *model = state;
    struct selection chosen = select_for(model, reuse_class);
    float log_odds = unhinted_log_odds(&chosen, step);
    struct terms terms;
    terms.count = 0;
    add_term(&terms, &model->base.always, WIDE_VARIANCE);
    add_term(&terms, &model->base.by_doubling[step / 2], WIDE_VARIANCE);
    add_term(&terms, &model->by_step[step], WIDE_VARIANCE);
    for (unsigned i = 0; i < TRAIT_ROWS; i++) {
        add_term(&terms, &chosen.rows[i]->always, TRAIT_VARIANCE);
        add_term(&terms, &chosen.rows[i]->by_doubling[step / 2], DETAIL_VARIANCE);
    }
    for (unsigned i = 0; i < 2 && chosen.gaps[i]; i++)
        add_term(&terms, &chosen.gaps[i][step], TRAIT_VARIANCE);
    observe(&terms, log_odds, waiting, returned);
    if (!chosen.hint)
        return;
    terms.count = 0;
    add_term(&terms, &chosen.hint->always, WIDE_VARIANCE);
    add_term(&terms, &chosen.hint->by_doubling[step / 2], TRAIT_VARIANCE);
    observe(&terms, log_odds + hint_log_odds(&chosen, step), waiting, returned);
}

/* ---- Estimating ---- */

/* The best ratio of hits to time that keeping the block for any further while gives. */
static struct worth value(const void *state, const struct reuse_class *reuse_class, unsigned step)
{
    struct selection chosen = select_for(state, reuse_class);
    struct worth best = {0, step};
    float waiting = 1, time = 0;
    /* Even if all the rest came back at once, it could not beat `best`. */
    for (; step < AGE_STEPS && best.value * time < 1; step++) {
        float returning = waiting * hazard(&chosen, step);
        time += (float)(step_start(step + 1) - step_start(step)) * (waiting - returning / 2);
        waiting -= returning;
        if (1 - waiting > best.value * time)
            best = (struct worth){(1 - waiting) / time, step};
    }
    return best;
}

static float chance(const void *state, const struct reuse_class *reuse_class, uint64_t age,
                    uint64_t end)
{
    struct selection chosen = select_for(state, reuse_class);
    float waiting = 1;
    for (unsigned step = age_step(age); step < AGE_STEPS && step_start(step) < end; step++) {
        uint64_t from = MAX(step_start(step), age), to = MIN(step_start(step + 1), end);
        float part = (float)(to - MIN(from, to)) / (float)(step_start(step + 1) - step_start(step));
        waiting *= 1 - part * hazard(&chosen, step);
    }
    return 1 - waiting;
}

const struct eviction reuse_eviction = {
    .state_bytes = sizeof(struct model),
    .state_version = 1,
    .reset = reset,
    .is_sound = is_sound,
    .learn = learn,
    .value = value,
    .chance = chance,
};
