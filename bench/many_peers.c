/*
 * Threads and memory with many connected peers, beside those with two.
 *
 * Two real sidecars, encrypting as by default. The owner is reached through many ports, and each is
 * listed in the requester's directory as a host of its own, for as long as one fetch takes. So the
 * requester has many owners, and the owner as many requesters.
 */
#include "bench/many_peers.h"

#include <dirent.h>
#include <sodium.h>
#include <stdio.h>
#include <unistd.h>

#include "base/json.h"
#include "bench/engine.h"
#include "bench/forwarder.h"
#include "meta/directory.h"
#include "sidecar/store/blocks/key.h"

#define FEW_PEERS 2
#define DEFAULT_BLOCKS 4 /* of 2 MiB, which is a batch for each stream */

enum side {
    REQUESTER,
    OWNER,
    SIDES,
};

struct many_peers {
    struct secret_file secret;
    struct server metas[SIDES]; /* the owner's own address must not be in the requester's */
    struct server sidecars[SIDES];
    struct engine engines[SIDES];
    struct credentials credentials;
    struct directory_location location;
    struct directory *directory;
    struct bench_key *keys;
    struct directory_update *entries;
    uint32_t count;
    struct error error;
};

static void must(const struct many_peers *bench, int code)
{
    if (code != 0)
        die("%s", bench->error.text);
}

static void save_blocks(struct many_peers *bench)
{
    uint32_t *blocks = must_allocate(bench->count, sizeof *blocks);
    for (uint32_t i = 0; i < bench->count; i++) {
        blocks[i] = i;
        bench->keys[i] = key_of(i);
        engine_fill(&bench->engines[OWNER], i, i);
    }
    engine_save(&bench->engines[OWNER], bench->keys, bench->count, blocks, false);
    free(blocks);

    struct namespace_id id;
    json_t *namespaces = sidecar_ask(&bench->sidecars[OWNER], "namespaces");
    const char *text = json_text(json_array_get(namespaces, 0), "namespace");
    if (!*text || sodium_hex2bin(id.bytes, sizeof id, text, strlen(text), NULL, NULL, NULL) != 0)
        die("the owner does not name its namespace");
    json_decref(namespaces);
    for (uint32_t i = 0; i < bench->count; i++) {
        bench->entries[i] = (struct directory_update){.id = id, .tiers = IN_RAM};
        key_fold(&bench->entries[i].key, &bench->keys[i], sizeof *bench->keys, 1);
    }
}

static void connect_to_directory(struct many_peers *bench)
{
    char url[sizeof bench->metas->socket + 16];
    snprintf(url, sizeof url, "kvring://%s", bench->metas[REQUESTER].socket);
    struct credentials_config config = {.secret_file = bench->secret.path};
    must(bench, credentials_open(&bench->credentials, &config, &bench->error));
    must(bench, directory_locate(&bench->location, url, NULL, &bench->credentials, &bench->error));
    must(bench, directory_connect(&bench->directory, &bench->location, NEVER, &bench->error));
}

static void fetch_through(struct many_peers *bench, const struct address *address)
{
    struct error *error = &bench->error;
    must(bench, directory_begin_epoch(bench->directory, address, MINUTE, NEVER, error));
    must(bench, directory_publish(bench->directory, bench->entries, bench->count, NEVER, error));
    const struct engine *engine = &bench->engines[REQUESTER];
    struct kvr_result hit = engine_lookup(engine, bench->keys, bench->count);
    if (hit.hit_blocks[KVR_SOURCE_PEER_RAM] != bench->count)
        die("only %u of %u blocks came from %s", hit.hit_blocks[KVR_SOURCE_PEER_RAM], bench->count,
            address->text);
    kvr_release(engine->client, hit.lease);
    engine_ping(engine);
    sidecar_tell(&bench->sidecars[REQUESTER], "evict");
    must(bench, directory_end_epoch(bench->directory, NEVER, error));
}

static uint64_t count_sockets(const struct server *sidecar)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd", sidecar->pid);
    DIR *folder = opendir(path);
    if (!folder)
        die("cannot list %s: %m", path);
    uint64_t count = 0;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        char kind[sizeof "socket:"] = "";
        count += readlinkat(dirfd(folder), entry->d_name, kind, sizeof kind - 1) > 0 &&
                 strcmp(kind, "socket:") == 0;
    }
    closedir(folder);
    return count;
}

