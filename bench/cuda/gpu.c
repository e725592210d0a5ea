/* Each copy method, each way, on an idle and a busy GPU, beside one large pinned copy. */
#include <stdlib.h>

#include "base/cuda/driver.h"
#include "base/json.h"
#include "bench/cuda/gpu.h"
#include "bench/engine.h"

#define BLOCK_BYTES (2 * MIB)
#define BUSY_BYTES (256 * MIB)

struct gpu_bench {
    struct cuda cuda;
    PFN_cuMemsetD8Async_v3020 fill;
    CUcontext context;
    CUstream stream;
    CUevent event;
    uint32_t blocks;
    CUdeviceptr memory, busy_memory;
    char *pinned;
    _Atomic bool busy;
    uint64_t random, next_key;
    bool is_real;    /* not the stand-in */
    json_t *choices; /* of --gpu-copy auto */
};

#define MUST(bench, name, ...) must(bench, (bench)->cuda.name(__VA_ARGS__), #name)

static void must(const struct gpu_bench *bench, CUresult result, const char *call)
{
    struct error error;
    if (cuda_check(&bench->cuda, result, call, &error) != 0)
        die("%s", error.text);
}

static void drain(const struct gpu_bench *bench, CUstream stream, CUevent event)
{
    MUST(bench, cuEventRecord, event, stream);
    MUST(bench, cuEventSynchronize, event);
}

