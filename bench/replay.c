/*
 * Replays a trace against real sidecars, which take its requests in turn: look up, load and check
 * the hit, save the rest.
 *
 * With a recompute time it also models an engine, which loads or computes as a connector would. A
 * request's first token then comes after its real probes, reads and load, plus that time for each
 * block that was not loaded, which the request really waits out. Its save keeps it busy after that.
 */
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/json.h"
#include "bench/connector.h"
#include "bench/fleet.h"
#include "bench/trace.h"
#include "sidecar/store/store.h"

#define CLUSTER_HOSTS 4
#define CLUSTER_POOL_BLOCKS 1000
#define CLUSTER_SSD_BLOCKS 2000
#define MAX_ARMS 2
#define REQUESTS_A_TURN 100

/*
 * `owners` has large blocks and little memory. So it plays one conversation in four on a quarter of
 * the cluster's sizes, and cuts the few longest prompts.
 */
#define OWNERS_THINNING 4
#define OWNERS_LONGEST_BLOCKS 100
#define OWNERS_REQUESTS 400
#define OWNERS_CONCURRENCY 8
#define OWNERS_BLOCK_BYTES (2 * MIB)

/* One fleet's replay of the trace. Arms that are compared take turns. */
struct arm {
    const char *name; /* NULL for the only one */
    const char *peer_tiers;
    struct fleet fleet;
    struct connector connectors[MAX_HOSTS];
    json_t *report;
    double *first_token_seconds;
    _Atomic uint64_t asked, declined, hit, hit_by_source[KVR_SOURCES];
    _Atomic int64_t lookup_ns, load_ns, save_ns, busy_ns;
};

struct replay {
    const struct bench_options *options;
    struct trace trace;
    size_t request_count;
    uint32_t thinning; /* one conversation in so many is played; 0 for all */
    struct engine_shape shape;
    uint64_t block_bytes;
    bool flushes; /* after each request, so that the result does not depend on the machine's pace */
    struct arm arms[MAX_ARMS];
    uint32_t arm_count, turn;
    size_t turn_end;
    _Atomic size_t taken, done;
};

/* One request at a time, with the same memory on every host. */
struct player {
    struct replay *replay;
    pthread_t thread;
    struct engine engines[MAX_ARMS][MAX_HOSTS];
    struct bench_key *keys;
    uint32_t *blocks;
};

/* A word of each piece. Filling them would take processors from the sidecars that are being timed.
 */
static void spoil(const struct engine *engine, uint32_t block)
{
    for (uint32_t piece = 0; piece < engine->shape.piece_count; piece++)
        *(uint64_t *)engine_piece(engine, block, piece) = 0;
}

/* Returns how long the load took. */
static int64_t load_and_check(const struct player *player, const struct engine *engine,
                              const uint64_t *ids, const struct kvr_result *hit)
{
    /* Wrong bytes first, or an earlier request could pass the check. */
    for (uint32_t i = 0; i < hit->count; i++) {
        if (player->replay->options->recompute_ns)
            spoil(engine, i);
        else
            engine_fill(engine, i, ~ids[i]);
    }
    int64_t start_ns = clock_now_ns();
    if (hit->count > 0)
        engine_load(engine, hit, player->blocks);
    int64_t load_ns = clock_now_ns() - start_ns;
    for (uint32_t i = 0; i < hit->count; i++) {
        if (!engine_holds(engine, i, ids[i]))
            die("wrong bytes were loaded for hash id %" PRId64, (int64_t)ids[i]);
    }
    kvr_release(engine->client, hit->lease);
    return load_ns;
}

