#include "client/request.h"

#include <errno.h>
#include <inttypes.h>

#include "base/clock.h"
#include "base/version.h"
#include "client/client.h"

#define DEFAULT_LOOKUP_NS (500 * MILLISECOND) /* and of a probe */
#define DEFAULT_PREFETCH_NS (10 * SECOND)     /* and of a hint */
#define DEFAULT_COPY_NS (5 * SECOND)

/* ---- Checking ---- */

static int check_key_size(const char *what, uint32_t bytes, struct error *error)
{
    if (bytes < MIN_KEY_BYTES || bytes > MAX_KEY_BYTES)
        return FAIL(error, EINVAL, "%s has %u bytes; a key has %d to %d", what, bytes,
                    MIN_KEY_BYTES, MAX_KEY_BYTES);
    return 0;
}

static int check_keys(const struct kvr_request *request, struct error *error)
{
    if (request->key_count == 0)
        return 0;
    if (!request->keys || (!request->key_bytes && !request->key_sizes))
        return FAIL(error, EINVAL, "a request needs keys, and key_bytes or key_sizes");
    if (request->key_bytes)
        return check_key_size("each key", request->key_bytes, error);
    for (uint32_t i = 0; i < request->key_count; i++) {
        if (check_key_size("a key", request->key_sizes[i], error))
            return FAIL(error, EINVAL, "at position %u, %s", i, error->text);
    }
    return 0;
}

static int check_blocks(const struct attach_spec *engine, const struct kvr_request *request,
                        struct error *error)
{
    uint64_t count = attach_block_count(engine, request->key_count);
    if (engine->group_count == 0)
        return FAIL(error, EINVAL, "a client that attached without memory can only look up");
    if (count > MAX_REQUEST_BLOCKS)
        return FAIL(error, E2BIG, "%" PRIu64 " blocks are more than the limit of %u a request",
                    count, MAX_REQUEST_BLOCKS);
    if (!request->blocks)
        return count ? FAIL(error, EINVAL, "a save or load needs blocks") : 0;
    const uint32_t *block = request->blocks;
    for (uint32_t g = 0; g < engine->group_count; g++) {
        const struct group_spec *group = &engine->groups[g];
        for (const uint32_t *end = block + request->key_count / group->span; block < end; block++) {
            if (*block >= group->block_count && *block != NO_BLOCK)
                return FAIL(error, EINVAL, "block %u does not exist: group %u has %u blocks",
                            *block, g, group->block_count);
        }
    }
    return 0;
}

static int check_flags(enum opcode opcode, const struct kvr_request *request, struct error *error)
{
    uint32_t unknown = request->flags & ~(KVR_FENCED | KVR_BY_LAYER | KVR_RAM_ONLY);
    if (unknown)
        return FAIL(error, EINVAL,
                    "flag %#x is unknown to libkvring " KVRING_VERSION "; upgrade it", unknown);
    if (request->flags & KVR_BY_LAYER && opcode != OP_LOAD)
        return FAIL(error, EINVAL, "KVR_BY_LAYER is for a load, not a %s", opcode_name(opcode));
    if (request->flags & KVR_RAM_ONLY && opcode != OP_LOOKUP)
        return FAIL(error, EINVAL, "KVR_RAM_ONLY is for a lookup, not a %s", opcode_name(opcode));
    if (request->reserved)
        return FAIL(error, EINVAL, "the field `reserved` is %u; zero the request first",
                    request->reserved);
    return 0;
}

static int check_terms(enum opcode opcode, const struct kvr_request *request, struct error *error)
{
    if (opcode != OP_SAVE && (request->erase_tag || request->ttl_ns || request->era))
        return FAIL(error, EINVAL,
                    "an erase tag, a time to live and an era are for a save, not a %s",
                    opcode_name(opcode));
    if (request->erase_tag && strnlen(request->erase_tag, MAX_TAG_BYTES + 1) - 1 >= MAX_TAG_BYTES)
        return FAIL(error, EINVAL, "an erase tag has 1 to %d bytes", MAX_TAG_BYTES);
    if (request->ttl_ns < 0 || request->era > UINT32_MAX)
        return FAIL(error, EINVAL,
                    "a time to live of %" PRId64 " ns in era %" PRIu64 " is impossible",
                    request->ttl_ns, request->era);
    return 0;
}

static int check_hints(enum opcode opcode, const struct kvr_request *request, struct error *error)
{
    if (opcode != OP_HINT && (request->hints || request->keep_ns))
        return FAIL(error, EINVAL, "hints and keep_ns are for a hint, not a %s",
                    opcode_name(opcode));
    if (opcode != OP_HINT)
        return 0;
    uint64_t unknown = request->hints & ~(uint64_t)ALL_HINT_FLAGS;
    if (unknown)
        return FAIL(error, EINVAL,
                    "hint %#" PRIx64 " is unknown to libkvring " KVRING_VERSION "; upgrade it",
                    unknown);
    const char *conflict = hint_conflict((uint32_t)request->hints, request->keep_ns);
    return conflict ? FAIL(error, EINVAL, "%s", conflict) : 0;
}