/* Fills are kernels that take all the memory bandwidth that they can get, as decoding does. */
static void *keep_busy(void *argument)
{
    struct gpu_bench *bench = argument;
    CUstream stream;
    CUevent event;
    MUST(bench, cuCtxPushCurrent, bench->context);
    MUST(bench, cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    MUST(bench, cuEventCreate, &event, CUDA_EVENT_FLAGS);
    while (bench->busy) {
        for (unsigned i = 0; i < 64; i++)
            must(bench,
                 bench->fill(bench->busy_memory, 1, MIN(BUSY_BYTES, bench->blocks * BLOCK_BYTES),
                             stream),
                 "cuMemsetD8Async");
        drain(bench, stream, event);
    }
    MUST(bench, cuEventDestroy, event);
    MUST(bench, cuStreamDestroy, stream);
    return NULL;
}

/* Returns GB/s. */
static double copy_whole(const struct gpu_bench *bench, bool to_device)
{
    uint64_t bytes = bench->blocks * BLOCK_BYTES;
    int64_t start_ns = clock_now_ns();
    if (to_device)
        MUST(bench, cuMemcpyHtoDAsync, bench->memory, bench->pinned, bytes, bench->stream);
    else
        MUST(bench, cuMemcpyDtoHAsync, bench->pinned, bench->memory, bytes, bench->stream);
    drain(bench, bench->stream, bench->event);
    return (double)bytes / (double)(clock_now_ns() - start_ns);
}

struct rates {
    struct samples save, load, whole_save, whole_load;
};

/* `host` is the same layout over the pinned buffer, through which the bytes are checked. */
static void run_round(struct gpu_bench *bench, const struct engine *engine, struct rates *rates)
{
    struct engine host = {engine->shape, bench->pinned};
    struct bench_key *keys = must_allocate(bench->blocks, sizeof *keys);
    uint32_t *from = shuffled(bench->blocks, &bench->random);
    uint32_t *to = shuffled(bench->blocks, &bench->random);
    uint64_t first_id = bench->next_key += bench->blocks;
    double bytes = (double)(bench->blocks * BLOCK_BYTES);
    for (uint32_t i = 0; i < bench->blocks; i++) {
        keys[i] = key_of(first_id + i);
        engine_fill(&host, from[i], first_id + i);
    }
    samples_add(&rates->whole_load, copy_whole(bench, true));
    int64_t start_ns = clock_now_ns();
    engine_save(engine, keys, bench->blocks, from, false);
    samples_add(&rates->save, bytes / (double)(clock_now_ns() - start_ns));
    struct kvr_result hit = engine_lookup(engine, keys, bench->blocks);
    start_ns = clock_now_ns();
    engine_load(engine, &hit, to);
    samples_add(&rates->load, bytes / (double)(clock_now_ns() - start_ns));
    kvr_release(engine->client, hit.lease);
    samples_add(&rates->whole_save, copy_whole(bench, false));
    for (uint32_t i = 0; i < bench->blocks; i++) {
        if (hit.count != bench->blocks || !engine_holds(&host, to[i], first_id + i))
            die("block %u came back wrong from the GPU", i);
    }
    free(keys);
    free(from);
    free(to);
}

static json_t *measure(struct gpu_bench *bench, const struct server *sidecar, const char *method,
                       uint64_t piece_bytes, uint64_t rounds)
{
    struct engine_shape shape =
        engine_shape_of(bench->blocks, BLOCK_BYTES, BLOCK_BYTES / piece_bytes);
    struct engine engine = engine_attach_to(sidecar, shape, (char *)bench->memory, 0);
    struct kvr_status status = {.size = sizeof status};
    if (kvr_get_status(engine.client, &status) != 0 || status.route != KVR_ROUTE_CUDA_IPC)
        die("the GPU's memory is staged, because %s", status.staged_because);
    struct rates rates = {0};
    for (uint64_t round = 0; round < rounds; round++)
        run_round(bench, &engine, &rates);
    kvr_close(engine.client);

    json_t *answer = sidecar_ask(sidecar, "status");
    const json_t *gpu = json_array_get(json_object_get(answer, "gpus"), 0);
    json_t *row =
        json_pack("{sssssssb}", "gpu-copy", method, "method", json_text(gpu, "copy_method"),
                  "save_method", json_text(gpu, "save_method"), "busy", bench->busy);
    json_decref(answer);
    double save = samples_take_median(&rates.save);
    double load = samples_take_median(&rates.load);
    json_put_count(row, "piece_bytes", piece_bytes);
    report_number(row, "save_GB/s", save);
    report_number(row, "save/large", save / samples_take_median(&rates.whole_save));
    report_number(row, "load_GB/s", load);
    report_number(row, "load/large", load / samples_take_median(&rates.whole_load));
    return row;
}

/* What the sidecar's own timing found for each piece size and kind of copy. */
static json_t *list_choices(const struct gpu_bench *bench, const struct server *sidecar)
{
    static const char *const names[][2] = {{"batch_bytes_a_second", "batch_GB/s"},
                                           {"2d_bytes_a_second", "2d_GB/s"},
                                           {"plain_bytes_a_second", "plain_GB/s"}};
    json_t *answer = sidecar_ask(sidecar, "gpus"), *rows = json_array(), *found;
    size_t i;
    json_array_foreach (answer, i, found) {
        json_t *row =
            json_pack("{sOsOsOsO}", "piece_bytes", json_object_get(found, "piece_bytes"), "op",
                      json_object_get(found, "op"), "method", json_object_get(found, "method"),
                      "chosen_by", json_object_get(found, "chosen_by"));
        for (size_t m = 0; bench->is_real && m < COUNT_OF(names); m++)
            report_number(row, names[m][1], (double)json_count(found, names[m][0]) / 1e9);
        json_array_insert_new(rows, 0, row);
    }
    json_decref(answer);
    return rows;
}

static void measure_method(struct gpu_bench *bench, const char *method, uint64_t rounds,
                           json_t *rows)
{
    static const uint64_t sizes[] = {4 * KIB,   16 * KIB,  32 * KIB, 64 * KIB,
                                     128 * KIB, 512 * KIB, 2 * MIB};
    /* It has small pieces on purpose, and would be warned of each. */
    struct server sidecar =
        sidecar_start(bench->blocks * BLOCK_BYTES,
                      (const char *[]){"--gpu-copy", method, "--log-level", "error", NULL});
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        json_array_append_new(rows, measure(bench, &sidecar, method, sizes[i], rounds));
    if (strcmp(method, "auto") == 0)
        bench->choices = list_choices(bench, &sidecar);
    pthread_t thread;
    bench->busy = true;
    must_start_thread(&thread, "busy", keep_busy, bench);
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        json_array_append_new(rows, measure(bench, &sidecar, method, sizes[i], rounds));
    bench->busy = false;
    pthread_join(thread, NULL);
    server_stop(&sidecar);
}

static void set_up(struct gpu_bench *bench, CUdevice device)
{
    void *pinned;
    uint64_t bytes = bench->blocks * BLOCK_BYTES;
    bench->fill = cuda_find(&bench->cuda, "cuMemsetD8Async", 3020);
    if (!bench->fill || kvr_alloc(bytes, &pinned) != 0)
        die("cannot set up the GPU benchmark");
    bench->pinned = pinned;
    MUST(bench, cuDevicePrimaryCtxRetain, &bench->context, device);
    MUST(bench, cuCtxPushCurrent, bench->context);
    MUST(bench, cuStreamCreate, &bench->stream, CU_STREAM_NON_BLOCKING);
    MUST(bench, cuEventCreate, &bench->event, CUDA_EVENT_FLAGS);
    MUST(bench, cuMemHostRegister, pinned, bytes, CU_MEMHOSTREGISTER_PORTABLE);
    MUST(bench, cuMemAlloc, &bench->memory, bytes);
    MUST(bench, cuMemAlloc, &bench->busy_memory, BUSY_BYTES);
}

void bench_gpu(const struct bench_options *options, json_t *report)
{
    static const char *const methods[] = {"batch", "2d", "plain", "auto"};
    static struct gpu_bench bench;
    struct error error;
    CUdevice device;
    char name[96];
    json_object_set_new(report, "a load of 256 blocks", gpu_count_calls());
    if (cuda_load(&bench.cuda, false, &error) || CUDA_TRY(&bench.cuda, &error, cuInit, 0) ||
        CUDA_TRY(&bench.cuda, &error, cuDeviceGet, &device, 0)) {
        json_object_set_new(report, "speed", json_sprintf("not measured: %s", error.text));
        return;
    }
    MUST(&bench, cuDeviceGetName, name, sizeof name, device);
    bench.is_real = !strstr(name, "stand-in");
    bench.blocks = options->blocks ? (uint32_t)options->blocks : 128;
    set_up(&bench, device);
    json_t *rows = json_array();
    for (size_t i = 0; i < COUNT_OF(methods); i++)
        measure_method(&bench, methods[i], options->rounds, rows);
    json_put_text(report, "gpu", name);
    json_object_set_new(report, "the choices of auto", bench.choices);
    if (!bench.is_real) {
        json_decref(rows);
        rows = json_string("not shown: the bytes were checked, but this is not a GPU");
    }
    json_object_set_new(report, "speed", rows);
}
