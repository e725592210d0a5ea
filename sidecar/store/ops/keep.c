#include "sidecar/store/ops/keep.h"

#include <stdlib.h>

#include "sidecar/store/ops/lifecycle.h"

#define KEEP_BUCKETS 4096
#define MARKS_PER_CHUNK 4096
/* A tenant's keeps list at most so many blocks, and one more for each page of its budget. */
#define MIN_LISTED_BLOCKS (1U << 18)
#define KEEP_COST 8
#define BLOCK_COST 2
/* Between laps, so that they take under a hundredth of the thread's time. */
#define MIN_LAP_PAUSE_NS (10 * MILLISECOND)
#define MIN_AUDIT_PAUSE_NS (500 * MILLISECOND)
#define PAUSE_NS_AN_ITEM (4 * MICROSECOND)

/* One for each slot of the table. */
struct mark {
    uint32_t holders;
    uint32_t generation; /* it grows when the block is let go, so that its holders need no search */
};

struct held_block {
    uint32_t id, generation;
};

struct keep {
    struct keep_name name;
    struct account *account;
    LIST_ENTRY(keep) by_name;
    TAILQ_ENTRY(keep) link; /* among the granted ones, or its account's ended ones */
    int64_t expires_ns;
    uint64_t pages;
    uint32_t count, capacity;
    struct held_block blocks[];
};

/* A tenant's. */
struct account {
    uint64_t pages, budget_pages;
    uint64_t listed_blocks; /* like `keep_count`, with the keeps that are not granted */
    uint32_t keep_count, rolling_count;
    TAILQ_HEAD(, keep) ended;
    LIST_HEAD(keep_bucket, keep) by_name[KEEP_BUCKETS];
};

struct keeps {
    struct account *accounts[MAX_TENANTS];
    TAILQ_HEAD(, keep) granted;
    uint64_t bytes;

    /* A lap ends the keeps that have expired. Some laps also audit every block. */
    struct keep *lap_at; /* NULL between laps */
    uint32_t lap_block;
    bool is_audit, is_cutting;
    uint64_t audited_blocks;
    int64_t first_expiry_ns, lap_allowed_ns, audit_due_ns;

    uint32_t chunk_count;
    struct mark *chunks[];
};

/* ---- Blocks ---- */

/* NULL if no block near it was ever kept. */
static struct mark *mark_of(const struct keeps *keeps, uint32_t id)
{
    struct mark *chunk = keeps ? keeps->chunks[id / MARKS_PER_CHUNK] : NULL;
    return chunk ? &chunk[id % MARKS_PER_CHUNK] : NULL;
}

bool block_is_kept(const struct store *store, uint32_t id)
{
    const struct mark *mark = mark_of(store->keeps, id);
    return mark && mark->holders;
}

void keep_let_go(struct store *store, uint32_t id)
{
    if (!block_is_kept(store, id))
        return;
    struct blocks *blocks = &store->blocks;
    struct mark *mark = mark_of(store->keeps, id);
    uint32_t pages = block_pages(blocks, id);
    *mark = (struct mark){.generation = mark->generation + 1};
    store->keeps->accounts[space_of(blocks, block_at(blocks, id))->tenant - blocks->tenants]
        ->pages -= pages;
    store->stats.kept_blocks--;
    store->stats.kept_bytes -= pages * PAGE_BYTES;
    block_unpin(store, id);
}

static bool is_held(const struct keeps *keeps, struct held_block held)
{
    return mark_of(keeps, held.id)->generation == held.generation;
}

/* A block is not evicted before its children, so a kept one would hold its ancestors for free. */
static void leave_unkept_parent(struct store *store, uint32_t id)
{
    uint32_t parent = block_at(&store->blocks, id)->parent;
    if (parent && !block_is_kept(store, parent))
        block_leave_parent(store, id);
}

