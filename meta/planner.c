/*
 * First each key's tier is settled, which the order of sources alone decides. Then owners are
 * chosen greedily: from the first key without one, the owner that goes on furthest. Last come the
 * spare owners, and the choices.
 */
#include "meta/planner.h"

#include "base/text.h"
#include "base/util.h"

#define RIVALS_PER_CHOICE 32 /* keeps the work for a key constant, however many hold it */
#define OWNERS_PER_KEY 4     /* no spare owner is added for a key that has so many */
#define NOBODY UINT32_MAX
#define NO_PEER 0 /* in place of a tier: the requester's own key, or a gap */

enum standing {
    UNKNOWN,
    USABLE,
    UNUSABLE,
};

struct planner {
    const struct plan_question *question;
    const struct plan_facts *facts;
    struct plan *plan;
    uint16_t chosen[PLAN_OWNERS];
    uint8_t tiers[PLAN_KEYS];
    uint8_t standings[MAX_OWNERS];
};

bool plan_excludes(const struct plan_question *question, const char *owner)
{
    for (uint32_t i = 0; i < question->excluded_count; i++) {
        if (strncmp(question->excluded[i].text, owner, ADDRESS_BYTES) == 0)
            return true;
    }
    return false;
}

static inline bool is_usable(struct planner *planner, uint16_t owner)
{
    if (planner->standings[owner] == UNKNOWN) {
        const char *address = planner->facts->address_of(planner->facts->context, owner);
        planner->standings[owner] =
            address && !plan_excludes(planner->question, address) ? USABLE : UNUSABLE;
    }
    return planner->standings[owner] == USABLE;
}

static struct copies copies_in(struct copies all, uint32_t tier)
{
    uint32_t in_ram = copies_place(all, COPY_ON_SSD);
    return tier == IN_RAM ? (struct copies){all.at, in_ram}
                          : (struct copies){all.at + in_ram, all.count - in_ram};
}

static inline bool peer_has(struct planner *planner, uint32_t key, uint32_t tier)
{
    struct copies copies = planner->facts->copies[key];
    if (!(planner->question->tiers & tier))
        return false;
    if (planner->plan->owner_count == PLAN_OWNERS) {
        for (uint32_t i = 0; i < PLAN_OWNERS; i++) {
            if (copies_include(copies, copy_of(planner->chosen[i], tier)))
                return true;
        }
        return false;
    }
    for (uint32_t i = 0; i < copies.count; i++) {
        uint16_t copy = copies.at[tier == IN_RAM ? i : copies.count - 1 - i];
        if (copy != copy_of(copy_owner(copy), tier))
            return false;
        if (is_usable(planner, copy_owner(copy)))
            return true;
    }
    return false;
}

/* From `key` on, and sets where the plan ends. */
static void settle_tiers(struct planner *planner, uint32_t key)
{
    const struct plan_question *question = planner->question;
    for (; key < planner->facts->key_count; key++) {
        uint8_t held = question->held[key];
        if (!(held & IN_RAM) && peer_has(planner, key, IN_RAM))
            planner->tiers[key] = IN_RAM;
        else if (!held && peer_has(planner, key, ON_SSD))
            planner->tiers[key] = ON_SSD;
        else if (held || question->with_gaps)
            planner->tiers[key] = NO_PEER;
        else
            break;
    }
    planner->plan->key_count = key;
}

/* The first key from `key` on that needs a peer, and that this one cannot give in its tier. */
static uint32_t reach(const struct planner *planner, uint32_t owner, uint32_t key)
{
    /* Neighbouring keys mostly have the same owners, which saves the search. */
    uint32_t place = 0;
    for (; key < planner->plan->key_count; key++) {
        struct copies copies = planner->facts->copies[key];
        uint16_t copy = copy_of(owner, planner->tiers[key]);
        if (planner->tiers[key] == NO_PEER || (place < copies.count && copies.at[place] == copy))
            continue;
        place = copies_place(copies, copy);
        if (place == copies.count || copies.at[place] != copy)
            break;
    }
    return key;
}

/* Goes through those who can give one key: owners already in the plan, then the others. */
struct candidates {
    struct copies copies;
    uint32_t tier, start, turn;
};

