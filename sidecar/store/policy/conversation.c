/*
 * Which turn a request is, and which conversation it continues. Nobody names a conversation. A
 * request continues the turn that last used the deepest of its blocks that is known, in RAM or from
 * the history, if it has at least half of that turn's prompt or all of its end.
 */
#include "sidecar/store/policy/state.h"

/* Of the turnover: for so long, a request's later chunks and shards join its turn. */
#define JOINING_DIVISOR 8
#define AVERAGED_GAPS 4

static uint32_t mark_of(struct key key)
{
    return (uint32_t)(key.low >> 32);
}

static uint8_t size_class(uint32_t key_count)
{
    return (uint8_t)MIN(bit_count_of(key_count), MAX_SIZE_CLASS);
}

static uint8_t tenant_of(const struct policy *policy, const struct space *space)
{
    return space->tenant ? (uint8_t)(space->tenant - policy->blocks->tenants) : 0;
}

static void set_sizes(struct traits *traits, uint32_t key_count, uint32_t known)
{
    traits->size = size_class(key_count);
    traits->known_size = size_class(known);
    traits->new_size = size_class(key_count - known);
    traits->new_eighths = (uint8_t)((key_count - known) * UINT64_C(8) / MAX(key_count, 1));
}

static void follow(struct traits *traits, const struct traits *before, uint64_t gap)
{
    traits->earlier_turns = (uint8_t)MIN(before->earlier_turns + 1, UINT8_MAX);
    traits->gap = (uint8_t)age_step(gap);
    int count = MIN(traits->earlier_turns, AVERAGED_GAPS);
    int sum = (count - 1) * before->usual_gap + GAP_FRACTIONS * traits->gap + GAP_FRACTIONS / 2;
    traits->usual_gap = (uint8_t)((sum + count / 2) / count);
}

/* ---- Finding the turn before ---- */

/* The last group without a window, or else the first. */
static uint32_t chained_group(const struct geometry *geometry)
{
    uint32_t group = geometry->group_count - 1;
    while (group > 0 && geometry->groups[group].window)
        group--;
    return group;
}

/* 0 if the block is unknown. */
static uint64_t last_use(const struct policy *policy, const struct space *space, uint32_t group,
                         struct key key)
{
    uint32_t id = index_find(&policy->blocks->index, space_kind(space, group), key);
    const struct history_entry *entry = id ? NULL : recall_evicted(policy, space, group, key);
    if (entry)
        return recalled_turn(&policy->shares[space->share->number], entry);
    return id ? block_at(policy->blocks, id)->used_at : 0;
}

/* Most prompts are known whole or not at all, so the ends are tried before the halves. */
struct known_prefix conversation_find(const struct policy *policy, struct prompt prompt)
{
    const struct geometry *geometry = prompt.space->geometry;
    uint32_t group = chained_group(geometry);
    uint32_t span = geometry->groups[group].span, count = prompt.key_count / span;
    uint32_t known = 0, unknown = count + 1;
    uint64_t turn = 0;
    for (unsigned tries = 0; unknown - known > 1; tries++) {
        uint32_t length = tries == 0 ? count : (tries == 1 ? 1 : (known + unknown) / 2);
        uint64_t used_at = last_use(policy, prompt.space, group, prompt.keys[length * span - 1]);
        *(used_at ? &known : &unknown) = length;
        turn = used_at ? used_at : turn;
    }
    return (struct known_prefix){known * span, turn};
}

static struct traits traits_of(const struct policy *policy, struct prompt prompt)
{
    const struct timeline *line = &policy->shares[prompt.space->share->number].line;
    struct traits traits = {.tenant = tenant_of(policy, prompt.space)};
    if (!policy->eviction->learn)
        return traits;
    struct known_prefix known = conversation_find(policy, prompt);
    const struct turn *before = timeline_turn(line, known.turn);
    set_sizes(&traits, prompt.key_count, known.key_count);
    if (!before)
        return traits;
    bool is_repeated = known.key_count < prompt.key_count &&
                       before->last_mark == mark_of(prompt.keys[prompt.key_count - 1]);
    if (is_repeated)
        return before->traits;
    if (2 * known.key_count < before->key_count &&
        before->last_mark != mark_of(prompt.keys[known.key_count - 1]))
        return traits;
    if (before->traits.kind != TURN_PREFETCH) {
        follow(&traits, &before->traits, line->now + 1 - known.turn);
    } else {
        traits.earlier_turns = before->traits.earlier_turns;
        traits.gap = before->traits.gap;
        traits.usual_gap = before->traits.usual_gap;
    }
    return traits;
}

/* ---- Beginning ---- */

static struct expected_save *expected_at(struct share_policy *share, struct key key)
{
    return &share->expected_saves[key.low % EXPECTED_SAVES];
}

void policy_expect_save(struct policy *policy, const struct space *space, uint64_t turn,
                        struct key first)
{
    *expected_at(&policy->shares[space->share->number], first) =
        (struct expected_save){mark_of(first), (uint32_t)turn};
}