bool keep_add(struct store *store, struct keep *keep, uint32_t id)
{
    struct keeps *keeps = store->keeps;
    struct mark **chunk = &keeps->chunks[id / MARKS_PER_CHUNK];
    if (!*chunk && (*chunk = calloc(MARKS_PER_CHUNK, sizeof **chunk)))
        keeps->bytes += MARKS_PER_CHUNK * sizeof **chunk;
    struct mark *mark = mark_of(keeps, id);
    uint32_t pages = block_pages(&store->blocks, id);
    INVARIANT(keep->count < keep->capacity, "a keep got more blocks than it had room for");
    if (!mark || (!mark->holders && keep->account->pages + pages > keep->account->budget_pages))
        return false;
    if (mark->holders++ == 0) {
        block_pin(&store->blocks, id);
        leave_unkept_parent(store, id);
        keep->account->pages += pages;
        store->stats.kept_blocks++;
        store->stats.kept_bytes += pages * PAGE_BYTES;
    }
    keep->blocks[keep->count++] = (struct held_block){id, mark->generation};
    keep->pages += pages;
    return true;
}

/* The tail goes first. True once only so many blocks are left. */
static bool shorten(struct store *store, struct keep *keep, uint32_t count, int *budget)
{
    for (; keep->count > count; *budget -= BLOCK_COST) {
        if (*budget <= 0)
            return false;
        struct held_block held = keep->blocks[--keep->count];
        struct mark *mark = mark_of(store->keeps, held.id);
        if (is_held(store->keeps, held) && mark->holders > 1)
            mark->holders--;
        else if (is_held(store->keeps, held))
            keep_let_go(store, held.id);
    }
    return true;
}

/* ---- Keeps ---- */

static struct account *account_of(const struct store *store, uint32_t tenant)
{
    return store->keeps ? store->keeps->accounts[tenant] : NULL;
}

/* Nothing is allocated until a tenant keeps something. */
static struct account *open_account(struct store *store, uint32_t tenant)
{
    if (!store->keeps) {
        uint32_t chunk_count = store->blocks.table.slot_limit / MARKS_PER_CHUNK + 1;
        size_t bytes = sizeof *store->keeps + chunk_count * sizeof(struct mark *);
        if (!(store->keeps = calloc(1, bytes)))
            return NULL;
        store->keeps->chunk_count = chunk_count;
        store->keeps->bytes = bytes;
        store->keeps->first_expiry_ns = NEVER;
        TAILQ_INIT(&store->keeps->granted);
    }
    struct account **account = &store->keeps->accounts[tenant];
    if (!*account && (*account = calloc(1, sizeof **account))) {
        (*account)->budget_pages = store->config.tenants[tenant].keep_pages;
        TAILQ_INIT(&(*account)->ended);
        store->keeps->bytes += sizeof **account;
    }
    return *account;
}

struct keep_room keep_room(const struct store *store, uint32_t tenant)
{
    const struct account *account = account_of(store, tenant);
    uint64_t pages = store->config.tenants[tenant].keep_pages;
    struct keep_room room = {pages, MIN_LISTED_BLOCKS + pages};
    if (account) {
        room.new_pages -= account->pages;
        room.blocks = account->keep_count < MAX_KEEPS ? room.blocks - account->listed_blocks : 0;
    }
    return room;
}

static size_t keep_bytes(uint32_t block_count)
{
    return sizeof(struct keep) + block_count * sizeof(struct held_block);
}

struct keep *keep_begin(struct store *store, uint32_t tenant, const struct keep_name *name,
                        uint32_t block_count)
{
    struct account *account = open_account(store, tenant);
    struct keep *keep = account && block_count <= keep_room(store, tenant).blocks
                            ? malloc(keep_bytes(block_count))
                            : NULL;
    if (!keep)
        return NULL;
    *keep = (struct keep){*name, account, .capacity = block_count};
    account->keep_count++;
    account->listed_blocks += block_count;
    store->keeps->bytes += keep_bytes(block_count);
    return keep;
}