static struct candidates candidates_for(const struct planner *planner, uint32_t key)
{
    uint64_t salt = planner->facts->salt + key;
    struct copies copies = copies_in(planner->facts->copies[key], planner->tiers[key]);
    return (struct candidates){copies, planner->tiers[key], random_below(&salt, copies.count)};
}

static uint32_t next_candidate(struct planner *planner, struct candidates *candidates)
{
    uint32_t chosen = planner->plan->owner_count;
    struct copies copies = candidates->copies;
    while (candidates->turn < chosen) {
        uint16_t owner = planner->chosen[candidates->turn++];
        if (copies_include(copies, copy_of(owner, candidates->tier)))
            return owner;
    }
    while (chosen < PLAN_OWNERS && candidates->turn - chosen < copies.count) {
        uint32_t place = (candidates->start + candidates->turn++ - chosen) % copies.count;
        if (is_usable(planner, copy_owner(copies.at[place])))
            return copy_owner(copies.at[place]);
    }
    return NOBODY;
}

/* Only one who has the key at which the best so far stops can do better. */
static uint32_t choose_owner(struct planner *planner, uint32_t first, uint32_t *end)
{
    struct candidates candidates = candidates_for(planner, first);
    uint32_t best = NOBODY;
    *end = first;
    for (uint32_t tries = 0; tries <= RIVALS_PER_CHOICE; tries++) {
        uint32_t owner = next_candidate(planner, &candidates);
        if (owner == NOBODY)
            break;
        uint32_t reached = reach(planner, owner, first);
        if (reached <= *end)
            continue;
        best = owner;
        if ((*end = reached) == planner->plan->key_count)
            break;
        candidates = candidates_for(planner, reached);
    }
    return best;
}

/* A leg ends anyway where the tier changes, so a change of owner costs nothing there. */
static uint32_t end_at_change_of_tier(const struct planner *planner, uint32_t first, uint32_t end)
{
    uint32_t at = end;
    while (end < planner->plan->key_count && at > first &&
           planner->tiers[at - 1] == planner->tiers[end])
        at--;
    return at > first ? at : end;
}

static uint8_t enlist(struct planner *planner, uint16_t owner)
{
    struct plan *plan = planner->plan;
    uint8_t place = 0;
    while (place < plan->owner_count && planner->chosen[place] != owner)
        place++;
    if (place == plan->owner_count) {
        planner->chosen[plan->owner_count++] = owner;
        text_copy(plan->owners[place].text, ADDRESS_BYTES,
                  planner->facts->address_of(planner->facts->context, owner));
    }
    return place;
}

static void add_leg(struct plan *plan, struct plan_leg leg)
{
    struct plan_leg *last = plan->leg_count ? &plan->legs[plan->leg_count - 1] : NULL;
    if (last && last->owner == leg.owner && last->tier == leg.tier &&
        last->first + last->count == leg.first)
        last->count += leg.count;
    else
        plan->legs[plan->leg_count++] = leg;
}

static void add_legs(struct planner *planner, uint8_t owner, uint32_t key, uint32_t end)
{
    while (key < end) {
        uint32_t first = key;
        uint8_t tier = planner->tiers[first];
        while (key < end && planner->tiers[key] == tier)
            key++;
        if (tier != NO_PEER)
            add_leg(planner->plan,
                    (struct plan_leg){(uint16_t)first, (uint16_t)(key - first), owner, tier});
    }
}

/* ---- Choices ---- */

static bool is_like_previous(const struct planner *planner, uint32_t key)
{
    const struct copies *copies = &planner->facts->copies[key];
    const uint8_t *held = &planner->question->held[key];
    if (copies[0].count != copies[-1].count || (held[0] ^ held[-1]) & IN_RAM)
        return false;
    /* A call would cost more than the few copies that most keys have. */
    if (copies->count > OWNERS_PER_KEY)
        return memcmp(copies[0].at, copies[-1].at, copies->count * sizeof *copies->at) == 0;
    for (uint32_t i = 0; i < copies->count; i++) {
        if (copies[0].at[i] != copies[-1].at[i])
            return false;
    }
    return true;
}