static void play_request(const struct player *player, size_t number, uint32_t host)
{
    struct replay *replay = player->replay;
    struct arm *arm = &replay->arms[replay->turn];
    const struct engine *engine = &player->engines[replay->turn][host];
    const uint64_t *ids = replay->trace.ids + replay->trace.requests[number].first_id;
    uint32_t count = replay->trace.requests[number].id_count;
    int64_t block_ns = (int64_t)replay->options->recompute_ns;
    for (uint32_t i = 0; i < count; i++)
        player->keys[i] = key_of(ids[i]);

    int64_t start_ns = clock_now_ns();
    struct connector *connector = &arm->connectors[host];
    struct kvr_result hit = block_ns ? connector_find(connector, engine, player->keys, count)
                                     : engine_lookup(engine, player->keys, count);
    int64_t lookup_ns = clock_now_ns() - start_ns;
    int64_t load_ns = load_and_check(player, engine, ids, &hit);
    if (hit.count > 0)
        connector_note_load(connector, hit.count, load_ns);
    int64_t first_token_ns = lookup_ns + load_ns + (count - hit.count) * block_ns;
    for (uint32_t i = hit.count; i < count; i++)
        engine_fill(engine, i, ids[i]);
    if (clock_now_ns() < start_ns + first_token_ns)
        clock_sleep(start_ns + first_token_ns - clock_now_ns());
    /* An engine computes for longer than it takes to write out what its save will evict. */
    if (replay->flushes && arm->fleet.plan.writes_on_evict && hit.count < count)
        fleet_settle(&arm->fleet, host);
    int64_t save_start_ns = clock_now_ns();
    if (hit.count < count)
        engine_save(engine, player->keys + hit.count, count - hit.count, player->blocks + hit.count,
                    hit.count > 0);
    int64_t save_ns = clock_now_ns() - save_start_ns;

    arm->save_ns += save_ns;
    arm->busy_ns += first_token_ns + save_ns; /* an engine does not make up or check its bytes */
    arm->declined += hit.found - hit.count;
    arm->lookup_ns += lookup_ns;
    arm->load_ns += load_ns;
    arm->first_token_seconds[number] = clock_seconds(first_token_ns);
    arm->asked += count;
    arm->hit += hit.count;
    for (unsigned source = 0; source < KVR_SOURCES; source++)
        arm->hit_by_source[source] += hit.hit_blocks[source];
}

static double hit_percent(const struct arm *arm)
{
    uint64_t asked = arm->asked;
    return 100.0 * (double)arm->hit / (double)MAX(asked, 1);
}

/* A terminal gets one line that is rewritten; a log gets a line for each tenth. */
static void show_progress(const struct replay *replay, size_t done)
{
    size_t total = replay->request_count * replay->arm_count;
    bool terminal = isatty(STDERR_FILENO);
    size_t steps = terminal ? 200 : 10;
    if (done * steps / total != (done - 1) * steps / total)
        fprintf(stderr, "%zu of %zu requests, %.2f%% hit%c", done, total,
                hit_percent(&replay->arms[replay->turn]), terminal && done < total ? '\r' : '\n');
}

static void *play(void *argument)
{
    const struct player *player = argument;
    struct replay *replay = player->replay;
    const struct fleet *fleet = &replay->arms[replay->turn].fleet;
    for (size_t number; (number = replay->taken++) < replay->turn_end;) {
        uint32_t host = (uint32_t)(number % fleet->plan.hosts);
        play_request(player, number, host);
        if (replay->flushes)
            fleet_settle(fleet, host);
        show_progress(replay, ++replay->done);
    }
    return NULL;
}

static void player_open(struct player *player, struct replay *replay)
{
    uint32_t longest = replay->shape.block_count;
    uint32_t hosts = replay->arms[0].fleet.plan.hosts;
    /* Players that poll would take the processors from the sidecars. */
    int64_t poll_ns = hosts > 1 ? -1 : 0;
    *player = (struct player){
        .replay = replay,
        .engines = {{engine_attach(&replay->arms[0].fleet.sidecars[0], replay->shape, poll_ns)}},
        .keys = must_allocate(longest, sizeof *player->keys),
        .blocks = must_allocate(longest, sizeof *player->blocks),
    };
    for (uint32_t i = 1; i < replay->arm_count * hosts; i++)
        player->engines[i / hosts][i % hosts] =
            engine_attach_to(&replay->arms[i / hosts].fleet.sidecars[i % hosts], replay->shape,
                             player->engines[0][0].memory, poll_ns);
    for (uint32_t i = 0; i < longest; i++)
        player->blocks[i] = i;
}