static struct keep_bucket *bucket_of(const struct store *store, struct account *account,
                                     const struct keep_name *name)
{
    uint64_t id;
    memcpy(&id, name->id.bytes, sizeof id);
    uint64_t hash = mix64(key_hash(name->last, 0, store->blocks.index.seed) ^ id);
    return &account->by_name[hash % KEEP_BUCKETS];
}

static void move_lap_on(struct keeps *keeps)
{
    keeps->lap_at = TAILQ_NEXT(keeps->lap_at, link);
    keeps->lap_block = 0;
    keeps->is_cutting = false;
}

void keep_abandon(struct keep *keep)
{
    TAILQ_INSERT_TAIL(&keep->account->ended, keep, link);
}

static void end(struct store *store, struct keep *keep)
{
    if (store->keeps->lap_at == keep)
        move_lap_on(store->keeps);
    LIST_REMOVE(keep, by_name);
    TAILQ_REMOVE(&store->keeps->granted, keep, link);
    keep->account->rolling_count -= keep->name.is_rolling;
    store->stats.keeps--;
    keep_abandon(keep);
}

static uint64_t end_named(struct store *store, struct account *account,
                          const struct keep_name *name)
{
    struct keep *keep;
    LIST_FOREACH (keep, bucket_of(store, account, name), by_name) {
        if (key_equal(keep->name.last, name->last) && keep->name.is_rolling == name->is_rolling &&
            namespace_id_equal(&keep->name.id, &name->id)) {
            end(store, keep);
            return keep->pages;
        }
    }
    return 0;
}

uint64_t keep_end(struct store *store, uint32_t tenant, const struct keep_name *name)
{
    struct account *account = account_of(store, tenant);
    return account ? end_named(store, account, name) : 0;
}

bool keeps_may_be_rolling(const struct store *store, uint32_t tenant)
{
    const struct account *account = account_of(store, tenant);
    return account && account->rolling_count;
}

void keep_grant(struct store *store, struct keep *keep, int64_t duration_ns)
{
    struct keeps *keeps = store->keeps;
    end_named(store, keep->account, &keep->name); /* another client may have asked meanwhile */
    keep->expires_ns = clock_after(store->now_ns, MIN(duration_ns, MAX_KEEP_NS));
    keeps->first_expiry_ns = MIN(keeps->first_expiry_ns, keep->expires_ns);
    struct keep_bucket *bucket = bucket_of(store, keep->account, &keep->name);
    LIST_INSERT_HEAD(bucket, keep, by_name);
    TAILQ_INSERT_HEAD(&keeps->granted, keep, link); /* behind the lap, which must end */
    keep->account->rolling_count += keep->name.is_rolling;
    store->stats.keeps++;
}

bool keeps_release(struct store *store, uint32_t tenant, int *budget)
{
    struct account *account = account_of(store, tenant);
    if (!account)
        return true;
    for (struct keep *keep = TAILQ_FIRST(&account->ended), *next; keep; keep = next) {
        if (*budget <= 0 || !shorten(store, keep, 0, budget))
            return false;
        next = TAILQ_NEXT(keep, link);
        TAILQ_REMOVE(&account->ended, keep, link);
        account->keep_count--;
        account->listed_blocks -= keep->capacity;
        store->keeps->bytes -= keep_bytes(keep->capacity);
        free(keep);
        *budget -= KEEP_COST;
    }
    return true;
}

static bool release_all(struct store *store, int *budget)
{
    bool is_done = true;
    for (uint32_t tenant = 0; tenant < store->blocks.tenant_count; tenant++)
        is_done &= keeps_release(store, tenant, budget);
    return is_done;
}

bool keeps_clear(struct store *store, int *budget)
{
    for (; store->stats.keeps > 0 && *budget > 0; *budget -= KEEP_COST)
        end(store, TAILQ_FIRST(&store->keeps->granted));
    return release_all(store, budget) && store->stats.keeps == 0;
}