static void find_named_owners(const struct planner *planner, struct plan_choice *choice)
{
    struct copies copies = planner->facts->copies[choice->first];
    uint8_t tiers = planner->question->tiers;
    choice->in_ram = choice->on_ssd = 0;
    for (uint32_t i = 0; i < planner->plan->owner_count; i++) {
        if (tiers & IN_RAM && copies_include(copies, copy_of(planner->chosen[i], IN_RAM)))
            choice->in_ram |= (uint8_t)(1U << i);
        else if (tiers & ON_SSD && copies_include(copies, copy_of(planner->chosen[i], ON_SSD)))
            choice->on_ssd |= (uint8_t)(1U << i);
    }
}

static void add_spares(struct planner *planner, struct plan_choice *choice)
{
    struct plan *plan = planner->plan;
    find_named_owners(planner, choice);
    uint32_t named = (uint32_t)__builtin_popcount(choice->in_ram | choice->on_ssd);
    for (uint8_t tier = IN_RAM; tier <= ON_SSD; tier++) {
        struct copies copies = copies_in(planner->facts->copies[choice->first], tier);
        uint64_t salt = ~planner->facts->salt + choice->first;
        uint32_t start = random_below(&salt, copies.count);
        uint32_t tries = planner->question->tiers & tier ? MIN(copies.count, RIVALS_PER_CHOICE) : 0;
        for (uint32_t i = 0; i < tries; i++) {
            if (named >= OWNERS_PER_KEY || plan->owner_count == PLAN_OWNERS)
                return;
            uint16_t owner = copy_owner(copies.at[(start + i) % copies.count]);
            uint32_t before = plan->owner_count;
            named += is_usable(planner, owner) && enlist(planner, owner) == before;
        }
    }
}

/* Spares are sought from the end, since whoever holds a prefix's tail mostly has its head too. */
static void add_choices(struct planner *planner)
{
    struct plan *plan = planner->plan;
    uint32_t leg_owners = plan->owner_count, runs = 0;
    for (uint32_t first = 0, end; first < plan->key_count; first = end) {
        for (end = first + 1; end < plan->key_count && is_like_previous(planner, end);)
            end++;
        if (!(planner->question->held[first] & IN_RAM) && planner->facts->copies[first].count > 0)
            plan->choices[runs++] = (struct plan_choice){(uint16_t)first, (uint16_t)(end - first)};
    }
    for (uint32_t i = runs; i > 0 && plan->owner_count < PLAN_OWNERS; i--)
        add_spares(planner, &plan->choices[i - 1]);
    plan->choice_count = 0;
    for (uint32_t i = 0; i < runs; i++) {
        struct plan_choice choice = plan->choices[i];
        struct plan_choice *last =
            plan->choice_count ? &plan->choices[plan->choice_count - 1] : NULL;
        find_named_owners(planner, &choice);
        if (last && last->in_ram == choice.in_ram && last->on_ssd == choice.on_ssd &&
            last->first + last->count == choice.first)
            last->count += choice.count;
        else if (choice.in_ram | choice.on_ssd)
            plan->choices[plan->choice_count++] = choice;
    }
    plan->spare_count = plan->owner_count - leg_owners;
    plan->owner_count = leg_owners;
}

void planner_run(const struct plan_question *question, const struct plan_facts *facts,
                 struct plan *plan)
{
    struct planner planner; /* large, so only what is used is cleared */
    planner.question = question;
    planner.facts = facts;
    planner.plan = plan;
    memset(planner.chosen, 0, sizeof planner.chosen);
    memset(planner.tiers, NO_PEER, facts->key_count);
    memset(planner.standings, UNKNOWN, facts->owner_count);
    plan->owner_count = plan->leg_count = 0;
    settle_tiers(&planner, 0);
    for (uint32_t key = 0, end; key < plan->key_count; key = end) {
        end = key + 1;
        if (planner.tiers[key] == NO_PEER)
            continue;
        bool had_room = plan->owner_count < PLAN_OWNERS;
        uint16_t owner = (uint16_t)choose_owner(&planner, key, &end);
        end = end_at_change_of_tier(&planner, key, end);
        add_legs(&planner, enlist(&planner, owner), key, end);
        if (had_room && plan->owner_count == PLAN_OWNERS)
            settle_tiers(&planner, end);
    }
    add_choices(&planner);
}
