#include "meta/valkey/lookup.h"

#include <errno.h>
#include <stdlib.h>

#include "base/util.h"
#include "meta/planner.h"
#include "meta/valkey/roster.h"

/* Keys are fetched in growing rounds, so that an early miss costs little. */
#define FIRST_ROUND_KEYS 16
#define ROUND_GROWTH 16
#define NO_KEY UINT16_MAX

struct lookup {
    const struct plan_question *question;
    struct pipeline pipeline;
    struct roster roster;
    struct writer found; /* the keys' copies, end to end */
    uint32_t key_count;  /* that have their copies */
    bool has_ended;
    uint32_t judged; /* members that `usable` covers */
    bool usable[MAX_OWNERS];
    /* In one round: the keys of each part, as lists in the order of their commands. */
    uint16_t first_in_part[PARTS], next_in_part[PLAN_KEYS];
    struct records records[PLAN_KEYS];
    struct copies copies[PLAN_KEYS];
    const char *words[2 + PLAN_KEYS];
    size_t lengths[2 + PLAN_KEYS];
};

static void sort_into_parts(struct lookup *lookup, uint32_t end)
{
    const struct plan_question *question = lookup->question;
    memset(lookup->first_in_part, 0xff, sizeof lookup->first_in_part);
    for (uint32_t key = lookup->key_count; key < end; key++) {
        lookup->records[key] = (struct records){0};
        if (question->held[key] & IN_RAM)
            continue;
        uint32_t number = part_of(question->id, question->group, question->keys[key]).number;
        lookup->next_in_part[key] = lookup->first_in_part[number];
        lookup->first_in_part[number] = (uint16_t)key;
    }
}

static void ask_part(struct lookup *lookup, uint32_t number)
{
    const struct plan_question *question = lookup->question;
    struct key_name name = name_of_part(&(struct part){*question->id, question->group, number});
    int count = 2;
    lookup->lengths[0] = strlen(lookup->words[0] = "HMGET");
    lookup->lengths[1] = strlen(lookup->words[1] = name.text);
    for (uint16_t key = lookup->first_in_part[number]; key != NO_KEY;
         key = lookup->next_in_part[key]) {
        lookup->words[count] = (const char *)&question->keys[key];
        lookup->lengths[count++] = sizeof(struct key);
    }
    pipeline_add_words(&lookup->pipeline, name.text, count, lookup->words, lookup->lengths);
}

static int read_part(struct lookup *lookup, uint32_t number, uint32_t command, struct error *error)
{
    const redisReply *reply = lookup->pipeline.commands[command].reply;
    size_t count = 0;
    for (uint16_t key = lookup->first_in_part[number]; key != NO_KEY;
         key = lookup->next_in_part[key], count++) {
        if (reply->type == REDIS_REPLY_ARRAY && count < reply->elements)
            lookup->records[key] = records_in(reply->element[count]);
        roster_meet(&lookup->roster, lookup->records[key]);
    }
    return pipeline_expect_array(&lookup->pipeline, command, count, error);
}

static int fetch_records(struct lookup *lookup, uint32_t end, int64_t deadline_ns,
                         struct error *error)
{
    sort_into_parts(lookup, end);
    for (uint32_t number = 0; number < PARTS; number++) {
        if (lookup->first_in_part[number] != NO_KEY)
            ask_part(lookup, number);
    }
    int code = pipeline_run(&lookup->pipeline, deadline_ns, error);
    for (uint32_t number = 0, command = 0; code == 0 && number < PARTS; number++) {
        if (lookup->first_in_part[number] != NO_KEY)
            code = read_part(lookup, number, command++, error);
    }
    return code ? code : roster_check(&lookup->roster, lookup->pipeline.shards, deadline_ns, error);
}

/* Writes the usable copies in one tier, which a bitmap puts in order. Returns how many. */
static uint32_t write_copies(struct lookup *lookup, struct records records, uint32_t tier)
{
    uint64_t bitmap[(MAX_OWNERS + 63) / 64];
    uint64_t word_count = divide_up(lookup->roster.count, 64);
    memset(bitmap, 0, word_count * sizeof *bitmap);
    for (size_t i = 0; i < records.count; i++) {
        if (!(records.at[i].tiers & lookup->question->tiers & tier))
            continue;
        const struct member *member = roster_find(&lookup->roster, &records.at[i].epoch);
        size_t owner = member ? (size_t)(member - lookup->roster.members) : 0;
        if (member && lookup->usable[owner])
            bitmap[owner / 64] |= UINT64_C(1) << owner % 64;
    }
    uint32_t count = 0;
    for (uint32_t word = 0; word < word_count; word++) {
        for (uint64_t bits = bitmap[word]; bits; bits &= bits - 1, count++) {
            uint16_t copy = copy_of(word * 64 + (uint32_t)__builtin_ctzll(bits), tier);
            write_bytes(&lookup->found, &copy, sizeof copy);
        }
    }
    return count;
}

static void gather_copies(struct lookup *lookup, uint32_t end)
{
    for (; lookup->judged < lookup->roster.checked; lookup->judged++) {
        const char *address = lookup->roster.members[lookup->judged].address;
        lookup->usable[lookup->judged] = address && !plan_excludes(lookup->question, address);
    }
    while (lookup->key_count < end && !lookup->has_ended) {
        uint32_t key = lookup->key_count++;
        lookup->copies[key].count = write_copies(lookup, lookup->records[key], IN_RAM);
        lookup->copies[key].count += write_copies(lookup, lookup->records[key], ON_SSD);
        lookup->has_ended = plan_ends_at(lookup->question, key, lookup->copies[key]);
    }
}

static const char *address_of(const void *context, uint16_t owner)
{
    return ((const struct roster *)context)->members[owner].address;
}

static void make_plan(struct lookup *lookup, struct plan *plan)
{
    static const uint16_t none[1];
    const uint16_t *at = lookup->found.data ? (const uint16_t *)lookup->found.data : none;
    for (uint32_t key = 0; key < lookup->key_count; at += lookup->copies[key++].count)
        lookup->copies[key].at = at;
    struct plan_facts facts = {
        .copies = lookup->copies,
        .key_count = lookup->key_count,
        .owner_count = lookup->roster.count,
        .address_of = address_of,
        .context = &lookup->roster,
        .salt = mix64(++lookup->pipeline.shards->random),
    };
    planner_run(lookup->question, &facts, plan);
}

int valkey_plan(struct shards *shards, const struct plan_question *question, struct plan *plan,
                int64_t deadline_ns, struct error *error)
{
    struct lookup *lookup = malloc(sizeof *lookup);
    if (!lookup)
        return FAIL_MEMORY(error);
    memset(lookup, 0, offsetof(struct lookup, usable));
    lookup->question = question;
    lookup->pipeline.shards = shards;
    int code = shards->is_stale ? shards_refresh(shards, deadline_ns, error) : 0;
    for (uint32_t end = question->with_gaps ? PLAN_KEYS : FIRST_ROUND_KEYS;
         code == 0 && !lookup->has_ended && lookup->key_count < question->key_count;
         end *= ROUND_GROWTH) {
        end = MIN(end, question->key_count);
        if ((code = fetch_records(lookup, end, deadline_ns, error)) == 0)
            gather_copies(lookup, end);
        pipeline_free(&lookup->pipeline);
    }
    if (code == 0 && lookup->found.failed)
        code = FAIL_MEMORY(error);
    if (code == 0)
        make_plan(lookup, plan);
    roster_free(&lookup->roster);
    free(lookup->found.data);
    free(lookup);
    return code;
}
