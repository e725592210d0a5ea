#include <stdlib.h>

#include "base/options.h"
#include "base/show.h"
#include "bench/fleet.h"
#include "bench/many_peers.h"
#include "sidecar/peer/peer.h"
#include "sidecar/store/store.h"

#ifndef KVRING_CUDA
void bench_gpu(const struct bench_options *options, json_t *report)
{
    (void)options, (void)report;
    die("this build has no cuda.h");
}
#endif

static const struct command_spec benchmarks[] = {
    {"ipc", "an empty round trip, beside a Unix socket and a futex", bench_ipc,
     .heading = "Benchmarks"},
    {"copy", "save and load, beside memcpy and bare streaming stores", bench_copy},
    {"lookup", "1,024 keys among a million, beside Redis; bookkeeping a block", bench_lookup},
    {"index", "lookups in the store alone, among a million keys and among ten million",
     bench_index},
    {"crowd", "64 clients beside one, and a small load beside a bulk copy", bench_crowd},
    {"bystander", "a small hit's p99 beside a drop, idle clients and a huge SSD hit",
     bench_bystander},
    {"absent", "a key that is nowhere, with a million SSD records and with none", bench_absent},
    {"snapshot", "a small hit's p99 beside a subscriber's snapshot of a million blocks",
     bench_snapshot},
    {"subscribed", "saves with a live subscriber and with a frozen one, beside none",
     bench_subscribed},
    {"size", "the hit ratio of a trace against the sizes of RAM and SSD, in seconds", bench_size},
    {"replay", "the hit ratio of a trace, with every loaded byte checked", bench_replay},
    {"ssd", "reads and writes of the SSD ring, beside fio; its index a block", bench_ssd},
    {"restart", "from SIGKILL to the next hit, with a million blocks in a pool file",
     bench_restart},
    {"gpu", "driver calls for a load; on a GPU, each method, and what auto chooses", bench_gpu},
    {"peer", "a fetch from another sidecar's RAM and SSD, beside a socket and bare TLS",
     bench_peer},
    {"many-peers", "threads and memory with 1,000 connected peers, beside those with 2",
     bench_many_peers},
    {"cluster", "a replay on several sidecars, without and with SSD owners", bench_cluster},
    {"owners", "first-token time with SSD owners and without, at 5, 20 and 40 ms a block",
     bench_owners},
    {"meta", "kvring-meta and Redis as the directory, with --blocks entries", bench_meta},
    {0},
};

