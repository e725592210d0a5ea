/* The store against a disk, a directory and peers that answer late, short, wrongly or not at all.
 */
#include <stdlib.h>

#include "tests/unit/store_rig.h"

#define POOL_PAGES 64
#define CHAINS 12
#define CHAIN_KEYS 12
#define MAX_PENDING 1024
#define STEPS 3000

enum debt_kind {
    DEBT_READ,
    DEBT_WRITE,
    DEBT_QUERY,
    DEBT_FETCH,
    DEBT_LOAN,
    DEBT_LOOKUP
};

/* Something that the world has yet to answer, end or step. */
struct debt {
    enum debt_kind kind;
    void *thing;
    uint32_t block;
    struct key key;
    uint32_t group;
    struct extent extents[4];
    uint32_t extent_count;
};

static struct world {
    struct rig rig;
    struct remote remote;
    struct tier tier;
    struct member *member;
    struct namespace_id id;
    uint64_t random;
    struct debt debts[MAX_PENDING];
    uint32_t debt_count;
    uint64_t contents[POOL_PAGES];       /* what each page holds */
    uint8_t told[2][CHAINS][CHAIN_KEYS]; /* the directory's RAM bits; 2 while dirty */
    int open_queries, open_loans;
    uint64_t hits[HIT_SOURCES];
} world;

static uint32_t roll(uint32_t bound)
{
    return random_below(&world.random, bound);
}

static uint32_t pages_of(uint32_t group)
{
    return 1 + group;
}

static struct key key_at(uint64_t chain, uint64_t place)
{
    return (struct key){mix64(chain << 32 | (place + 1)), chain << 32 | (place + 1)};
}

static struct debt *owe(enum debt_kind kind, void *thing)
{
    ck_assert_uint_lt(world.debt_count, MAX_PENDING);
    world.debts[world.debt_count] = (struct debt){kind, thing};
    return &world.debts[world.debt_count++];
}

/* Writes a block's pages, or else checks them. */
static void touch(const struct extent *extents, uint32_t count, uint64_t content, bool writes)
{
    for (const struct extent *at = extents; at < extents + count; at++) {
        for (uint64_t *page = &world.contents[at->page];
             page < &world.contents[at->page] + at->count; page++) {
            if (writes)
                *page = content;
            else if (*page != content)
                ck_abort_msg("a page holds another block's bytes");
        }
    }
}

static void touch_block(const struct transfer *transfer, uint32_t i, uint64_t content, bool writes)
{
    const struct transfer_block *block = &transfer->blocks[i];
    touch(transfer->extents + block->first_extent, block->extent_count, content, writes);
}

/* ---- The world as the store sees it ---- */

static bool find(struct tier *tier, const struct block_name *name, struct tier_copy *copy)
{
    (void)tier;
    *copy = (struct tier_copy){.pages = pages_of(name->group), .readable = true};
    return name->key.low % 2;
}

static enum tier_room room_to_write(struct tier *tier)
{
    (void)tier;
    return TIER_READY;
}

static uint32_t read_clock(struct tier *tier)
{
    (void)tier;
    return 1;
}

static bool submit(struct tier *tier, const struct tier_order *order)
{
    (void)tier;
    if (roll(20) == 0)
        return false;
    struct debt *debt = owe(order->is_write ? DEBT_WRITE : DEBT_READ, NULL);
    *debt = (struct debt){debt->kind,        NULL,
                          order->block,      order->name.key,
                          order->name.group, .extent_count = order->extent_count};
    memcpy(debt->extents, order->extents, order->extent_count * sizeof *order->extents);
    return true;
}

static bool is_reachable(struct remote *remote)
{
    (void)remote;
    return roll(10) > 0;
}

static bool inquire(struct remote *remote, struct source_query *query)
{
    (void)remote;
    world.open_queries += query->owner_count == 0;
    query->owner_count = 3;
    return roll(10) > 0 && owe(DEBT_QUERY, query);
}

static bool fetch(struct remote *remote, struct peer *owner, struct read_batch *batch)
{
    (void)remote, (void)owner;
    return roll(20) > 0 && owe(DEBT_FETCH, batch);
}

static void forget(struct remote *remote, const struct source_query *query)
{
    (void)remote, (void)query;
    world.open_queries--;
}

static void changed(struct remote *remote, const struct block_name *name)
{
    (void)remote;
    world.told[name->group][name->key.high >> 32][(uint32_t)name->key.high - 1] = 2;
}

