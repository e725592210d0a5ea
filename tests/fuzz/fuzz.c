#include "tests/fuzz/fuzz.h"

#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "sidecar/copy/plan.h"

#define MAX_EXAMPLES 4
#define MAX_FUZZ_KEYS 64

int LLVMFuzzerInitialize(const int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t bytes, size_t max_bytes, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *data, size_t bytes, size_t max_bytes);

static struct writer examples[MAX_EXAMPLES];
static unsigned example_count;
static int far_end;

void fuzz_fail(const char *condition, const char *file, int line)
{
    fprintf(stderr, "%s:%d: not so: %s\n", file, line, condition);
    abort();
}

/* A fuzzer whose examples were refused would try nothing but the first check. */
int LLVMFuzzerInitialize(const int *argc, char ***argv)
{
    (void)argc, (void)argv;
    MUST(sodium_init() >= 0);
    log_configure((struct log_config){LOG_ERROR});
    for (struct writer *at = examples;
         example_count < MAX_EXAMPLES && fuzz_example(example_count, at); at++, example_count++)
        MUST(fuzz_try((struct reader){at->data, at->bytes}));
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    fuzz_try((struct reader){(const char *)data, bytes});
    return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t bytes, size_t max_bytes, unsigned seed)
{
    const struct writer *example = &examples[seed / 32 % example_count];
    if (seed % 32 == 0 && example->bytes <= max_bytes)
        memcpy(data, example->data, bytes = example->bytes);
    return LLVMFuzzerMutate(data, bytes, max_bytes);
}

