#include "client/attach_request.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/text.h"
#include "base/version.h"
#include "shmipc/footprint.h"

#define STAGING_HALF_BYTES (16 * MIB)

uint64_t group_bytes(const struct group_spec *group)
{
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < group->run_count; i++)
        bytes += run_bytes(&group->runs[i]);
    return bytes;
}

/* ---- Reading the options ---- */

static int compare_factors(const void *left, const void *right)
{
    return strcmp(((const struct factor *)left)->name, ((const struct factor *)right)->name);
}

static int read_factors(struct attach_spec *spec, const struct kvr_factor *factors,
                        struct error *error)
{
    for (uint32_t i = 0; i < spec->factor_count; i++) {
        if (!factors || !factors[i].name || !factors[i].value)
            return FAIL(error, EINVAL, "factor %u lacks its name or its value", i);
        spec->factors[i] = (struct factor){factors[i].name, factors[i].value};
    }
    qsort(spec->factors, spec->factor_count, sizeof *spec->factors, compare_factors);
    return 0;
}

static int read_groups(struct attach_spec *spec, const struct kvr_group *groups,
                       struct error *error)
{
    struct run_spec *run = spec->runs;
    for (uint32_t g = 0; g < spec->group_count; g++) {
        const struct kvr_group *given = &groups[g];
        spec->groups[g] = (struct group_spec){
            .format = given->format ? given->format : "",
            .span = MAX(given->span, 1),
            .window = given->window,
            .block_count = given->block_count,
            .run_count = given->run_count,
            .runs = run,
        };
        for (uint32_t i = 0; i < given->run_count; i++) {
            if (!given->runs || !given->runs[i].start)
                return FAIL(error, EINVAL, "run %u of group %u has no start", i, g);
            const struct kvr_run *from = &given->runs[i];
            *run++ = (struct run_spec){
                .offset = (uintptr_t)from->start,
                .block_stride = from->block_stride,
                .repeat_stride = from->repeat_stride,
                .length = from->length,
                .repeat = MAX(from->repeat, 1),
                .layer = from->layer,
            };
        }
    }
    return 0;
}

static int name_at_random(struct attach_request *attach, struct error *error)
{
    uint64_t random;
    if (getrandom(&random, sizeof random, 0) != sizeof random)
        return FAIL_ERRNO(error, "cannot make up an instance name");
    snprintf(attach->instance, sizeof attach->instance, "engine-%016" PRIx64, random);
    return 0;
}

static int read_options(struct attach_request *attach, const struct kvr_attach_options *options,
                        struct error *error)
{
    if (options->group_count && !options->groups)
        return FAIL(error, EINVAL, "group_count is %u but groups is NULL", options->group_count);
    if (!options->instance && (options->group_count == 0 || options->shard_count > 1))
        return FAIL(error, EINVAL, "%s needs the instance name that its engine's clients share",
                    options->group_count ? "one of several shards" : "a client without memory");
    uint64_t run_count = 0;
    for (uint32_t g = 0; g < MIN(options->group_count, MAX_GROUPS); g++)
        run_count += options->groups[g].run_count;
    struct attach_spec *spec = &attach->engine;
    *spec = (struct attach_spec){
        .instance = options->instance ? options->instance : attach->instance,
        .shard = options->shard,
        .shard_count = MAX(options->shard_count, 1),
        .factor_count = options->factor_count,
        .group_count = options->group_count,
        .run_count = (uint32_t)MIN(run_count, UINT32_MAX),
    };
    int code = attach_spec_allocate(spec, error);
    if (code != 0 || (code = read_factors(spec, options->factors, error)) != 0 ||
        (code = read_groups(spec, options->groups, error)) != 0)
        return code;
    if (options->instance)
        text_copy(attach->instance, sizeof attach->instance, options->instance);
    else
        code = name_at_random(attach, error);
    return code ? code : attach_check_description(spec, error);
}

/* ---- Choosing the route ---- */

static uint32_t add_fd(struct attach_request *attach, int fd)
{
    attach->fds[attach->fd_count] = fd;
    return attach->fd_count++;
}

static void add_host_region(struct attach_request *attach, struct attach_spec *wire,
                            const struct allocation *allocation)
{
    wire->regions[wire->region_count++] = (struct region_spec){
        .kind = REGION_HOST, .fd = add_fd(attach, allocation->fd), .bytes = allocation->bytes};
}

