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
    DEBT_REMOTE_READ,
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
    struct source disk, cluster;
    struct holder holders[4]; /* the disk, and three peers */
    struct cluster_hooks hooks;
    struct tier tier;
    struct member *member;
    struct namespace_id id;
    uint64_t random;
    struct debt debts[MAX_PENDING];
    uint32_t debt_count;
    uint64_t contents[POOL_PAGES];       /* what each page holds */
    uint8_t told[2][CHAINS][CHAIN_KEYS]; /* the directory's RAM bits; 2 while dirty */
    int open_queries, open_remote_reads;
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
    *copy = (struct tier_copy){.pages = pages_of(name->group), .holder = world.holders};
    return name->key.low % 2;
}

static enum tier_room room_to_write(struct tier *tier, const char *tenant)
{
    (void)tenant;
    (void)tier;
    return TIER_READY;
}

static uint32_t read_clock(struct tier *tier)
{
    (void)tier;
    return 1;
}

static bool write_block(struct tier *tier, const struct tier_write *write)
{
    (void)tier;
    if (roll(20) == 0)
        return false;
    struct debt *debt = owe(DEBT_WRITE, NULL);
    *debt = (struct debt){DEBT_WRITE,        NULL,
                          write->block,      write->name.key,
                          write->name.group, .extent_count = write->extent_count};
    memcpy(debt->extents, write->extents, write->extent_count * sizeof *write->extents);
    return true;
}

static void locate_on_disk(struct source *source, struct source_query *query)
{
    (void)source;
    for (uint32_t g = 0; g < query->group_count; g++) {
        for (uint32_t at = query->first_key; at < query->end_key; at++) {
            if (query->keys[at].low % 2)
                query->groups[g].holders[at] = source_query_number(query, world.holders);
        }
    }
    source_located(query);
}

static void read_from_disk(struct source *source, struct read_batch *batch)
{
    (void)source;
    for (uint32_t i = 0; i < batch->count; i++) {
        if (roll(20) == 0)
            source_deliver(batch, i, false);
        else
            owe(DEBT_READ, batch)->block = i;
    }
}

static bool is_reachable(struct source *source)
{
    (void)source;
    return roll(10) > 0;
}

static void locate_at_peers(struct source *source, struct source_query *query)
{
    (void)source;
    world.open_queries += query->holder_count == 0;
    for (uint32_t peer = 1; peer <= 3; peer++)
        source_query_number(query, &world.holders[peer]);
    if (roll(10) > 0)
        owe(DEBT_QUERY, query);
    else
        source_located(query);
}

static void fetch(struct source *source, struct read_batch *batch)
{
    (void)source;
    if (roll(20) > 0)
        owe(DEBT_FETCH, batch);
    else
        source_deliver_leading(batch, 0);
}

static void forget(struct source *source, const struct source_query *query)
{
    (void)source, (void)query;
    world.open_queries--;
}

static void changed(struct cluster_hooks *hooks, const struct block_name *name)
{
    (void)hooks;
    world.told[name->group][name->key.high >> 32][(uint32_t)name->key.high - 1] = 2;
}

static void answered(struct cluster_hooks *hooks, struct remote_read *read)
{
    (void)hooks;
    owe(DEBT_REMOTE_READ, read);
}

static void released(struct cluster_hooks *hooks, struct remote_read *read)
{
    (void)hooks;
    world.open_remote_reads--;
    free(read->segments[0]);
    free(read->segments[1]);
    free(read);
}

/* ---- Paying debts ---- */

static void answer_query(struct source_query *query)
{
    for (uint32_t g = 0; g < query->group_count; g++) {
        for (uint32_t at = 0; at < query->end_key; at++) {
            if (query->groups[g].held[at] != IN_RAM && roll(12) > 0)
                query->groups[g].holders[at] = (uint8_t)(1 + roll(3));
        }
    }
    source_located(query);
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
    source_deliver_leading(batch, batch->delivered);
}

