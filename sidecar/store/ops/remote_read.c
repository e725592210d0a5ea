/*
 * Lending blocks to peers. What is only on the SSD is staged into pages that belong to the loan and
 * to no index, and that are free again when it ends. So however much peers read, they displace no
 * more than a fixed part of the common share, at its cold end. Loans wait for that part in turn,
 * and hold nothing meanwhile.
 */
#include "base/clock.h"
#include "sidecar/store/ops/state.h"

#define MAX_STAGED_BYTES (256 * MIB)
#define STAGED_POOL_DIVISOR 8

uint64_t store_staging_bytes(const struct store *store)
{
    return MIN(store->shares[COMMON_SHARE].page_limit * PAGE_BYTES / STAGED_POOL_DIVISOR,
               MAX_STAGED_BYTES);
}

static struct block_name name_at(const struct read_batch *batch, uint32_t i)
{
    return (struct block_name){&batch->id, batch->blocks[i].group, batch->blocks[i].key};
}

/* This host need have no engine of that namespace. If it has one, its own word on sizes counts. */
static void correct_shapes(const struct space *space, struct remote_read *loan)
{
    for (uint32_t g = 0; space && space->geometry && g < space->geometry->group_count; g++) {
        if (loan->segments[g]) {
            *loan->segments[g] = space->geometry->groups[g].segments;
            loan->batch.shapes[g].pages = space->geometry->groups[g].pages;
        }
    }
}

static bool find_on_ssd(const struct store *store, const struct remote_read *loan, uint32_t i,
                        struct tier_copy *copy)
{
    struct block_name name = name_at(&loan->batch, i);
    return loan->tiers & ON_SSD && tier_find_readable(store, &name, copy) &&
           copy->pages == loan->batch.shapes[name.group].pages;
}

/* Notes the leading blocks that are here, and pins none. Returns the bytes that need staging. */
static uint64_t survey(const struct store *store, struct remote_read *loan, bool may_read)
{
    struct read_batch *batch = &loan->batch;
    const struct space *space = space_find(store, &batch->id);
    uint64_t staged_pages = 0;
    struct tier_copy copy;
    correct_shapes(space, loan);
    loan->found = 0;
    for (uint32_t i = 0; i < batch->count; i++) {
        struct batch_block *wanted = &batch->blocks[i];
        uint32_t pages = batch->shapes[wanted->group].pages;
        uint32_t id = block_find_published(store, space, wanted->group, wanted->key);
        wanted->lacking =
            id ? block_pages(store, id) != pages : !find_on_ssd(store, loan, i, &copy);
        if (wanted->lacking || loan->found < i || (!id && !may_read))
            continue;
        loan->slots[loan->found++] = id;
        wanted->tier = id ? IN_RAM : ON_SSD;
        staged_pages += id ? 0 : pages;
    }
    return staged_pages * PAGE_BYTES;
}

static void unstage(struct store *store, uint32_t id)
{
    store->stats.staged_bytes -= block_pages(store, id) * PAGE_BYTES;
    block_free(store, &store->shares[COMMON_SHARE], id);
    store->loans.due_ns = 0;
}

static uint32_t stage(struct store *store, const struct remote_read *loan, uint32_t i)
{
    struct block_name name = name_at(&loan->batch, i);
    struct block_shape shape = loan->batch.shapes[name.group];
    struct tier_copy copy;
    int budget = 0;
    uint32_t id = find_on_ssd(store, loan, i, &copy)
                      ? block_allocate(store, &store->shares[COMMON_SHARE], shape.pages, 0, &budget)
                      : 0;
    if (!id)
        return 0;
    block_set_state(block_at(store, id), BLOCK_STAGED);
    block_at(store, id)->staging = STAGING_READ;
    store->stats.staged_bytes += shape.pages * PAGE_BYTES;
    if (tier_order(store, id, &name, shape.segments, false, &copy))
        return id;
    unstage(store, id);
    return 0;
}

void loan_read_done(struct store *store, uint32_t id, bool succeeded)
{
    block_at(store, id)->staging = succeeded ? STAGING_GOOD : STAGING_FAILED;
    store->loans.due_ns = 0;
}

/* Fetchers evict their copies first, so to the owner a peer's use is as good as its own. */
static void use_for_peer(struct store *store, uint32_t id, uint32_t previous)
{
    block_pin(store, id);
    if (space_of(store, block_at(store, id))->share->reuse)
        policy_note_hit(store, id);
    block_touch(store, id, previous);
}

static void take_blocks(struct store *store, struct remote_read *loan)
{
    uint32_t previous = 0;
    for (uint32_t i = 0; i < loan->found; i++) {
        if (loan->slots[i]) {
            use_for_peer(store, loan->slots[i], previous);
            previous = loan->slots[i];
        }
    }
    for (uint32_t i = 0; i < loan->found; i++) {
        if (!loan->slots[i] && !(loan->slots[i] = stage(store, loan, i)))
            break;
    }
}

