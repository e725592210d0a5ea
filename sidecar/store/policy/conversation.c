/*
 * Which turn a request is, and which conversation it continues. Nobody names a conversation. A
 * request continues the turn that last used the deepest of its blocks that is known, in RAM or from
 * the history, if it has at least half of that turn's prompt or all of its end.
 */
#include "sidecar/store/policy/state.h"

/* Of the turnover: for so long, a request's later chunks and shards join its turn. */
#define JOINING_DIVISOR 8
#define AVERAGED_GAPS 4

/* Engines of two namespaces have the same keys. */
static uint64_t hash_of(const struct space *space, struct key key)
{
    return mix64(key.low ^ space->first_kind);
}

static uint32_t mark_of(const struct space *space, struct key key)
{
    return (uint32_t)(hash_of(space, key) >> 32);
}

static uint8_t size_class(uint32_t key_count)
{
    return (uint8_t)MIN(bit_count_of(key_count), MAX_SIZE_CLASS);
}

static void set_sizes(struct reuse_class *reuse_class, uint32_t key_count, uint32_t known)
{
    reuse_class->size = size_class(key_count);
    reuse_class->known_size = size_class(known);
    reuse_class->new_size = size_class(key_count - known);
    reuse_class->new_eighths = (uint8_t)((key_count - known) * UINT64_C(8) / MAX(key_count, 1));
}

static void follow(struct reuse_class *reuse_class, const struct reuse_class *before, uint64_t gap)
{
    reuse_class->earlier_turns = (uint8_t)MIN(before->earlier_turns + 1, UINT8_MAX);
    reuse_class->gap = (uint8_t)age_step(gap);
    int count = MIN(reuse_class->earlier_turns, AVERAGED_GAPS);
    int sum =
        (count - 1) * before->usual_gap + GAP_FRACTIONS * reuse_class->gap + GAP_FRACTIONS / 2;
    reuse_class->usual_gap = (uint8_t)((sum + count / 2) / count);
}

/* ---- Finding the turn before ---- */

/* 0 if the block is unknown. */
static uint64_t last_use(const struct policy *policy, const struct space *space, uint32_t group,
                         struct key key)
{
    uint32_t id = index_find(&policy->blocks->index, space_kind(space, group), key);
    const struct history_entry *entry = id ? NULL : recall_evicted(policy, space, group, key);
    if (entry)
        return turn_near(&policy->shares[space->share->number], entry->used_at);
    return id ? block_at(policy->blocks, id)->used_at : 0;
}