static json_t *look_at(const struct server *sidecar, uint64_t peers)
{
    json_t *usage = json_object();
    json_put_count(usage, "threads", server_status_number(sidecar, "Threads:"));
    json_put_count(usage, "resident_bytes", server_status_number(sidecar, "VmRSS:") * KIB);
    json_put_count(usage, "sockets", count_sockets(sidecar));
    /* Last, since the answer takes memory. */
    json_t *listed = sidecar_ask(sidecar, "peers");
    uint64_t connected = 0;
    for (size_t i = 0; i < json_array_size(listed); i++)
        connected += *json_text(json_array_get(listed, i), "transport") != '\0';
    json_decref(listed);
    if (connected != peers)
        die("%ju peers are connected in place of %ju", (uintmax_t)connected, (uintmax_t)peers);
    json_put_count(usage, "peers", connected);
    return usage;
}

static double for_each_peer(const json_t *few, const json_t *many, const char *name)
{
    return ((double)json_count(many, name) - (double)json_count(few, name)) /
           (double)(json_count(many, "peers") - FEW_PEERS);
}

static void measure(struct many_peers *bench, uint32_t peers, json_t *report)
{
    json_t *status = sidecar_ask(&bench->sidecars[OWNER], "status");
    struct address *addresses = must_allocate(peers, sizeof *addresses);
    pid_t forwarder =
        forwarder_start(json_text(json_object_get(status, "cluster"), "address"), addresses, peers);
    json_decref(status);
    json_t *few[SIDES];
    for (uint32_t i = 0; i < FEW_PEERS; i++)
        fetch_through(bench, &addresses[i]);
    clock_sleep(100 * MILLISECOND); /* for the threads of our own commands to end */
    for (unsigned side = 0; side < SIDES; side++)
        few[side] = look_at(&bench->sidecars[side], FEW_PEERS);
    for (uint32_t i = FEW_PEERS; i < peers; i++)
        fetch_through(bench, &addresses[i]);
    clock_sleep(100 * MILLISECOND);
    for (unsigned side = 0; side < SIDES; side++) {
        json_t *many = look_at(&bench->sidecars[side], peers);
        json_t *part = json_pack("{soso}", "few", few[side], "many", many);
        report_number(part, "each_peer_resident_kib",
                      for_each_peer(few[side], many, "resident_bytes") / KIB);
        report_number(part, "each_peer_sockets", for_each_peer(few[side], many, "sockets"));
        json_object_set_new(report, side == OWNER ? "owner" : "requester", part);
    }
    child_stop(forwarder);
    free(addresses);
}

void bench_many_peers(const struct bench_options *options, json_t *report)
{
    uint64_t block_bytes = options->block_bytes ? options->block_bytes : 2 * MIB;
    uint64_t count = options->blocks ? options->blocks : DEFAULT_BLOCKS;
    if (options->clients <= FEW_PEERS)
        die("the baseline has %d peers; raise --clients", FEW_PEERS);
    if (count > DIRECTORY_UPDATES)
        die("a peer is asked for at most %d blocks; lower --blocks", DIRECTORY_UPDATES);
    struct engine_shape shape = engine_shape_of(count, block_bytes, options->pieces);
    static struct many_peers bench;
    bench.count = (uint32_t)count;
    bench.keys = must_allocate(count, sizeof *bench.keys);
    bench.entries = must_allocate(count, sizeof *bench.entries);
    bench.secret = secret_file_create();
    for (unsigned side = 0; side < SIDES; side++) {
        bench.metas[side] = meta_start_with_secret(&bench.secret);
        bench.sidecars[side] =
            sidecar_start_in_cluster(MAX(4 * count * block_bytes, 64 * MIB), &bench.metas[side],
                                     &bench.secret, (const char *[]){NULL});
        bench.engines[side] = engine_attach(&bench.sidecars[side], shape, -1);
    }
    save_blocks(&bench);
    connect_to_directory(&bench);

    json_put_count(report, "each_fetched_bytes", count * block_bytes);
    measure(&bench, (uint32_t)options->clients, report);

    directory_close(bench.directory);
    credentials_close(&bench.credentials);
    for (unsigned side = 0; side < SIDES; side++) {
        engine_close(&bench.engines[side]);
        server_stop(&bench.sidecars[side]);
        server_stop(&bench.metas[side]);
    }
    scratch_remove(&bench.secret.home);
    free(bench.keys);
    free(bench.entries);
}