static int check_annexes(const struct attach_spec *engine, enum opcode opcode,
                         const struct kvr_request *request, struct error *error)
{
    if (!request->annexes && !request->annex_sizes)
        return 0;
    if (opcode != OP_SAVE)
        return FAIL(error, EINVAL, "annexes are for a save, not a %s", opcode_name(opcode));
    if (!request->annex_sizes ||
        (!request->annexes && request_annex_bytes(request, request->key_count)))
        return FAIL(error, EINVAL, "a save with annexes needs both annexes and annex_sizes");
    for (uint32_t i = 0; i < request->key_count; i++) {
        if (request->annex_sizes[i] > MAX_ANNEX_BYTES)
            return FAIL(error, E2BIG, "annex %u has %u bytes; the limit is %u", i,
                        request->annex_sizes[i], MAX_ANNEX_BYTES);
    }
    uint64_t bytes = request_annex_bytes(request, request->key_count);
    uint64_t words = attach_block_count(engine, request->key_count) + request->key_count;
    uint64_t other_bytes = words * sizeof(uint32_t) + request->key_count +
                           request_key_bytes(request, request->key_count) + MAX_KEY_BYTES +
                           MAX_TAG_BYTES;
    if (bytes + other_bytes > ARENA_BYTES)
        return FAIL(error, E2BIG,
                    "with %" PRIu64
                    " bytes of annexes the request is over 16 MiB; save it in parts",
                    bytes);
    return 0;
}

static int check(const struct attach_request *attach, enum opcode opcode,
                 const struct kvr_request *request, struct error *error)
{
    if (check_flags(opcode, request, error) || check_terms(opcode, request, error) ||
        check_hints(opcode, request, error))
        return -EINVAL;
    if ((uint64_t)request->key_count + request->first_key > MAX_KEYS)
        return FAIL(error, E2BIG, "%" PRIu64 " keys are more than the limit of %u a request",
                    (uint64_t)request->key_count + request->first_key, MAX_KEYS);
    if (opcode == OP_LOAD && (request->first_key % attach->key_step != 0))
        return FAIL(error, EINVAL, "a load cannot begin at key %u, which is not a multiple of %u",
                    request->first_key, attach->key_step);
    if ((opcode != OP_LOAD && check_keys(request, error)) ||
        (opcode == OP_SAVE && request->parent &&
         check_key_size("the parent", request->parent_bytes, error)))
        return -EINVAL;
    int code = check_annexes(&attach->engine, opcode, request, error);
    return code || opcode_searches(opcode) ? code : check_blocks(&attach->engine, request, error);
}

/* ---- Writing ---- */

uint64_t request_key_bytes(const struct kvr_request *request, uint32_t key_count)
{
    uint64_t bytes = (uint64_t)key_count * request->key_bytes;
    for (uint32_t i = 0; request->key_bytes == 0 && i < key_count; i++)
        bytes += request->key_sizes[i];
    return bytes;
}

uint64_t request_annex_bytes(const struct kvr_request *request, uint32_t key_count)
{
    uint64_t bytes = 0;
    for (uint32_t i = 0; request->annex_sizes && i < key_count; i++)
        bytes += request->annex_sizes[i];
    return bytes;
}

/* The lengths of the parts of a submission's arguments, in their order. */
struct parts {
    size_t blocks, lengths, sizes, parent, tag;
};

static struct parts parts_of(const kvr_client *client, const struct submission *entry)
{
    uint64_t block_count =
        moves_bytes(entry->opcode) ? attach_block_count(&client->attach.engine, entry->count) : 0;
    return (struct parts){
        .blocks = block_count * sizeof(uint32_t),
        .lengths = submission_has_annexes(entry) ? entry->count * sizeof(uint32_t) : 0,
        .sizes = entry->opcode != OP_LOAD && entry->key_bytes == 0 ? entry->count : 0,
        .parent = entry->parent_bytes,
        .tag = entry->opcode == OP_SAVE ? entry->tag_bytes : 0,
    };
}