/* Points the run at its region, which is added if it is new. False if it cannot be shared. */
static bool share_run(struct attach_request *attach, struct attach_spec *wire, struct run_spec *run)
{
    for (run->region = 0; run->region < attach->allocation_count; run->region++) {
        const struct allocation *known = attach->allocations[run->region];
        if (run->offset - (uintptr_t)known->start < known->bytes)
            break;
    }
    if (run->region == MAX_REGIONS) {
        error_set(&attach->staged_because, "it lies in more than %d allocations", MAX_REGIONS);
        return false;
    }
    if (run->region == attach->allocation_count) {
        struct allocation *found = allocation_find((const void *)run->offset);
        if (!found) {
            error_set(&attach->staged_because,
                      "the memory is private; take it from kvr_alloc() or kvring.alloc() to save a "
                      "copy each way");
            return false;
        }
        attach->allocations[attach->allocation_count++] = found;
        add_host_region(attach, wire, found);
    }
    run->offset -= (uintptr_t)attach->allocations[run->region]->start;
    return true;
}

static uint32_t staging_keys(const struct attach_request *attach)
{
    uint64_t step_bytes = 0;
    uint64_t engine_keys = 0;
    const struct attach_spec *engine = &attach->engine;
    for (uint32_t g = 0; g < engine->group_count; g++) {
        const struct group_spec *group = &engine->groups[g];
        step_bytes += attach->key_step / group->span * group_bytes(group);
        engine_keys = MAX(engine_keys, (uint64_t)group->block_count * group->span);
    }
    uint64_t steps =
        MIN(STAGING_HALF_BYTES / MAX(step_bytes, 1), MIN(engine_keys, MAX_KEYS) / attach->key_step);
    return (uint32_t)MAX(steps, 1) * attach->key_step;
}

/* The library never logs, so a slower method is told with the reason for staging. */
static int prepare_device(struct attach_request *attach, struct error *error)
{
    struct error slower = {""};
    struct device_staging buffer = {attach->staging->start, attach->staging->bytes};
    int code = device_prepare_staging(attach->device, &attach->engine, buffer, &slower, error);
    if (code != 0) {
        allocation_release(attach->staging);
        attach->staging = NULL;
    } else if (*slower.text) {
        error_set(&attach->staged_because, "%s; %s", attach->staged_because.text, slower.text);
    }
    return code;
}

/* The same segments, packed: so staged and shared clients meet in one namespace. */
static int stage(struct attach_request *attach, struct attach_spec *wire, struct error *error)
{
    attach->staging_keys = staging_keys(attach);
    /* For the sidecar's warnings, since it sees only the buffer. */
    uint64_t piece_bytes = attach->device ? footprint_piece_bytes(&attach->engine) : 0;
    wire->staged_kv_mib = (uint32_t)MIN(footprint_kv_bytes(&attach->engine) / MIB, UINT32_MAX);
    uint64_t start = 0;
    for (uint32_t g = 0; g < wire->group_count; g++) {
        struct group_spec *group = &wire->groups[g];
        uint64_t stride = group_bytes(group);
        uint64_t offset = start;
        group->block_count = STAGING_HALVES * attach->staging_keys / group->span;
        for (struct run_spec *run = group->runs; run < group->runs + group->run_count; run++) {
            *run = (struct run_spec){.offset = offset,
                                     .block_stride = (int64_t)stride,
                                     .length = run_bytes(run),
                                     .repeat = 1,
                                     .layer = run->layer,
                                     .staged_piece_bytes = (uint32_t)MIN(piece_bytes, UINT32_MAX)};
            offset += run->length;
        }
        start += stride * group->block_count;
    }
    int code = allocation_create(MAX(start, 1), &attach->staging, error);
    if (code != 0 || (attach->device && (code = prepare_device(attach, error)) != 0))
        return code;
    attach->fd_count = (wire->process_fd == NO_FD ? wire->bell_fd : wire->process_fd) + 1;
    wire->region_count = wire->chunk_count = 0;
    add_host_region(attach, wire, attach->staging);
    attach->route = KVR_ROUTE_STAGED;
    return 0;
}