static void end_remote_read(struct remote_read *read)
{
    const struct read_batch *batch = &read->batch;
    for (uint32_t i = 0; i < batch->delivered; i++)
        touch_block(&batch->transfer, i, batch->blocks[i].key.low + batch->blocks[i].group, false);
    store_end_remote_read(world.rig.store, read);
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
    if (debt.kind == DEBT_READ) {
        struct read_batch *batch = debt.thing;
        const struct batch_block *block = &batch->blocks[debt.block];
        touch_block(&batch->transfer, debt.block, succeeds ? block->key.low + block->group : 0,
                    true);
        source_deliver(batch, debt.block, succeeds);
    } else if (debt.kind == DEBT_WRITE) {
        touch(debt.extents, debt.extent_count, debt.key.low + debt.group, false);
        store_write_done(world.rig.store, debt.block, succeeds);
    } else if (debt.kind == DEBT_QUERY) {
        answer_query(debt.thing);
    } else if (debt.kind == DEBT_FETCH) {
        end_fetch(debt.thing);
    } else if (debt.kind == DEBT_REMOTE_READ) {
        end_remote_read(debt.thing);
    } else {
        step_lookup(debt.thing);
    }
}

/* ---- New work ---- */

static void begin_remote_read(void)
{
    struct remote_read *read = calloc(1, sizeof *read);
    uint32_t chain = roll(CHAINS);
    read->tiers = ANY_TIER;
    read->batch.id = world.id;
    read->batch.deadline_ns = world.rig.now_ns + roll(40) * MILLISECOND;
    for (uint32_t g = 0; g < 2; g++) {
        read->segments[g] = calloc(1, sizeof *read->segments[g]);
        read->batch.shapes[g] = (struct block_shape){pages_of(g), read->segments[g]};
    }
    for (uint32_t at = roll(CHAIN_KEYS); at < CHAIN_KEYS; at++)
        read->batch.blocks[read->batch.count++] = (struct batch_block){rig_key(chain, at), roll(2)};
    world.open_remote_reads++;
    store_begin_remote_read(world.rig.store, read);
}

static void begin_something(void)
{
    uint32_t choice = roll(4);
    struct key key = rig_key(roll(CHAINS), roll(CHAIN_KEYS));
    if (choice == 0) {
        begin_remote_read();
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
        save->request.deadline_ns = 0;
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
        struct block_name name = {&world.id, i % 2, rig_key(chain, at)};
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
        .disk = {false, locate_on_disk, read_from_disk, source_mark_cancelled,
                 source_measured_speed},
        .cluster = {true, locate_at_peers, fetch, source_mark_cancelled, source_measured_speed,
                    is_reachable, forget},
        .holders = {{&world.disk}, {&world.cluster}, {&world.cluster}, {&world.cluster}},
        .hooks = {changed, answered, released},
        .tier = {find, room_to_write, write_block, read_clock},
        .random = seed,
    };
    rig_start(&world.rig, POOL_PAGES);
    world.rig.config.sources[0] = &world.disk;
    world.rig.config.sources[1] = &world.cluster;
    world.rig.config.cluster = &world.hooks;
    world.rig.config.tier = &world.tier;
    rig_reopen(&world.rig);
    world.member =
        rig_join(&world.rig, (struct rig_engine){"one", .groups = {{1, 0, 4096}, {1, 2, 8192}}});
    world.id = *store_view_member(world.member).instance.namespace_id;
}

START_TEST(hits_and_remote_reads_are_exact_and_nothing_is_left_whatever_other_hosts_do)
{
    start_world((uint64_t)_i);
    for (unsigned step = 0; step < STEPS || world.debt_count > 0 || world.open_remote_reads > 0;
         step++) {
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
    store_evict_some(world.rig.store, &(uint64_t){0});
    ck_assert_uint_eq(store_stats(world.rig.store).used_bytes, 0);
    store_leave(world.rig.store, world.member);
    ck_assert_uint_eq(store_stats(world.rig.store).namespaces, 0);
    rig_stop(&world.rig);
}
END_TEST

void add_remote_tests(TCase *tests)
{
    tcase_add_loop_test(
        tests, hits_and_remote_reads_are_exact_and_nothing_is_left_whatever_other_hosts_do, 0, 40);
}