static struct submission entry_of(const kvr_client *client, enum opcode opcode,
                                  const struct kvr_request *request)
{
    bool reads_ahead = opcode == OP_PREFETCH || opcode == OP_HINT;
    int64_t default_ns = moves_bytes(opcode) ? DEFAULT_COPY_NS
                         : reads_ahead       ? DEFAULT_PREFETCH_NS
                                             : DEFAULT_LOOKUP_NS;
    struct submission entry = {
        .opcode = (uint8_t)opcode,
        .flags = (request->flags & KVR_BY_LAYER ? SUBMIT_BY_LAYER : 0) |
                 (request->flags & KVR_RAM_ONLY ? SUBMIT_RAM_ONLY : 0),
        .count = request->key_count,
        .timeout_ns = request->timeout_ns ? request->timeout_ns : default_ns,
    };
    if (opcode == OP_LOAD) {
        entry.first = request->first_key;
        entry.lease = request->lease.number;
    } else if (entry.count > 0) {
        entry.key_bytes = (uint8_t)request->key_bytes;
        entry.parent_bytes =
            (uint8_t)(opcode == OP_SAVE && request->parent ? request->parent_bytes : 0);
        entry.args_bytes = (uint32_t)request_key_bytes(request, entry.count);
    }
    if (opcode == OP_SAVE) {
        entry.tag_bytes = request->erase_tag ? (uint32_t)strlen(request->erase_tag) : 0;
        entry.ttl_ns = request->ttl_ns;
        entry.era =
            request->era && client_era(client) ? (uint32_t)request->era : client_era(client);
    }
    if (request->annex_sizes && client->agreement.features & FEATURE_SUBSCRIBE) {
        entry.flags |= SUBMIT_ANNEXES;
        entry.args_bytes += (uint32_t)request_annex_bytes(request, entry.count);
    }
    if (opcode == OP_HINT) {
        entry.hints = (uint32_t)request->hints;
        entry.keep_ns = request->keep_ns;
    }
    struct parts parts = parts_of(client, &entry);
    entry.args_bytes +=
        (uint32_t)(parts.blocks + parts.lengths + parts.sizes + parts.parent + parts.tag);
    return entry;
}

static unsigned char *put(unsigned char *at, const void *data, size_t bytes)
{
    return bytes && data ? mempcpy(at, data, bytes) : at;
}

/* A lease does not pin what lies before a window, so the sidecar must not be asked for it. */
static void leave_out_before_windows(const struct attach_spec *engine, uint32_t key_count,
                                     uint32_t *blocks)
{
    for (uint32_t g = 0; g < engine->group_count; g++) {
        uint32_t count = key_count / engine->groups[g].span;
        uint32_t window = engine->groups[g].window;
        if (window && count > window)
            memset(blocks, 0xff, (count - window) * sizeof *blocks);
        blocks += count;
    }
}

static void write_arguments(const kvr_client *client, const struct op *op,
                            const struct kvr_request *request)
{
    struct parts parts = parts_of(client, &op->entry);
    unsigned char *start = op_arguments(client, op);
    unsigned char *at = put(start, request->blocks, parts.blocks);
    at = put(at, request->annex_sizes, parts.lengths);
    at = put(at, request->key_sizes, parts.sizes);
    at = put(at, request->parent, parts.parent);
    at = put(at, request->erase_tag, parts.tag);
    size_t annex_bytes = parts.lengths ? request_annex_bytes(request, request->key_count) : 0;
    at = put(at, request->keys, op->entry.args_bytes - (size_t)(at - start) - annex_bytes);
    put(at, request->annexes, annex_bytes);
    if (op->entry.opcode == OP_LOAD)
        leave_out_before_windows(&client->attach.engine, request->key_count, (uint32_t *)start);
}

struct kvr_request request_of(const kvr_client *client, const struct op *op,
                              char tag[static MAX_TAG_BYTES + 1])
{
    struct parts parts = parts_of(client, &op->entry);
    const unsigned char *start = op->staged_arguments;
    const unsigned char *sizes = start + parts.blocks + parts.lengths;
    bool is_save = op->entry.opcode == OP_SAVE;
    memcpy(tag, sizes + parts.sizes + parts.parent, parts.tag);
    tag[parts.tag] = '\0';
    struct kvr_request request = {
        .blocks = (const uint32_t *)start,
        .key_sizes = sizes,
        .parent = parts.parent ? sizes + parts.sizes : NULL,
        .keys = sizes + parts.sizes + parts.parent + parts.tag,
        .key_bytes = op->entry.key_bytes,
        .key_count = op->entry.count,
        .parent_bytes = op->entry.parent_bytes,
        .first_key = is_save ? 0 : op->entry.first,
        .lease = {op->boot_id, is_save ? 0 : op->entry.lease},
        .erase_tag = parts.tag ? tag : NULL,
        .ttl_ns = is_save ? op->entry.ttl_ns : 0,
        .era = op->entry.era,
        .timeout_ns = op->entry.timeout_ns,
    };
    if (parts.lengths) {
        request.annex_sizes = (const uint32_t *)(start + parts.blocks);
        request.annexes =
            (const char *)request.keys + request_key_bytes(&request, request.key_count);
    }
    return request;
}