static void player_close(struct player *player)
{
    for (uint32_t i = 1; i < MAX_ARMS * MAX_HOSTS; i++)
        kvr_close(player->engines[i / MAX_HOSTS][i % MAX_HOSTS].client);
    engine_close(&player->engines[0][0]);
    free(player->keys);
    free(player->blocks);
}

static void play_turn(struct replay *replay, struct player *players)
{
    for (uint64_t i = 0; i < replay->options->concurrency; i++)
        must_start_thread(&players[i].thread, "player", play, &players[i]);
    for (uint64_t i = 0; i < replay->options->concurrency; i++)
        pthread_join(players[i].thread, NULL);
    /* The other arm does not pay for this one's writes. */
    const struct fleet *fleet = &replay->arms[replay->turn].fleet;
    for (uint32_t host = 0; replay->arm_count > 1 && host < fleet->plan.hosts; host++)
        fleet_settle(fleet, host);
}

static void play_all(struct replay *replay)
{
    uint64_t count = replay->options->concurrency;
    size_t length = replay->arm_count > 1 ? REQUESTS_A_TURN : replay->request_count;
    struct player *players = must_allocate(count, sizeof *players);
    for (uint64_t i = 0; i < count; i++)
        player_open(&players[i], replay);
    for (size_t first = 0; first < replay->request_count; first += length) {
        for (uint32_t i = 0; i < replay->arm_count; i++) {
            replay->turn = (uint32_t)((first / length + i) % replay->arm_count);
            replay->taken = first;
            replay->turn_end = MIN(first + length, replay->request_count);
            play_turn(replay, players);
        }
    }
    for (uint64_t i = 0; i < count; i++)
        player_close(&players[i]);
    free(players);
}

static void find_sidecars(struct arm *arm, const struct bench_options *options,
                          uint64_t block_bytes)
{
    struct fleet *fleet = &arm->fleet;
    if (options->blocks && options->pool_bytes)
        die("give --blocks or --pool-size, not both");
    if (options->socket &&
        (options->blocks || options->pool_bytes || options->ssd_blocks || options->hosts > 1))
        die("--blocks, --pool-size, --ssd-blocks and --hosts are for sidecars of the benchmark's "
            "own; leave them out, or leave out --socket and KVRING_SOCKET");
    if (options->socket) { /* KVRING_SOCKET may have been set for something else */
        fprintf(stderr, "The trace is saved into the running sidecar at %s.\n", options->socket);
        fleet->plan.hosts = 1;
        fleet->plan.writes_on_evict = options->write_mode == WRITE_ON_EVICT;
        text_copy(fleet->sidecars[0].socket, sizeof fleet->sidecars[0].socket, options->socket);
        return;
    }
    uint64_t bytes = (options->blocks ? options->blocks : 5000) * round_up(block_bytes, 4096);
    struct fleet_plan plan = {(uint32_t)MAX(options->hosts, 1),
                              options->pool_bytes ? options->pool_bytes : bytes,
                              options->ssd_blocks,
                              block_bytes,
                              arm->peer_tiers,
                              options->write_mode == WRITE_ON_EVICT};
    fleet_start(fleet, plan, options);
}

/* Returns whether it has an SSD. */
static bool report_sizes(json_t *report, const struct server *sidecar, uint64_t block_bytes)
{
    json_t *status = sidecar_ask(sidecar, "status");
    json_t *rings = sidecar_ask(sidecar, "ssd");
    uint64_t stored_bytes = round_up(block_bytes, 4096);
    uint64_t records = 0;
    for (size_t i = 0; i < json_array_size(rings); i++)
        records += json_count(json_array_get(rings, i), "size_bytes") / (stored_bytes + 4096);
    json_put_count(report, "pool_blocks", json_count(status, "pool_bytes") / stored_bytes);
    json_put_count(report, "ssd_records", records);
    json_put_count(report, "block_bytes", block_bytes);
    json_decref(status);
    json_decref(rings);
    return records > 0;
}