/* ---- Housekeeping ---- */

/*
 * What follows a block that was let go can no longer hit, so it is let go too. A lookup may also
 * have given a kept block a new parent. False if the budget ran out first.
 */
static bool audit(struct store *store, struct keep *keep, int *budget)
{
    struct keeps *keeps = store->keeps;
    for (; !keeps->is_cutting && keeps->lap_block < keep->count; *budget -= BLOCK_COST) {
        if (*budget <= 0)
            return false;
        struct held_block held = keep->blocks[keeps->lap_block];
        keeps->audited_blocks++;
        keeps->is_cutting =
            !is_held(keeps, held) || !block_is_published(block_at(&store->blocks, held.id));
        if (!keeps->is_cutting) {
            leave_unkept_parent(store, held.id);
            keeps->lap_block++;
        }
    }
    return shorten(store, keep, keeps->lap_block, budget);
}

static void go_on_with_lap(struct store *store, int *budget)
{
    struct keeps *keeps = store->keeps;
    for (struct keep *keep; (keep = keeps->lap_at) && *budget > 0; *budget -= BLOCK_COST) {
        bool has_expired = keep->expires_ns <= store->now_ns;
        if (!has_expired && keeps->is_audit && !audit(store, keep, budget))
            return;
        store->stats.expired_keeps += has_expired;
        if (has_expired || keep->count == 0) {
            end(store, keep);
        } else {
            keeps->first_expiry_ns = MIN(keeps->first_expiry_ns, keep->expires_ns);
            move_lap_on(keeps);
        }
    }
    keeps->lap_allowed_ns =
        store->now_ns + MAX(MIN_LAP_PAUSE_NS, (int64_t)store->stats.keeps * PAUSE_NS_AN_ITEM);
    if (keeps->is_audit)
        keeps->audit_due_ns =
            store->now_ns +
            MAX(MIN_AUDIT_PAUSE_NS, (int64_t)keeps->audited_blocks * PAUSE_NS_AN_ITEM);
}

static int64_t lap_due_ns(const struct keeps *keeps)
{
    if (TAILQ_EMPTY(&keeps->granted))
        return NEVER;
    return MAX(keeps->lap_allowed_ns, MIN(keeps->first_expiry_ns, keeps->audit_due_ns));
}

int64_t keeps_expire(struct store *store)
{
    struct keeps *keeps = store->keeps;
    int budget = TICK_BUDGET;
    if (!keeps)
        return NEVER;
    if (!keeps->lap_at && store->now_ns >= lap_due_ns(keeps)) {
        keeps->lap_at = TAILQ_FIRST(&keeps->granted);
        keeps->is_audit = store->now_ns >= keeps->audit_due_ns;
        keeps->audited_blocks = 0;
        keeps->first_expiry_ns = NEVER;
    }
    if (keeps->lap_at)
        go_on_with_lap(store, &budget);
    return !release_all(store, &budget) || keeps->lap_at ? store->now_ns : lap_due_ns(keeps);
}

uint64_t keeps_tenant_pages(const struct store *store, uint32_t tenant)
{
    const struct account *account = account_of(store, tenant);
    return account ? account->pages : 0;
}

uint64_t keeps_bytes(const struct store *store)
{
    return store->keeps ? store->keeps->bytes : 0;
}

void keeps_free(struct store *store)
{
    if (!store->keeps)
        return;
    while (!keeps_clear(store, &(int){TICK_BUDGET}))
        continue;
    for (uint32_t i = 0; i < MAX_TENANTS; i++)
        free(store->keeps->accounts[i]);
    for (uint32_t i = 0; i < store->keeps->chunk_count; i++)
        free(store->keeps->chunks[i]);
    free(store->keeps);
    store->keeps = NULL;
}
