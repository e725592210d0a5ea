#include "sidecar/store/ops/lease.h"

#include <stdlib.h>

#include "base/clock.h"
#include "sidecar/store/ops/lifecycle.h"

#define UNPINS_PER_STEP 4096
#define RELEASE_COST 16

struct lease *lease_create(struct member *member, uint32_t key_count)
{
    const struct geometry *geometry = member->instance->space->geometry;
    uint64_t capacity = 0;
    for (uint32_t g = 0; g < geometry->group_count; g++)
        capacity += key_count / geometry->groups[g].span;
    if (member->lease_count >= MAX_LEASES_PER_MEMBER ||
        member->leased_blocks + capacity > MAX_LEASED_BLOCKS_PER_MEMBER)
        return NULL;

    size_t head_bytes = sizeof(struct lease) + geometry->group_count * sizeof(struct lease_group);
    struct lease *lease = malloc(head_bytes + capacity * sizeof(uint32_t));
    if (!lease)
        return NULL;
    *lease = (struct lease){
        .key_count = key_count,
        .capacity = (uint32_t)capacity,
        .drops = member->instance->space->drops,
        .group_count = geometry->group_count,
    };
    uint32_t *blocks = (uint32_t *)&lease->groups[lease->group_count];
    for (uint32_t g = 0; g < lease->group_count; g++) {
        lease->groups[g] = (struct lease_group){.blocks = blocks};
        blocks += key_count / geometry->groups[g].span;
    }
    return lease;
}

static void start_lifetime(struct store *store, struct lease *lease)
{
    lease->expires_ns = clock_after(store->now_ns, store->config.lease_timeout_ns);
    TAILQ_INSERT_TAIL(&store->leases_by_age, lease, by_age);
}

void lease_grant(struct store *store, struct lease *lease, struct member *member)
{
    lease->number = ++store->last_lease;
    lease->owner = member;
    LIST_INSERT_HEAD(&store->leases_by_number[lease->number % LEASE_BUCKETS], lease, by_number);
    LIST_INSERT_HEAD(&member->leases, lease, by_owner);
    start_lifetime(store, lease);
    member->lease_count++;
    member->leased_blocks += lease->capacity;
    store->stats.leases++;
}

static struct lease *find(const struct store *store, uint64_t number)
{
    struct lease *lease;
    LIST_FOREACH (lease, &store->leases_by_number[number % LEASE_BUCKETS], by_number) {
        if (lease->number == number)
            break;
    }
    return lease;
}

/* True once no pin is left. */
static bool unpin_some(struct store *store, struct lease *lease, int *budget)
{
    for (; lease->group_count > 0; lease->group_count--) {
        struct lease_group *group = &lease->groups[lease->group_count - 1];
        for (; group->first < group->end; group->first++, --*budget) {
            if (*budget <= 0)
                return false;
            block_unpin(store, group->blocks[group->first]);
        }
    }
    return true;
}

static void free_if_unused(struct store *store, struct lease *lease, int *budget)
{
    if (lease->owner || lease->loads)
        return;
    if (unpin_some(store, lease, budget))
        free(lease);
    else
        TAILQ_INSERT_TAIL(&store->unpinning, lease, by_age);
}

void lease_release(struct store *store, struct lease *lease, int *budget)
{
    LIST_REMOVE(lease, by_number);
    LIST_REMOVE(lease, by_owner);
    TAILQ_REMOVE(&store->leases_by_age, lease, by_age);
    lease->owner->lease_count--;
    lease->owner->leased_blocks -= lease->capacity;
    lease->owner = NULL;
    store->stats.leases--;
    *budget -= RELEASE_COST;
    free_if_unused(store, lease, budget);
}

void store_release(struct store *store, struct member *member, uint64_t number)
{
    struct lease *lease = find(store, number);
    if (lease && lease->owner == member)
        lease_release(store, lease, &(int){UNPINS_PER_STEP});
}

struct lease *lease_begin_load(struct store *store, const struct member *member, uint64_t number)
{
    struct lease *lease = find(store, number);
    if (!lease || lease->owner->instance != member->instance)
        return NULL;
    TAILQ_REMOVE(&store->leases_by_age, lease, by_age);
    start_lifetime(store, lease);
    lease->loads++;
    return lease;
}

void lease_end_load(struct store *store, struct lease *lease)
{
    lease->loads--;
    free_if_unused(store, lease, &(int){UNPINS_PER_STEP});
}

int64_t leases_expire(struct store *store)
{
    int budget = UNPINS_PER_STEP;
    struct lease *lease = TAILQ_FIRST(&store->leases_by_age);
    for (struct lease *next; lease && lease->expires_ns <= store->now_ns && budget > 0;
         lease = next) {
        next = TAILQ_NEXT(lease, by_age);
        store->stats.expired_leases++;
        lease_release(store, lease, &budget);
    }
    for (struct lease *ending = TAILQ_FIRST(&store->unpinning), *next; ending; ending = next) {
        next = TAILQ_NEXT(ending, by_age);
        if (!unpin_some(store, ending, &budget))
            return store->now_ns;
        TAILQ_REMOVE(&store->unpinning, ending, by_age);
        free(ending);
    }
    return lease ? lease->expires_ns : NEVER;
}