/* Asks the kernel, as touching GPU memory that the library took for the host's would be a crash. */
static int check_readable(const struct attach_spec *engine, struct error *error)
{
    int ends[2];
    char byte;
    bool readable = true;
    if (pipe2(ends, O_CLOEXEC) != 0)
        return FAIL_ERRNO(error, "cannot make a pipe");
    for (uint32_t i = 0; readable && i < engine->run_count; i++)
        readable =
            write(ends[1], (void *)engine->runs[i].offset, 1) == 1 && read(ends[0], &byte, 1) == 1;
    close(ends[0]);
    close(ends[1]);
    if (!readable)
        return FAIL(error, EINVAL,
                    "the memory is neither the host's nor a GPU's that libkvring " KVRING_VERSION
                        KVRING_BUILD_NOTE " can use");
    return 0;
}

static int place_on_device(struct attach_request *attach, struct attach_spec *wire,
                           struct error *error)
{
    int code = device_export(attach->device, wire, attach->fds, &attach->fd_count, error);
    if (code == -ENOTSUP) {
        attach->staged_because = *error;
        return stage(attach, wire, error);
    }
    attach->route =
        wire->regions[0].kind == REGION_CUDA_IPC ? KVR_ROUTE_CUDA_IPC : KVR_ROUTE_CUDA_VMM;
    return code;
}

static int place_runs(struct attach_request *attach, struct attach_spec *wire, struct error *error)
{
    int code = device_find(&attach->engine, &attach->device, error);
    if (code != 0 || attach->device)
        return code ? code : place_on_device(attach, wire, error);
    attach->route = wire->group_count ? KVR_ROUTE_SHARED : KVR_ROUTE_NONE;
    for (uint32_t i = 0; i < wire->run_count; i++) {
        if (!share_run(attach, wire, &wire->runs[i]))
            return check_readable(&attach->engine, error) ? -EINVAL : stage(attach, wire, error);
    }
    return attach_check_bounds(wire, error);
}

/* A copy of the engine's layout, with room for every region that it may need. */
static int start_wire_spec(struct attach_spec *wire, const struct attach_spec *engine,
                           struct error *error)
{
    *wire = *engine;
    wire->region_count = MAX_REGIONS;
    wire->chunk_count = MAX_CHUNKS;
    int code = attach_spec_allocate(wire, error);
    wire->region_count = wire->chunk_count = 0;
    if (code != 0)
        return code;
    memcpy(wire->runs, engine->runs, engine->run_count * sizeof *wire->runs);
    for (uint32_t g = 0; g < wire->group_count; g++)
        wire->groups[g].runs = wire->runs + (engine->groups[g].runs - engine->runs);
    return 0;
}

int attach_request_create(struct attach_request *attach, const struct kvr_attach_options *options,
                          int bell_fd, int process_fd, struct error *error)
{
    int code = read_options(attach, options, error);
    if (code != 0)
        return code;
    attach->key_step = (uint32_t)attach_key_step(&attach->engine);
    attach->layer_count = attach_layer_count(&attach->engine);
    attach->fds = calloc(MAX(MAX_REGIONS, MAX_CHUNKS) + 2, sizeof *attach->fds);
    if (!attach->fds)
        return FAIL_MEMORY(error);

    struct attach_spec wire;
    code = start_wire_spec(&wire, &attach->engine, error);
    wire.note = attach->staged_because.text;
    wire.bell_fd = add_fd(attach, bell_fd);
    wire.process_fd = process_fd < 0 ? NO_FD : add_fd(attach, process_fd);
    if (code == 0 && (code = place_runs(attach, &wire, error)) == 0)
        attach_encode(&wire, &attach->message);
    attach_spec_free(&wire);
    return code == 0 && attach->message.failed ? FAIL_MEMORY(error) : code;
}

/* The message still has the texts, which the caller need not have kept. */
int attach_request_stage(struct attach_request *attach, const char *reason, struct error *error)
{
    struct attach_spec wire = {0};
    struct writer message = {0};
    error_set(&attach->staged_because, "%s", reason);
    int code = attach_decode(attach->message.data, attach->message.bytes, &wire, error);
    wire.note = attach->staged_because.text;
    if (code == 0 && (code = stage(attach, &wire, error)) == 0) {
        attach_encode(&wire, &message);
        free(attach->message.data);
        attach->message = message;
        if (attach->device)
            device_close_chunks(attach->device);
    }
    attach_spec_free(&wire);
    return code;
}

void attach_request_free(struct attach_request *attach)
{
    device_free(attach->device);
    while (attach->allocation_count > 0)
        allocation_release(attach->allocations[--attach->allocation_count]);
    if (attach->staging)
        allocation_release(attach->staging);
    attach_spec_free(&attach->engine);
    free(attach->message.data);
    free(attach->fds);
}