static void lent(struct remote *remote, struct remote_read *loan)
{
    (void)remote;
    owe(DEBT_LOAN, loan);
}

static void settled(struct remote *remote, struct remote_read *loan)
{
    (void)remote;
    world.open_loans--;
    free(loan->segments[0]);
    free(loan->segments[1]);
    free(loan);
}

/* ---- Paying debts ---- */

static void answer_query(struct source_query *query)
{
    for (uint32_t g = 0; g < query->group_count; g++) {
        for (uint32_t at = 0; at < query->key_count; at++) {
            if (query->groups[g].held[at] != IN_RAM && roll(12) > 0)
                query->groups[g].sources[at] = (uint8_t)(1 + roll(3));
        }
    }
    store_query_done(world.rig.store, query);
}

/* What does not arrive leaves rubbish behind. */
static void end_fetch(struct read_batch *batch)
{
    batch->delivered = roll(5) ? batch->count : roll(batch->count);
    for (uint32_t i = 0; i < batch->count; i++) {
        struct batch_block *block = &batch->blocks[i];
        block->tier = 1 + roll(2);
        block->lacking = i >= batch->delivered && roll(2);
        touch_block(&batch->transfer, i, i < batch->delivered ? block->key.low + block->group : 0,
                    true);
    }
    store_fetch_done(world.rig.store, batch);
}

static void end_loan(struct remote_read *loan)
{
    const struct read_batch *batch = &loan->batch;
    for (uint32_t i = 0; i < batch->delivered; i++)
        touch_block(&batch->transfer, i, batch->blocks[i].key.low + batch->blocks[i].group, false);
    store_end_remote_read(world.rig.store, loan);
}

/* The rig numbers the blocks of all groups from 0 up. */
static void copy(const struct rig_request *request, bool saves)
{
    const struct transfer *transfer = &request->request.transfer;
    for (uint32_t i = 0; i < transfer->block_count; i++) {
        struct key key =
            request->request.keys[transfer->blocks[i].engine_block % request->request.key_count];
        touch_block(transfer, i, key.low + transfer->blocks[i].group, saves);
    }
}

static void step_lookup(struct rig_request *lookup)
{
    if (rig_advance(&world.rig, lookup) == STEP_WAIT) {
        ck_assert_int_lt(world.rig.now_ns, lookup->request.deadline_ns);
        owe(DEBT_LOOKUP, lookup);
        return;
    }
    uint32_t count = lookup->request.count;
    for (unsigned source = 0; source < HIT_SOURCES; source++)
        world.hits[source] += lookup->request.hit_blocks[source];
    if (count > 0) {
        struct rig_request *load =
            rig_request(store_load, world.member, lookup->keys[1].high >> 32, 0, count);
        load->request.lease = lookup->request.lease;
        for (uint32_t at = 0; at + 2 < count; at++)
            load->blocks[count + at] = NO_BLOCK;
        ck_assert_int_eq(rig_advance(&world.rig, load), STEP_COPY);
        copy(load, false);
        rig_finish(&world.rig, load);
    }
    store_release(world.rig.store, world.member, lookup->request.lease);
    rig_free(lookup);
}

static void pay_a_debt(void)
{
    uint32_t at = roll(world.debt_count);
    struct debt debt = world.debts[at];
    bool succeeds = roll(8) > 0;
    world.debts[at] = world.debts[--world.debt_count];
    if (debt.kind == DEBT_READ || debt.kind == DEBT_WRITE) {
        bool reads = debt.kind == DEBT_READ;
        touch(debt.extents, debt.extent_count, succeeds || !reads ? debt.key.low + debt.group : 0,
              reads);
        store_tier_done(world.rig.store, debt.block, !reads, succeeds);
    } else if (debt.kind == DEBT_QUERY) {
        answer_query(debt.thing);
    } else if (debt.kind == DEBT_FETCH) {
        end_fetch(debt.thing);
    } else if (debt.kind == DEBT_LOAN) {
        end_loan(debt.thing);
    } else {
        step_lookup(debt.thing);
    }
}

/* ---- New work ---- */