struct op *request_submit(kvr_client *client, enum opcode opcode, const struct kvr_request *request,
                          enum op_owner owner)
{
    ops_reap(client);
    struct submission entry = entry_of(client, opcode, request);
    struct op *op = op_begin(client, &entry, owner);
    if (!op)
        return NULL;
    op->result.tag = request->tag;
    if (!client_is_served(client)) {
        op_return(client, op, -ENOTCONN, 0,
                  client->stalled ? "the sidecar does not answer" : "no sidecar is attached");
        return op;
    }
    if (!sidecar_knows(client, opcode)) {
        static const char *const reasons[OP_COUNT] = {
            [OP_PROBE] = "the sidecar cannot probe; upgrade kvringd",
            [OP_PREFETCH] = "the sidecar cannot prefetch; upgrade kvringd",
            [OP_HINT] = "the sidecar takes no hints; upgrade kvringd",
        };
        op_return(client, op, -EOPNOTSUPP, 0, reasons[opcode]);
        return op;
    }
    if ((request->erase_tag || request->ttl_ns) && !(client->agreement.features & FEATURE_ERASE)) {
        op_return(client, op, -EOPNOTSUPP, 0,
                  "the sidecar could not erase these blocks or let them expire; upgrade kvringd");
        return op;
    }
    /* A lease number means something only to the sidecar that gave it. */
    if (opcode == OP_LOAD && request->lease.boot_id != client->boot_id) {
        op_return(client, op, -ESTALE, 0, "the lease is not from the running sidecar");
        return op;
    }
    if (entry.args_bytes > 0)
        write_arguments(client, op, request);
    op->stream = request->stream;
    if (!(request->flags & KVR_FENCED))
        op_start(client, op);
    return op;
}

/* ---- The public calls ---- */

static int submit(kvr_client *client, enum opcode opcode, const struct kvr_request *request,
                  kvr_op *id)
{
    if (!id)
        return FAIL(api_error(), EINVAL, "a %s needs a place for its id", opcode_name(opcode));
    int code = client_enter(client);
    if (code != 0)
        return code;
    if (opcode != OP_PING && (code = check(&client->attach, opcode, request, api_error())) != 0)
        return client_leave(client, code);
    const struct op *op = request_submit(client, opcode, request, OWNER_CALLER);
    if (!op && client->stalled)
        return client_leave(client, FAIL(api_error(), ENOTCONN, "the sidecar does not answer"));
    if (!op)
        return client_leave(
            client, FAIL(api_error(), EAGAIN, "too much is in flight; collect an operation first"));
    *id = op->entry.id;
    return client_leave(client, 0);
}

static int read_and_submit(kvr_client *client, enum opcode opcode, const struct kvr_request *given,
                           kvr_op *id)
{
    struct kvr_request request;
    int code = api_read_struct(&request, sizeof request, FIRST_REQUEST_BYTES, given, "kvr_request");
    return code ? code : submit(client, opcode, &request, id);
}

int kvr_probe(kvr_client *client, const struct kvr_request *request, kvr_op *op)
{
    return read_and_submit(client, OP_PROBE, request, op);
}

int kvr_prefetch(kvr_client *client, const struct kvr_request *request, kvr_op *op)
{
    return read_and_submit(client, OP_PREFETCH, request, op);
}

int kvr_hint(kvr_client *client, const struct kvr_request *request, kvr_op *op)
{
    return read_and_submit(client, OP_HINT, request, op);
}

int kvr_lookup(kvr_client *client, const struct kvr_request *request, kvr_op *op)
{
    return read_and_submit(client, OP_LOOKUP, request, op);
}

int kvr_save(kvr_client *client, const struct kvr_request *request, kvr_op *op)
{
    return read_and_submit(client, OP_SAVE, request, op);
}

int kvr_load(kvr_client *client, const struct kvr_request *request, kvr_op *op)
{
    return read_and_submit(client, OP_LOAD, request, op);
}

int kvr_ping(kvr_client *client, kvr_op *op)
{
    static const struct kvr_request empty;
    return submit(client, OP_PING, &empty, op);
}

int kvr_release(kvr_client *client, struct kvr_lease lease)
{
    int code = client_enter(client);
    if (code != 0)
        return code;
    ops_reap(client);
    ops_release_lease(client, lease);
    return client_leave(client, 0);
}

int kvr_retire(kvr_client *client)
{
    int code = client_enter(client);
    if (code != 0)
        return code;
    ops_reap(client);
    ops_retire(client);
    return client_leave(client, 0);
}