int main(int argc, char **argv)
{
    struct bench_options chosen = {0};
    bool as_json = false;
    const struct option_spec options[] = {
        {"json", OPTION_SWITCH, &as_json, NULL, "off", "Print JSON."},
        {"rounds", OPTION_COUNT, &chosen.rounds, "N", "9",
         "How often a measure and its baseline take turns.", 1, 10000},
        {"blocks", OPTION_COUNT, &chosen.blocks, "N", NULL,
         "Blocks in the pool, or to move. Default: 1GiB of them for copy, crowd and ssd, 2GiB for "
         "subscribed, 512MiB for peer, 4 for many-peers, 5000 for replay, 1000 for cluster, 128 "
         "for gpu, 10000000 for meta, else 1000000.",
         1, UINT32_MAX / 4},
        {"block-size", OPTION_SIZE, &chosen.block_bytes, "SIZE", NULL,
         "Default: 2MiB for copy, crowd, bystander, peer and many-peers, 16KiB for replay and "
         "cluster, 2MiB and 64KiB for ssd, 256KiB for subscribed, and for size what was recorded "
         "or else 128KiB a token.",
         8, GIB},
        {"pieces", OPTION_COUNT, &chosen.pieces, "N", "64", "Scattered pieces in a block.", 1,
         4096},
        {"checksums", OPTION_SWITCH, &chosen.checksums, NULL, "off",
         "a pool file in /dev/shm, which has checksums, beside a pool without.",
         .commands = "copy"},
        {"trace", OPTION_TEXT, &chosen.trace, "FILE", NULL,
         "a recording of ipcctl, or JSON lines with input_length and hash_ids. It may be "
         "compressed, and - is the standard input.",
         .commands = "replay, cluster, owners, size"},
        {"tokens-per-block", OPTION_COUNT, &chosen.tokens_per_block, "N", "512",
         "tokens for each of the trace's hash_ids.", 1,
         .commands = "replay, cluster, owners, size"},
        {"pool-size", OPTION_SIZE, &chosen.pool_bytes, "SIZE", NULL,
         "the pool, in place of --blocks. Default: 1GiB for bystander's SSD hit, and 256MiB for "
         "subscribed.",
         4096, .commands = "replay, cluster, owners, bystander, subscribed"},
        {"ssd-blocks", OPTION_COUNT, &chosen.ssd_blocks, "N", NULL,
         "an SSD ring for this many records, which catches up after each request.", 1, UINT32_MAX,
         .commands = "replay, cluster, owners"},
        {"ssd-dir", OPTION_TEXT, &chosen.ssd_dir, "DIR", "/var/tmp",
         "where to make a temporary folder for the ring.",
         .commands = "ssd, replay, cluster, owners, bystander, absent, peer"},
        {"hosts", OPTION_COUNT, &chosen.hosts, "N", NULL,
         "sidecars that take the requests in turn. Default: 1 for replay, else 4.", 1, MAX_HOSTS,
         .commands = "replay, cluster, owners"},
        {"clients", OPTION_COUNT, &chosen.clients, "N", "1000", "the idle clients, or the peers.",
         1, 1000, .commands = "bystander, many-peers"},
        {"peer-tiers", OPTION_TEXT, &chosen.peer_tiers, PEER_TIER_NAMES, "all", "as for kvringd.",
         .commands = "replay"},
        {"requests", OPTION_COUNT, &chosen.requests, "N", NULL,
         "only the first so many. Default: all, and 400 for owners.", 1,
         .commands = "replay, cluster, owners"},
        {"concurrency", OPTION_COUNT, &chosen.concurrency, "N", NULL,
         "requests under way at once. Default: 1, and 8 for owners.", 1, 256,
         .commands = "replay, cluster, owners"},
        {"recompute-time", OPTION_DURATION, &chosen.recompute_ns, "TIME", "0",
         "model an engine that takes so long to compute a block, and loads only what pays. owners "
         "then tries this time alone.",
         0, SECOND, .commands = "replay, cluster, owners"},
        {"eviction", OPTION_CHOICE, &chosen.eviction, EVICTION_NAMES, DEFAULT_EVICTION,
         "as for kvringd.", .commands = "replay, cluster, owners, size, index"},
        {"ssd-write", OPTION_CHOICE, &chosen.write_mode, WRITE_MODE_NAMES, "auto",
         "as for kvringd. size assumes a pool file, and for the others on-evict gives each sidecar "
         "one.",
         .commands = "size, replay, cluster, owners"},
        {"pool-sizes", OPTION_LIST, &chosen.pool_sizes, "SIZE,...", NULL,
         "the sizes of RAM. Default: seven that suit the trace.", .commands = "size"},
        {"ssd-sizes", OPTION_LIST, &chosen.ssd_sizes, "SIZE,...", NULL,
         "the sizes of SSD, with 0 for none. Default: four that suit the trace.",
         .commands = "size"},
        {"plot", OPTION_TEXT, &chosen.plot, "FILE", NULL, "also write a plot, as SVG.",
         .commands = "size"},
        {"socket", OPTION_TEXT, &chosen.socket, "PATH", NULL,
         "use this running sidecar, and start none.", .commands = "replay"},
        {0},
    };
    const struct program program = {
        .name = "kvring-bench",
        .usage = "BENCHMARK [OPTION]...\nMeasures a sidecar that it starts itself.",
        .options = options,
        .commands = benchmarks,
        .command_noun = "benchmark",
    };
    unsigned words = options_parse(&program, argc, argv);
    benchmark *run = options_command(&program, words, argv)->action;
    json_t *report = json_object();
    run(&chosen, report);
    if (as_json)
        show_json(report);
    else
        show_fields(report);
    json_decref(report);
    return EXIT_SUCCESS;
}