static void ask_for_a_loan(void)
{
    struct remote_read *loan = calloc(1, sizeof *loan);
    uint32_t chain = roll(CHAINS);
    loan->tiers = ANY_TIER;
    loan->batch.id = world.id;
    loan->batch.deadline_ns = world.rig.now_ns + roll(40) * MILLISECOND;
    for (uint32_t g = 0; g < 2; g++) {
        loan->segments[g] = calloc(1, sizeof *loan->segments[g]);
        loan->batch.shapes[g] = (struct block_shape){pages_of(g), loan->segments[g]};
    }
    for (uint32_t at = roll(CHAIN_KEYS); at < CHAIN_KEYS; at++)
        loan->batch.blocks[loan->batch.count++] = (struct batch_block){key_at(chain, at), roll(2)};
    world.open_loans++;
    store_begin_remote_read(world.rig.store, loan);
}

static void begin_something(void)
{
    uint32_t choice = roll(4);
    struct key key = key_at(roll(CHAINS), roll(CHAIN_KEYS));
    if (choice == 0) {
        ask_for_a_loan();
    } else if (choice == 1) {
        store_hint_reclaimable(world.rig.store, &(struct block_name){&world.id, roll(2), key});
    } else if (choice == 2) {
        struct rig_request *lookup =
            rig_request(store_lookup, world.member, key.high >> 32, 0, (uint32_t)key.high);
        lookup->request.deadline_ns = world.rig.now_ns + roll(200) * MILLISECOND;
        step_lookup(lookup);
    } else {
        struct rig_request *save =
            rig_request(store_save, world.member, key.high >> 32, (uint32_t)key.high - 1, 1);
        if (rig_advance(&world.rig, save) != STEP_COPY) {
            rig_free(save);
            return;
        }
        copy(save, true);
        rig_finish(&world.rig, save);
    }
}

/* A key that was not marked dirty is still as the directory was told. */
static void check_directory(void)
{
    for (uint32_t i = 0; i < 2 * CHAINS * CHAIN_KEYS; i++) {
        uint32_t chain = i / 2 % CHAINS;
        uint32_t at = i / 2 / CHAINS;
        struct block_name name = {&world.id, i % 2, key_at(chain, at)};
        uint8_t *told = &world.told[name.group][chain][at];
        uint8_t in_ram = store_tiers_of(world.rig.store, &name) & IN_RAM;
        if (*told != 2 && *told != in_ram)
            ck_abort_msg("a block came or went unannounced");
        *told = in_ram;
    }
}

static void start_world(uint64_t seed)
{
    world = (struct world){
        .remote = {is_reachable, inquire, fetch, forget, changed, lent, settled},
        .tier = {find, room_to_write, submit, read_clock},
        .random = seed,
    };
    rig_start(&world.rig, POOL_PAGES);
    store_destroy(world.rig.store);
    world.rig.config.remote = &world.remote;
    world.rig.config.tier = &world.tier;
    world.rig.store = store_create(&world.rig.config);
    world.member =
        rig_join(&world.rig, (struct rig_engine){"one", .groups = {{1, 0, 4096}, {1, 2, 8192}}});
    world.id = *store_view_member(world.member).instance.namespace_id;
}

START_TEST(hits_and_loans_are_exact_and_nothing_is_left_whatever_other_hosts_do)
{
    start_world((uint64_t)_i);
    for (unsigned step = 0; step < STEPS || world.debt_count > 0 || world.open_loans > 0; step++) {
        if (step < STEPS && roll(4) == 0)
            begin_something();
        else if (world.debt_count > 0)
            pay_a_debt();
        rig_pass_time(&world.rig, MILLISECOND);
        if (step % 16 == 0)
            check_directory();
        if (store_stats(world.rig.store).staged_bytes > UINT64_C(2) * CHAIN_KEYS * PAGE_BYTES)
            ck_abort_msg("more is staged than the share or one batch");
    }
    struct store_stats stats = store_stats(world.rig.store);
    ck_assert(world.hits[HIT_PEER_RAM] && world.hits[HIT_PEER_SSD] && world.hits[HIT_SSD]);
    ck_assert(stats.lent_ram_blocks && stats.lent_ssd_blocks && stats.reclaim_hints);
    ck_assert_int_eq(world.open_queries, 0);
    store_evict(world.rig.store, POOL_PAGES);
    ck_assert_uint_eq(store_stats(world.rig.store).used_bytes, 0);
    store_leave(world.rig.store, world.member);
    ck_assert_uint_eq(store_stats(world.rig.store).namespaces, 0);
    rig_stop(&world.rig);
}
END_TEST

void add_remote_tests(TCase *tests)
{
    tcase_add_loop_test(tests, hits_and_loans_are_exact_and_nothing_is_left_whatever_other_hosts_do,
                        0, 40);
}
