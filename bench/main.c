#include <stdlib.h>

#include "base/options.h"
#include "base/show.h"
#include "bench/fleet.h"
#include "bench/many_peers.h"
#include "sidecar/store/store.h"

#define BENCHMARK_NAMES                                                                            \
    "ipc|copy|lookup|replay|ssd|restart|gpu|peer|cluster|meta|size|index|crowd|bystander|absent|"  \
    "snapshot|subscribed|many-peers|owners"

#ifndef KVRING_CUDA
void bench_gpu(const struct bench_options *options, json_t *report)
{
    (void)options, (void)report;
    die("this build has no cuda.h");
}
#endif

int main(int argc, char **argv)
{
    static benchmark *const benchmarks[] = {
        bench_ipc,      bench_copy,       bench_lookup,     bench_replay,    bench_ssd,
        bench_restart,  bench_gpu,        bench_peer,       bench_cluster,   bench_meta,
        bench_size,     bench_index,      bench_crowd,      bench_bystander, bench_absent,
        bench_snapshot, bench_subscribed, bench_many_peers, bench_owners};
    struct bench_options chosen = {0};
    bool as_json = false;
    const struct option_spec options[] = {
        {"json", OPTION_SWITCH, &as_json, NULL, "off", "Print JSON."},
        {"rounds", OPTION_COUNT, &chosen.rounds, "N", "9",
         "How often a measure and its baseline take turns.", 1, 10000},
        {"blocks", OPTION_COUNT, &chosen.blocks, "N", NULL,
         "Blocks in the pool, or to move. Default: 1GiB of them for copy, crowd and ssd, "
         "2GiB for subscribed, 512MiB for peer, 4 for many-peers, 5000 for replay, 1000 for "
         "cluster, 128 for gpu, "
         "10000000 for meta, "
         "else 1000000.",
         1, UINT32_MAX / 4},
        {"block-size", OPTION_SIZE, &chosen.block_bytes, "SIZE", NULL,
         "Default: 2MiB for copy, crowd, bystander, peer and many-peers, 16KiB for replay and "
         "cluster, 2MiB "
         "and 64KiB for "
         "ssd, 256KiB for subscribed, and for size what was recorded or else 128KiB a token.",
         8, GIB},
        {"pieces", OPTION_COUNT, &chosen.pieces, "N", "64", "Scattered pieces in a block.", 1,
         4096},
        {"checksums", OPTION_SWITCH, &chosen.checksums, NULL, "off",
         "copy: a pool file in /dev/shm, which has checksums, beside a pool without."},
        {"trace", OPTION_TEXT, &chosen.trace, "FILE", NULL,
         "replay, cluster, owners, size: a recording of ipcctl, or JSON lines with input_length "
         "and "
         "hash_ids. It may be compressed, and - is the standard input."},
        {"tokens-per-block", OPTION_COUNT, &chosen.tokens_per_block, "N", "512",
         "Tokens for each of the trace's hash_ids.", 1},
        {"pool-size", OPTION_SIZE, &chosen.pool_bytes, "SIZE", NULL,
         "replay: in place of --blocks. bystander: the pool of the SSD hit, by default 1GiB. "
         "subscribed: by default 256MiB.",
         4096},
        {"ssd-blocks", OPTION_COUNT, &chosen.ssd_blocks, "N", NULL,
         "replay: add an SSD ring for this many records, and let it catch up after each request.",
         1, UINT32_MAX},
        {"ssd-dir", OPTION_TEXT, &chosen.ssd_dir, "DIR", "/var/tmp",
         "ssd, replay, bystander, absent, peer: where to make a temporary folder for the ring."},
        {"hosts", OPTION_COUNT, &chosen.hosts, "N", NULL,
         "replay, cluster: sidecars that take the requests in turn. Default: 1, and 4 for cluster.",
         1, MAX_HOSTS},
        {"clients", OPTION_COUNT, &chosen.clients, "N", "1000",
         "bystander: the idle clients. many-peers: the peers.", 1, 1000},
        {"peer-tiers", OPTION_TEXT, &chosen.peer_tiers, "TIERS", "all",
         "replay: passed to kvringd."},
        {"requests", OPTION_COUNT, &chosen.requests, "N", NULL,
         "replay, cluster, owners: only the first so many. Default: all, and 400 for owners.", 1},
        {"concurrency", OPTION_COUNT, &chosen.concurrency, "N", NULL,
         "replay, cluster, owners: requests under way at once. Default: 1, and 8 for owners.", 1,
         256},
        {"recompute-time", OPTION_DURATION, &chosen.recompute_ns, "TIME", "0",
         "replay, cluster: model an engine that takes so long to compute a block, and loads only "
         "what pays. owners: this time alone.",
         0, SECOND},
        {"eviction", OPTION_CHOICE, &chosen.eviction, EVICTION_NAMES, DEFAULT_EVICTION,
         "replay, cluster, size, index: as for kvringd."},
        {"ssd-write", OPTION_CHOICE, &chosen.write_mode, WRITE_MODE_NAMES, "auto",
         "size: as for kvringd with a pool file. replay, cluster: on-evict gives each sidecar "
         "one."},
        {"pool-sizes", OPTION_LIST, &chosen.pool_sizes, "SIZE,...", NULL,
         "size: the sizes of RAM. Default: seven that suit the trace."},
        {"ssd-sizes", OPTION_LIST, &chosen.ssd_sizes, "SIZE,...", NULL,
         "size: the sizes of SSD, with 0 for none. Default: four that suit the trace."},
        {"plot", OPTION_TEXT, &chosen.plot, "FILE", NULL, "size: also write a plot, as SVG."},
        {"socket", OPTION_TEXT, &chosen.socket, "PATH", NULL,
         "replay: use this running sidecar, and start none."},
        {0},
    };
    const struct program program = {
        .name = "kvring-bench",
        .usage =
            "BENCHMARK [OPTION]...\nMeasures a sidecar that it starts itself.\n\nBenchmarks:\n"
            "  ipc       an empty round trip, beside a Unix socket and a futex\n"
            "  copy      save and load, beside memcpy and bare streaming stores\n"
            "  lookup    1,024 keys among a million, beside Redis; bookkeeping a block\n"
            "  index     lookups in the store alone, among a million keys and among ten million\n"
            "  crowd     64 clients beside one, and a small load beside a bulk copy\n"
            "  bystander a small hit's p99 beside a drop, idle clients and a huge SSD hit\n"
            "  absent    a key that is nowhere, with a million SSD records and with none\n"
            "  snapshot  a small hit's p99 beside a subscriber's snapshot of a million blocks\n"
            "  subscribed\n"
            "            saves with a live subscriber and with a frozen one, beside none\n"
            "  size      the hit ratio of a trace against the sizes of RAM and SSD, in seconds\n"
            "  replay    the hit ratio of a trace, with every loaded byte checked\n"
            "  ssd       reads and writes of the SSD ring, beside fio; its index a block\n"
            "  restart   from SIGKILL to the next hit, with a million blocks in a pool file\n"
            "  gpu       driver calls for a load; on a GPU, each method, and what auto chooses\n"
            "  peer      a fetch from another sidecar's RAM and SSD, beside a socket and bare TLS\n"
            "  many-peers\n"
            "            threads and memory with 1,000 connected peers, beside those with 2\n"
            "  cluster   a replay on several sidecars, without and with SSD owners\n"
            "  owners    first-token time with SSD owners and without, at 5, 20 and 40 ms a block\n"
            "  meta      kvring-meta and Redis as the directory, with --blocks entries",
        .options = options,
        .max_words = 1,
    };
    if (options_parse(&program, argc, argv) == 0)
        options_refuse(&program, "give a benchmark: %s. See --help", BENCHMARK_NAMES);
    json_t *report = json_object();
    benchmarks[options_choose(&program, "the benchmark", argv[0], BENCHMARK_NAMES)](&chosen,
                                                                                    report);
    if (as_json)
        show_json(report);
    else
        show_fields(report);
    json_decref(report);
    return EXIT_SUCCESS;
}