static void report_hits(const struct arm *arm, const struct replay *replay)
{
    static const char *const names[KVR_SOURCES] = {"blocks_hit_in_ram", "blocks_hit_on_ssd",
                                                   "blocks_hit_in_peer_ram",
                                                   "blocks_hit_on_peer_ssd"};
    json_put_count(arm->report, "requests", replay->request_count);
    json_put_count(arm->report, "blocks_asked", arm->asked);
    json_put_count(arm->report, "blocks_hit", arm->hit);
    for (unsigned source = 0; source < KVR_SOURCES; source++)
        json_put_count(arm->report, names[source], arm->hit_by_source[source]);
    report_number(arm->report, "hit_percent", hit_percent(arm));
    json_put_count(arm->report, "verified_bytes", arm->hit * replay->block_bytes);
}

/* The throughput is that of players who are all busy, which at the end of a turn they are not. */
static void report_model(const struct arm *arm, const struct replay *replay)
{
    json_t *report = arm->report;
    struct samples samples = {arm->first_token_seconds, replay->request_count};
    json_put_seconds(report, "recompute_a_block_seconds", (int64_t)replay->options->recompute_ns);
    json_put_count(report, "blocks_declined", arm->declined);
    report_number(report, "modelled_first_token_p50_seconds", samples_quantile(&samples, 0.5));
    report_number(report, "modelled_first_token_p95_seconds", samples_quantile(&samples, 0.95));
    report_number(report, "modelled_requests_a_second",
                  (double)(replay->request_count * replay->options->concurrency) /
                      clock_seconds(arm->busy_ns));
}

static void arm_open(struct arm *arm, struct replay *replay, json_t *report)
{
    arm->report = arm->name ? json_object() : report;
    if (arm->name)
        json_object_set_new(report, arm->name, arm->report);
    arm->first_token_seconds = must_allocate(replay->request_count, sizeof(double));
    for (uint32_t host = 0; host < MAX_HOSTS; host++)
        arm->connectors[host] =
            (struct connector){(int64_t)replay->options->recompute_ns, PTHREAD_MUTEX_INITIALIZER};
    find_sidecars(arm, replay->options, replay->block_bytes);
    json_put_count(arm->report, "hosts", arm->fleet.plan.hosts);
    bool has_ssd = report_sizes(arm->report, &arm->fleet.sidecars[0], replay->block_bytes);
    replay->flushes = (has_ssd || arm->fleet.plan.hosts > 1) && !replay->options->recompute_ns;
}

static void arm_close(struct arm *arm, const struct replay *replay)
{
    report_hits(arm, replay);
    if (replay->options->recompute_ns)
        report_model(arm, replay);
    json_put_seconds(arm->report, "in_lookups_seconds", arm->lookup_ns);
    json_put_seconds(arm->report, "in_loads_seconds", arm->load_ns);
    json_put_seconds(arm->report, "in_saves_seconds", arm->save_ns);
    fleet_stop(&arm->fleet);
    free(arm->first_token_seconds);
}

/* A conversation is known by its second id, since the first is often a preamble that all share. */
static void thin_out(struct trace *trace, uint32_t thinning, uint64_t most)
{
    size_t kept = 0;
    trace->longest = 1;
    for (size_t i = 0; i < trace->request_count && kept < most; i++) {
        struct trace_request request = trace->requests[i];
        if (mix64(request.id_count > 1 ? trace->ids[request.first_id + 1] : i) % thinning != 0)
            continue;
        request.id_count = MIN(request.id_count, OWNERS_LONGEST_BLOCKS);
        trace->requests[kept++] = request;
        trace->longest = MAX(trace->longest, request.id_count);
    }
    if (kept == 0)
        die("the trace is too short: one conversation in %u leaves no request", thinning);
    trace->request_count = kept;
}