int fuzz_socket_open(struct reader input)
{
    int ends[2];
    MUST(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    MUST(input.left == 0 || write(ends[1], input.at, input.left) == (ssize_t)input.left);
    shutdown(far_end = ends[1], SHUT_WR);
    return ends[0];
}

void fuzz_socket_close(struct writer *sent)
{
    char some[4096];
    for (ssize_t bytes; sent && (bytes = read(far_end, some, sizeof some)) > 0;)
        write_bytes(sent, some, (size_t)bytes);
    close(far_end);
}

/* ---- A store ---- */

struct table_image *fuzz_table(void)
{
    static struct table_image *image;
    if (!image)
        MUST(image = calloc(1, table_bytes(FUZZ_POOL_PAGES)));
    return image;
}

struct block_extra *fuzz_extras(void)
{
    return (struct block_extra *)((char *)fuzz_table() + table_slots_bytes(FUZZ_POOL_PAGES));
}

static bool back(void *context, uint64_t offset, uint64_t bytes)
{
    (void)context;
    MUST(offset + bytes <= table_bytes(FUZZ_POOL_PAGES));
    return true;
}

char *fuzz_learnt;

static bool back_learnt(void *context, uint64_t offset, uint64_t bytes)
{
    (void)context;
    return offset + bytes <= LEARNT_SLOT_BYTES;
}

struct store *fuzz_store_open(struct cluster_hooks *cluster)
{
    static const struct tenant_config only = {"default", .keep_pages = FUZZ_POOL_PAGES / 2};
    static char pages[FUZZ_POOL_PAGES * PAGE_BYTES];
    struct store *store = store_open(&(struct store_config){
        .tenants = &only,
        .tenant_count = 1,
        .table = {fuzz_table(), back},
        .page_count = FUZZ_POOL_PAGES,
        .pages = pages,
        .zone_count = 1,
        .eviction = EVICTION_reuse,
        .learnt = {fuzz_learnt, back_learnt},
        .lease_timeout_ns = SECOND,
        .shard_timeout_ns = SECOND,
        .cluster = cluster,
    });
    MUST(store);
    return store;
}

void fuzz_store_close(struct store *store)
{
    while (store_tick(store, 0) <= 0)
        continue;
    while (store_evict_some(store, &(uint64_t){0}))
        continue;
    MUST(store_stats(store).pins == 0 && store_stats(store).used_bytes == 0);
    store_destroy(store);
    struct table_image *image = fuzz_table();
    memset(image->slots, 0, image->slots_made * sizeof *image->slots);
    memset(fuzz_extras(), 0, image->slots_made * sizeof(struct block_extra));
    memset(image->namespaces, 0, 4 * sizeof *image->namespaces);
    image->slots_made = 0;
}

const struct attach_spec *fuzz_worker(void)
{
    static struct region_spec region = {REGION_HOST, .bytes = MIB};
    static struct run_spec runs[] = {
        {0, 1024, 0, 1024, 1},
        {64 * KIB, 64, 1024, 64, 4, .layer = 1},
        {128 * KIB, 8192, 0, 5000, 1},
    };
    static const struct attach_spec spec = {
        .instance = "engine",
        .note = "",
        .shard_count = 1,
        .factor_count = 2,
        .group_count = 2,
        .region_count = 1,
        .run_count = COUNT_OF(runs),
        .factors = {{"dtype", "bf16"}, {"model", "m"}},
        .groups = {{"a", 1, 0, FUZZ_BLOCKS, 2, runs}, {"b", 2, 1, FUZZ_BLOCKS, 1, runs + 2}},
        .regions = &region,
        .runs = runs,
    };
    return &spec;
}

struct member *fuzz_join(struct store *store, const struct attach_spec *spec)
{
    struct member *member;
    struct error error;
    MUST(store_join(store, 0, spec, &member, &error) == 0);
    return member;
}

/* Every region is given the address 0. */
static void check_pieces(void *context, const struct piece *pieces, uint32_t count)
{
    const struct attach_spec *spec = context;
    for (const struct piece *piece = pieces; piece < pieces + count; piece++) {
        __int128 last = piece->engine_address + (__int128)(piece->rows - 1) * piece->engine_pitch;
        MUST(piece->pool_offset + (__int128)piece->bytes * piece->rows <=
             FUZZ_POOL_PAGES * PAGE_BYTES);
        MUST(piece->region < spec->region_count && last >= 0);
        MUST(MAX(last, piece->engine_address) + piece->bytes <= spec->regions[piece->region].bytes);
    }
}

static void plan_copy(const struct attach_spec *spec, const struct transfer *transfer)
{
    static struct region regions[MAX_REGIONS];
    for (uint32_t i = 0; i < spec->region_count; i++)
        regions[i].bytes = spec->regions[i].bytes;
    struct layout layout = {spec, regions, attach_layer_count(spec)};
    struct copy_plan plan;
    struct error error;
    MUST(copy_plan_make(&plan, &layout, transfer, FUZZ_POOL_PAGES * PAGE_BYTES, &error) == 0);
    copy_plan_pieces(&plan,
                     (struct copy_plan_part){0, transfer->block_count, 0, layout.layer_count},
                     check_pieces, (void *)spec);
}

void fuzz_run(struct store *store, const struct attach_spec *spec, unsigned opcode,
              struct request *request)
{
    static enum step (*const steps[OP_COUNT])(struct store *, struct request *, int *) = {
        [OP_PROBE] = store_probe, [OP_PREFETCH] = store_prefetch, [OP_LOOKUP] = store_lookup,
        [OP_SAVE] = store_save,   [OP_LOAD] = store_load,         [OP_HINT] = store_hint,
    };
    for (enum step step = STEP_AGAIN; step != STEP_DONE;) {
        step = steps[opcode](store, request, &(int){1000});
        MUST(step != STEP_WAIT);
        if (step == STEP_COPY)
            plan_copy(spec, &request->transfer);
    }
}

struct request fuzz_run_keys(struct store *store, const struct attach_spec *spec,
                             struct member *member, unsigned opcode, uint32_t count)
{
    static struct key keys[MAX_FUZZ_KEYS];
    static uint32_t blocks[MAX_FUZZ_KEYS * MAX_GROUPS];
    struct request request = {member, keys, .blocks = blocks,
                              .key_count = MIN(count, MAX_FUZZ_KEYS)};
    for (uint32_t i = 0; i < request.key_count; i++)
        keys[i] = (struct key){i + 1};
    for (uint32_t g = 0, at = 0; g < spec->group_count; g++) {
        for (uint32_t i = 0; i < request.key_count / spec->groups[g].span; i++)
            blocks[at++] = spec->groups[g].block_count - 1;
    }
    fuzz_run(store, spec, opcode, &request);
    return request;
}