static void set_prompt(struct turn *turn, struct prompt prompt, uint32_t key_count)
{
    turn->key_count = key_count;
    turn->last_mark = mark_of(prompt.keys[prompt.key_count - 1]);
}

static uint64_t begin(struct policy *policy, struct prompt prompt, enum turn_kind kind,
                      struct traits traits, uint32_t key_count)
{
    struct share_policy *share = &policy->shares[prompt.space->share->number];
    traits.kind = (uint8_t)kind;
    uint64_t number = turn_begin(policy, share, traits);
    set_prompt(timeline_turn(&share->line, number), prompt, key_count);
    return number;
}

uint64_t policy_begin_lookup(struct policy *policy, struct prompt prompt)
{
    uint64_t number =
        begin(policy, prompt, TURN_LOOKUP, traits_of(policy, prompt), prompt.key_count);
    policy_expect_save(policy, prompt.space, number, prompt.keys[0]);
    return number;
}

uint64_t policy_begin_prefetch(struct policy *policy, struct prompt prompt)
{
    return begin(policy, prompt, TURN_PREFETCH, traits_of(policy, prompt), prompt.key_count);
}

uint64_t policy_begin_for_peer(struct policy *policy, const struct space *space)
{
    return turn_begin(policy, &policy->shares[space->share->number],
                      (struct traits){TURN_PEER, .tenant = tenant_of(policy, space)});
}

static bool can_be_joined(const struct policy *policy, const struct share_policy *share,
                          const struct turn *turn)
{
    uint64_t young = policy->eviction->learn ? turnover_of(share) / JOINING_DIVISOR : 0;
    return turn->traits.kind <= TURN_SAVE && timeline_age(&share->line, turn) <= young;
}

/* An engine looks up only what its own cache lacks, so the save may be the first to show more. */
static void link_late(struct share_policy *share, struct turn *turn, const struct turn *before)
{
    if (!before || before == turn || turn->traits.known_size || turn->traits.earlier_turns)
        return;
    follow(&turn->traits, &before->traits, timeline_age(&share->line, before));
    if (turn->queue)
        timeline_enqueue(&share->line, turn, QUEUE_UNVALUED);
}

static struct turn *expected_turn(struct share_policy *share, struct key first)
{
    const struct expected_save *expected = expected_at(share, first);
    uint32_t age = (uint32_t)share->line.now - expected->turn;
    return expected->mark == mark_of(first) ? timeline_turn(&share->line, share->line.now - age)
                                            : NULL;
}

uint64_t policy_begin_save(struct policy *policy, struct prompt chunk, const struct key *parent)
{
    struct share_policy *share = &policy->shares[chunk.space->share->number];
    struct timeline *line = &share->line;
    uint32_t group = chained_group(chunk.space->geometry);
    struct turn *before =
        parent ? timeline_turn(line, last_use(policy, chunk.space, group, *parent)) : NULL;
    struct turn *turn = expected_turn(share, chunk.keys[0]);
    if (turn)
        link_late(share, turn, before);
    else
        turn = before;

    /* A chunk that begins at the end of the prompt was generated, and makes it longer. */
    bool is_generated = turn && parent && turn->last_mark == mark_of(*parent);
    uint32_t key_count = turn ? turn->key_count + is_generated * chunk.key_count : chunk.key_count;
    uint64_t number = turn ? line->now - timeline_age(line, turn) : 0;
    if (!turn || !can_be_joined(policy, share, turn)) {
        bool is_declined = turn && turn == before && turn->is_declined;
        struct traits traits = turn && parent ? turn->traits : traits_of(policy, chunk);
        number = begin(policy, chunk, TURN_SAVE, traits, key_count);
        timeline_turn(line, number)->is_declined = is_declined;
    } else if (is_generated) {
        set_prompt(turn, chunk, key_count);
    }
    policy_expect_save(policy, chunk.space, number, chunk.keys[0]);
    return number;
}

/* ---- In the pool file ---- */

uint32_t traits_pack(const struct traits *traits)
{
    return MIN(bit_count_of(traits->earlier_turns), 7U) << 9 |
           (uint32_t)traits->usual_gap / GAP_FRACTIONS / 2 << 4 | traits->new_size;
}

struct traits traits_unpack(uint32_t packed, const struct policy *policy, const struct space *space,
                            uint32_t key_count)
{
    struct traits traits = {.tenant = tenant_of(policy, space),
                            .earlier_turns = (uint8_t)(1U << (packed >> 9 & 7) >> 1)};
    if (traits.earlier_turns) {
        traits.gap = (uint8_t)MIN((packed >> 4 & 31) * 2, AGE_STEPS - 2U);
        traits.usual_gap = (uint8_t)((traits.gap + 1) * GAP_FRACTIONS);
    }
    uint32_t new_keys = (UINT32_C(1) << (packed & MAX_SIZE_CLASS)) - 1;
    set_sizes(&traits, key_count, key_count - MIN(new_keys, key_count));
    return traits;
}