static bool has_state(const struct store *store, const struct remote_read *loan, uint32_t i,
                      enum staging staging)
{
    return loan->slots[i] && loan->batch.blocks[i].tier == ON_SSD &&
           block_at(store, loan->slots[i])->staging == staging;
}

static void answer(struct store *store, struct remote_read *loan)
{
    struct read_batch *batch = &loan->batch;
    for (; batch->delivered < loan->found; batch->delivered++) {
        uint32_t i = batch->delivered;
        bool in_ram = batch->blocks[i].tier == IN_RAM;
        if ((!in_ram && !has_state(store, loan, i, STAGING_GOOD)) ||
            !block_add_to_transfer(store, loan->slots[i], (struct transfer_block){0},
                                   &batch->transfer))
            break;
        ++*(in_ram ? &store->stats.lent_ram_blocks : &store->stats.lent_ssd_blocks);
    }
    loan->answered = true;
    store->config.remote->lent(store->config.remote, loan);
}

static void settle(struct store *store, struct remote_read *loan)
{
    for (uint32_t i = 0; i < loan->found; i++) {
        if (loan->batch.blocks[i].tier == IN_RAM)
            block_unpin(store, loan->slots[i]);
        else if (loan->slots[i])
            unstage(store, loan->slots[i]);
    }
    transfer_free(&loan->batch.transfer);
    store->stats.loans--;
    store->config.remote->settled(store->config.remote, loan);
}

/* At its deadline a loan is answered with what is ready, but only the end of a read frees pages. */
static void follow_reads(struct store *store, struct remote_read *loan)
{
    while (loan->checked < loan->found && !has_state(store, loan, loan->checked, STAGING_READ))
        loan->checked++;
    if (loan->checked == loan->found) {
        TAILQ_REMOVE(&store->loans.reading, loan, link);
        loan->reading = false;
    }
    if (loan->ended && !loan->reading)
        settle(store, loan);
    else if (!loan->answered && (!loan->reading || store->now_ns >= loan->batch.deadline_ns))
        answer(store, loan);
    else if (!loan->answered)
        store->loans.due_ns = MIN(store->loans.due_ns, loan->batch.deadline_ns);
}

/* A batch larger than the whole part goes alone. */
static bool may_stage(const struct store *store, uint64_t bytes)
{
    uint64_t staged = store->stats.staged_bytes;
    return staged == 0 || staged + bytes <= store_staging_bytes(store);
}

static void start(struct store *store, struct remote_read *loan)
{
    take_blocks(store, loan);
    loan->reading = true;
    TAILQ_INSERT_TAIL(&store->loans.reading, loan, link);
    follow_reads(store, loan);
}

void store_begin_remote_read(struct store *store, struct remote_read *loan)
{
    store->stats.loans++;
    uint64_t bytes = survey(store, loan, true);
    if (bytes == 0 || (TAILQ_EMPTY(&store->loans.waiting) && may_stage(store, bytes))) {
        start(store, loan);
    } else {
        TAILQ_INSERT_TAIL(&store->loans.waiting, loan, link);
        store->loans.due_ns = MIN(store->loans.due_ns, loan->batch.deadline_ns);
    }
}

void store_end_remote_read(struct store *store, struct remote_read *loan)
{
    loan->ended = true;
    if (!loan->reading)
        settle(store, loan);
}

static void follow_waiting(struct store *store, struct remote_read *loan)
{
    bool late = store->now_ns >= loan->batch.deadline_ns;
    if (late || loan == TAILQ_FIRST(&store->loans.waiting)) {
        uint64_t bytes = survey(store, loan, !late);
        if (bytes == 0 || may_stage(store, bytes)) {
            TAILQ_REMOVE(&store->loans.waiting, loan, link);
            start(store, loan);
            return;
        }
    }
    store->loans.due_ns = MIN(store->loans.due_ns, loan->batch.deadline_ns);
}

int64_t loans_advance(struct store *store)
{
    struct loans *loans = &store->loans;
    if (store->now_ns < loans->due_ns)
        return loans->due_ns;
    loans->due_ns = NEVER;
    for (struct remote_read *loan = TAILQ_FIRST(&loans->reading), *next; loan; loan = next) {
        next = TAILQ_NEXT(loan, link);
        follow_reads(store, loan);
    }
    for (struct remote_read *loan = TAILQ_FIRST(&loans->waiting), *next; loan; loan = next) {
        next = TAILQ_NEXT(loan, link);
        follow_waiting(store, loan);
    }
    return loans->due_ns;
}