/* Most prompts are known whole or not at all, so the ends are tried before the halves. */
struct known_prefix conversation_find(const struct policy *policy, struct prompt prompt)
{
    const struct geometry *geometry = prompt.space->geometry;
    uint32_t group = geometry_chained_group(geometry);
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

static struct reuse_class reuse_class_of(const struct policy *policy, struct prompt prompt)
{
    const struct timeline *line = &policy->shares[prompt.space->share->number].line;
    struct reuse_class reuse_class = {.tenant = space_tenant_number(policy->blocks, prompt.space)};
    if (!policy->eviction->learn)
        return reuse_class;
    struct known_prefix known = conversation_find(policy, prompt);
    const struct turn *before = timeline_turn(line, known.turn);
    set_sizes(&reuse_class, prompt.key_count, known.key_count);
    if (!before)
        return reuse_class;
    bool is_repeated =
        known.key_count < prompt.key_count &&
        before->last_mark == mark_of(prompt.space, prompt.keys[prompt.key_count - 1]);
    if (is_repeated)
        return before->reuse_class;
    if (2 * known.key_count < before->key_count &&
        before->last_mark != mark_of(prompt.space, prompt.keys[known.key_count - 1]))
        return reuse_class;
    if (before->reuse_class.kind != TURN_PREFETCH) {
        follow(&reuse_class, &before->reuse_class, line->now + 1 - known.turn);
    } else {
        reuse_class.earlier_turns = before->reuse_class.earlier_turns;
        reuse_class.gap = before->reuse_class.gap;
        reuse_class.usual_gap = before->reuse_class.usual_gap;
    }
    return reuse_class;
}

/* ---- Beginning ---- */

/* What a save is recognised by. */
enum sign {
    SIGN_FIRST_KEY, /* the first that a lookup missed */
    SIGN_PARENT,    /* the last key of the chunk before */
    SIGN_BOTH_ENDS, /* of the same chunk from another shard */
};

static uint64_t sign_of(const struct space *space, enum sign sign, struct key first,
                        struct key last)
{
    return mix64(hash_of(space, first) + last.low + sign);
}

static struct expected_save *find_expected(struct share_policy *share, uint64_t sign)
{
    struct expected_save *set = share->expected_saves[sign % EXPECTED_SETS];
    for (unsigned way = 0; way < EXPECTED_WAYS; way++) {
        if (set[way].mark == (uint32_t)(sign >> 32))
            return &set[way];
    }
    return NULL;
}

/* The newest is first in its set, and the oldest makes way. */
static void expect(struct share_policy *share, uint64_t sign, uint64_t turn)
{
    struct expected_save *set = share->expected_saves[sign % EXPECTED_SETS];
    const struct expected_save *same = find_expected(share, sign);
    memmove(set + 1, set, (same ? (size_t)(same - set) : EXPECTED_WAYS - 1) * sizeof *set);
    *set = (struct expected_save){(uint32_t)(sign >> 32), (uint32_t)turn};
}

/* Each sign serves once, so that prompts with a common head do not all join one turn. */
static struct turn *take_expected(struct share_policy *share, uint64_t sign)
{
    struct expected_save *expected = find_expected(share, sign);
    if (!expected)
        return NULL;
    expected->mark = 0;
    return timeline_turn(&share->line, turn_near(share, expected->turn));
}

void policy_expect_save(struct policy *policy, const struct space *space, uint64_t turn,
                        struct key first)
{
    expect(&policy->shares[space->share->number], sign_of(space, SIGN_FIRST_KEY, first, first),
           turn);
}

static void set_prompt(struct turn *turn, struct prompt prompt, uint32_t key_count)
{
    turn->key_count = key_count;
    turn->last_mark = mark_of(prompt.space, prompt.keys[prompt.key_count - 1]);
}

static uint64_t begin(struct policy *policy, struct prompt prompt, enum turn_kind kind,
                      struct reuse_class reuse_class, uint32_t key_count)
{
    struct share_policy *share = &policy->shares[prompt.space->share->number];
    reuse_class.kind = (uint8_t)kind;
    uint64_t number = turn_begin(policy, share, reuse_class);
    set_prompt(timeline_turn(&share->line, number), prompt, key_count);
    return number;
}

uint64_t policy_begin_lookup(struct policy *policy, struct prompt prompt)
{
    return begin(policy, prompt, TURN_LOOKUP, reuse_class_of(policy, prompt), prompt.key_count);
}

uint64_t policy_begin_prefetch(struct policy *policy, struct prompt prompt)
{
    return begin(policy, prompt, TURN_PREFETCH, reuse_class_of(policy, prompt), prompt.key_count);
}

uint64_t policy_begin_for_peer(struct policy *policy, const struct space *space)
{
    return turn_begin(
        policy, &policy->shares[space->share->number],
        (struct reuse_class){TURN_PEER, .tenant = space_tenant_number(policy->blocks, space)});
}

/* An engine looks up only what its own cache lacks, so the save may be the first to show more. */
static void link_late(struct share_policy *share, struct turn *turn, const struct turn *before)
{
    if (!before || before == turn || turn->reuse_class.known_size ||
        turn->reuse_class.earlier_turns)
        return;
    follow(&turn->reuse_class, &before->reuse_class, timeline_age(&share->line, before));
    if (turn->queue)
        timeline_enqueue(&share->line, turn, QUEUE_UNVALUED);
}

/* An engine saves from the first key, though it looked up only those after its own hit. */
static struct turn *lookup_within(struct policy *policy, struct prompt chunk)
{
    struct share_policy *share = &policy->shares[chunk.space->share->number];
    struct known_prefix known = conversation_find(policy, chunk);
    struct turn *last = timeline_turn(&share->line, known.turn), *turn = NULL;
    if (last && known.key_count < chunk.key_count) {
        struct key next = chunk.keys[known.key_count];
        turn = take_expected(share, sign_of(chunk.space, SIGN_FIRST_KEY, next, next));
    }
    if (turn)
        link_late(share, turn, last);
    else if (last && last->reuse_class.kind == TURN_LOOKUP &&
             timeline_age(&share->line, last) <= turnover_of(share) / JOINING_DIVISOR &&
             last->last_mark == mark_of(chunk.space, chunk.keys[known.key_count - 1]))
        turn = last;
    return turn;
}

/* The turn that the chunk belongs to, or NULL. `*may_join` says whether that is still young. */
static struct turn *turn_of_chunk(struct policy *policy, struct prompt chunk,
                                  const struct key *parent, const struct turn *before,
                                  bool *may_join)
{
    const struct space *space = chunk.space;
    struct share_policy *share = &policy->shares[space->share->number];
    struct key first = chunk.keys[0], last = chunk.keys[chunk.key_count - 1];
    uint64_t young = policy->eviction->learn ? turnover_of(share) : 0;
    struct turn *turn = take_expected(share, sign_of(space, SIGN_FIRST_KEY, first, first));
    if (turn)
        link_late(share, turn, before);
    else if (space->geometry->shard_count > 1 &&
             (turn = take_expected(share, sign_of(space, SIGN_BOTH_ENDS, first, last))))
        young *= JOINING_DIVISOR; /* shards must be declined alike */
    else if (parent)
        turn = take_expected(share, sign_of(space, SIGN_PARENT, *parent, *parent));
    else if (policy->eviction->learn)
        turn = lookup_within(policy, chunk);
    *may_join = turn && timeline_age(&share->line, turn) <= young / JOINING_DIVISOR;
    return turn;
}

uint64_t policy_begin_save(struct policy *policy, struct prompt chunk, const struct key *parent)
{
    const struct space *space = chunk.space;
    struct share_policy *share = &policy->shares[space->share->number];
    struct timeline *line = &share->line;
    struct key last = chunk.keys[chunk.key_count - 1];
    uint32_t group = geometry_chained_group(space->geometry);
    const struct turn *before =
        parent ? timeline_turn(line, last_use(policy, space, group, *parent)) : NULL;
    bool may_join;
    turns_catch_up(policy);
    struct turn *turn = turn_of_chunk(policy, chunk, parent, before, &may_join);
    const struct turn *like = turn ? turn : before;

    /* A chunk that begins at the end of the prompt was generated, and makes it longer. */
    bool is_generated = like && parent && like->last_mark == mark_of(space, *parent);
    uint32_t key_count = like ? like->key_count + is_generated * chunk.key_count : chunk.key_count;
    uint64_t number = turn ? line->now - timeline_age(line, turn) : 0;
    if (!turn || !may_join) {
        bool is_declined = before && before->is_declined &&
                           !index_find(&policy->blocks->index, space_kind(space, group), *parent);
        number = begin(policy, chunk, TURN_SAVE,
                       like ? like->reuse_class : reuse_class_of(policy, chunk), key_count);
        timeline_turn(line, number)->is_declined = is_declined;
    } else if (is_generated) {
        set_prompt(turn, chunk, key_count);
    }
    expect(share, sign_of(space, SIGN_PARENT, last, last), number);
    if (space->geometry->shard_count > 1)
        expect(share, sign_of(space, SIGN_BOTH_ENDS, chunk.keys[0], last), number);
    return number;
}

/* ---- In the pool file ---- */

uint32_t reuse_class_pack(const struct reuse_class *reuse_class)
{
    return MIN(bit_count_of(reuse_class->earlier_turns), 7U) << 9 |
           (uint32_t)reuse_class->usual_gap / GAP_FRACTIONS / 2 << 4 | reuse_class->new_size;
}

struct reuse_class reuse_class_unpack(uint32_t packed, const struct policy *policy,
                                      const struct space *space, uint32_t key_count)
{
    struct reuse_class reuse_class = {.tenant = space_tenant_number(policy->blocks, space),
                                      .earlier_turns = (uint8_t)(1U << (packed >> 9 & 7) >> 1)};
    if (reuse_class.earlier_turns) {
        reuse_class.gap = (uint8_t)MIN((packed >> 4 & 31) * 2, AGE_STEPS - 2U);
        reuse_class.usual_gap = (uint8_t)((reuse_class.gap + 1) * GAP_FRACTIONS);
    }
    uint32_t new_keys = (UINT32_C(1) << (packed & MAX_SIZE_CLASS)) - 1;
    set_sizes(&reuse_class, key_count, key_count - MIN(new_keys, key_count));
    return reuse_class;
}