static void run(struct replay *replay, json_t *report)
{
    const struct bench_options *options = replay->options;
    must_read_trace(&replay->trace, options);
    if (replay->thinning)
        thin_out(&replay->trace, replay->thinning, options->requests);
    replay->request_count =
        MIN(replay->trace.request_count, options->requests ? options->requests : SIZE_MAX);
    replay->block_bytes = options->block_bytes ? options->block_bytes : 16 * KIB;
    replay->shape = engine_shape_of(replay->trace.longest, replay->block_bytes, options->pieces);
    for (uint32_t i = 0; i < replay->arm_count; i++)
        arm_open(&replay->arms[i], replay, report);
    int64_t start_ns = clock_now_ns();
    play_all(replay);
    int64_t elapsed_ns = clock_now_ns() - start_ns;
    for (uint32_t i = 0; i < replay->arm_count; i++)
        arm_close(&replay->arms[i], replay);
    json_put_seconds(report, "elapsed_seconds", elapsed_ns);
    trace_free(&replay->trace);
}

void bench_replay(const struct bench_options *given, json_t *report)
{
    struct bench_options options = *given;
    options.concurrency = MAX(options.concurrency, 1);
    run(&(struct replay){&options, .arms = {{NULL, options.peer_tiers}}, .arm_count = 1}, report);
}

static void put_ratio(const struct replay *replay, json_t *report, const char *name,
                      const char *figure)
{
    report_number(report, name,
                  json_number_value(json_object_get(replay->arms[1].report, figure)) /
                      json_number_value(json_object_get(replay->arms[0].report, figure)));
}

static void compare_owners(struct bench_options options, uint32_t thinning, json_t *report)
{
    uint32_t divisor = MAX(thinning, 1);
    options.concurrency = MAX(options.concurrency, 1);
    options.hosts = options.hosts ? options.hosts : CLUSTER_HOSTS;
    if (!options.blocks && !options.pool_bytes)
        options.blocks = CLUSTER_POOL_BLOCKS / divisor;
    options.ssd_blocks = options.ssd_blocks ? options.ssd_blocks : CLUSTER_SSD_BLOCKS / divisor;
    struct replay replay = {
        &options,
        .thinning = thinning,
        .arms = {{"with_ram_owners", "ram"}, {"with_ram_and_ssd_owners", "all"}},
        .arm_count = 2,
    };
    run(&replay, report);
    report_number(report, "points_from_ssd_owners",
                  hit_percent(&replay.arms[1]) - hit_percent(&replay.arms[0]));
    if (!options.recompute_ns)
        return;
    put_ratio(&replay, report, "first_token_p50_ratio", "modelled_first_token_p50_seconds");
    put_ratio(&replay, report, "first_token_p95_ratio", "modelled_first_token_p95_seconds");
    put_ratio(&replay, report, "throughput_ratio", "modelled_requests_a_second");
}

void bench_cluster(const struct bench_options *options, json_t *report)
{
    compare_owners(*options, 0, report);
}

void bench_owners(const struct bench_options *given, json_t *report)
{
    static const uint64_t times_ns[] = {5 * MILLISECOND, 20 * MILLISECOND, 40 * MILLISECOND};
    struct bench_options options = *given;
    options.requests = options.requests ? options.requests : OWNERS_REQUESTS;
    options.concurrency = options.concurrency ? options.concurrency : OWNERS_CONCURRENCY;
    options.block_bytes = options.block_bytes ? options.block_bytes : OWNERS_BLOCK_BYTES;
    for (size_t i = 0; i < (given->recompute_ns ? 1 : COUNT_OF(times_ns)); i++) {
        char name[48];
        json_t *part = json_object();
        options.recompute_ns = given->recompute_ns ? given->recompute_ns : times_ns[i];
        snprintf(name, sizeof name, "at_%g_ms_a_block", (double)options.recompute_ns / MILLISECOND);
        json_object_set_new(report, name, part);
        compare_owners(options, OWNERS_THINNING, part);
    }
}
