/* A plan's choices: against the facts that they were made from, and through their frame. */
#include <stdio.h>
#include <stdlib.h>

#include "meta/choices.h"
#include "tests/unit/test_sources.h"

#define KEYS 40
#define OWNERS 12
#define DEAD 3
#define EXCLUDED 5

static struct address addresses[OWNERS];
static uint8_t tiers_of[KEYS][OWNERS], held[KEYS];
static struct plan_question question;
static struct plan plan, received;

static const char *address_of(const void *context, uint16_t owner)
{
    (void)context;
    return owner == DEAD ? NULL : addresses[owner].text;
}

static void make_plan(uint64_t *seed)
{
    static uint16_t lists[KEYS][2 * OWNERS];
    struct copies copies[KEYS];
    uint32_t rarity = 1 + random_below(seed, 6);
    for (uint32_t key = 0; key < KEYS; key++) {
        bool changes = key == 0 || random_below(seed, 5) == 0;
        for (uint32_t owner = 0; owner < OWNERS; owner++) {
            snprintf(addresses[owner].text, ADDRESS_BYTES, "host:%u", owner + 1);
            uint32_t tiers = random_below(seed, rarity) ? 0 : 1 + random_below(seed, ANY_TIER);
            tiers_of[key][owner] = changes ? (uint8_t)tiers : tiers_of[key - 1][owner];
        }
        held[key] = random_below(seed, 6) ? 0 : (uint8_t)(1 + random_below(seed, ON_SSD));
        copies[key] = (struct copies){lists[key]};
        for (uint32_t i = 0; i < 2 * OWNERS; i++) {
            if (tiers_of[key][i % OWNERS] & (1 + i / OWNERS))
                lists[key][copies[key].count++] = copy_of(i % OWNERS, 1 + i / OWNERS);
        }
    }
    question = (struct plan_question){.held = held,
                                      .key_count = KEYS,
                                      .tiers = (uint8_t)(1 + random_below(seed, ANY_TIER)),
                                      .with_gaps = random_below(seed, 2),
                                      .excluded = &addresses[EXCLUDED],
                                      .excluded_count = 1};
    planner_run(&question, &(struct plan_facts){copies, KEYS, OWNERS, address_of, NULL, *seed},
                &plan);
}

static struct plan_choice choice_at(uint32_t key)
{
    for (uint32_t i = 0; i < plan.choice_count; i++) {
        if (key - plan.choices[i].first < plan.choices[i].count)
            return plan.choices[i];
    }
    return (struct plan_choice){0};
}

static void check_key(uint32_t key)
{
    uint32_t named = plan.owner_count + plan.spare_count, in_ram = 0, on_ssd = 0, usable = 0;
    for (uint32_t owner = 0; owner < OWNERS && held[key] != IN_RAM; owner++) {
        uint8_t tiers = owner == DEAD || owner == EXCLUDED ? 0 : tiers_of[key][owner];
        tiers &= question.tiers;
        usable += tiers != 0;
        for (uint32_t i = 0; i < named && tiers; i++) {
            if (strcmp(plan.owners[i].text, addresses[owner].text) == 0)
                *(tiers & IN_RAM ? &in_ram : &on_ssd) |= 1U << i;
        }
    }
    struct plan_choice choice = choice_at(key);
    if (choice.in_ram != in_ram || choice.on_ssd != on_ssd)
        ck_abort_msg("key %u has the wrong owners", key);
    if (named < PLAN_OWNERS && (uint32_t)__builtin_popcount(in_ram | on_ssd) < MIN(usable, 4))
        ck_abort_msg("key %u lacks a spare owner", key);
}

START_TEST(the_choices_are_exactly_the_named_owners_that_hold_each_key)
{
    uint32_t spares = 0;
    for (uint64_t seed = 1, i = 0; i < 2000; i++) {
        make_plan(&seed);
        if (!choices_are_sound(&question, &plan))
            ck_abort_msg("plan %d is not sound", (int)i);
        for (uint32_t key = 0; key < plan.key_count; key++)
            check_key(key);
        spares += plan.spare_count;
    }
    ck_assert_uint_gt(spares, 0);
}
END_TEST

static bool receive(const struct writer *frame, uint64_t features)
{
    struct reader reader = {frame->data, frame->bytes};
    received = plan;
    memset(received.choices, 0xff, sizeof received.choices);
    memset(received.owners + plan.owner_count, 0, plan.spare_count * sizeof *plan.owners);
    choices_read(&reader, &received, features);
    return !reader.failed && reader.left == 0 && choices_are_sound(&question, &received);
}

START_TEST(choices_travel_only_if_agreed_and_damaged_ones_stay_in_bounds)
{
    uint32_t refused = 0;
    for (uint64_t seed = 2, i = 0; i < 2000; i++) {
        struct writer frame = {0};
        make_plan(&seed);
        choices_write(&frame, &plan, 0);
        if (frame.bytes || !receive(&frame, 0) || received.spare_count || received.choice_count)
            ck_abort_msg("choices were sent to release 0.1");
        choices_write(&frame, &plan, CLUSTER_CHOICES);
        if (!receive(&frame, CLUSTER_CHOICES) || received.choice_count != plan.choice_count ||
            memcmp(received.choices, plan.choices, plan.choice_count * sizeof *plan.choices) != 0)
            ck_abort_msg("the choices of plan %d did not arrive", (int)i);
        frame.data[random_below(&seed, frame.bytes)] = (char)random_below(&seed, 256);
        bool is_taken = receive(&frame, CLUSTER_CHOICES);
        refused += !is_taken;
        for (uint32_t c = 0; is_taken && c < received.choice_count; c++) {
            struct plan_choice choice = received.choices[c];
            if (choice.first + choice.count > KEYS ||
                (choice.in_ram | choice.on_ssd) >> (received.owner_count + received.spare_count))
                ck_abort_msg("a choice that leaves plan %d was taken", (int)i);
        }
        free(frame.data);
    }
    ck_assert_uint_gt(refused, 1000);
}
END_TEST

void add_plan_choice_tests(TCase *tests)
{
    tcase_add_test(tests, the_choices_are_exactly_the_named_owners_that_hold_each_key);
    tcase_add_test(tests, choices_travel_only_if_agreed_and_damaged_ones_stay_in_bounds);
}
