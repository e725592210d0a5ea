/* What another sidecar sends: an ask, a grant, and either side of a link without a card. */
#include <stdlib.h>

#include "sidecar/peer/core/protocol.h"
#include "sidecar/peer/link.h"
#include "tests/fuzz/fuzz.h"

#define FRAME_HEADER_BYTES 8
#define DATE_MS INT64_C(1800000000000)

enum part {
    ASK,
    GRANT,
    STAMPED_GRANT,
    OWNER,
    REQUESTER,
    PARTS
};

static struct read_batch asked;
static uint32_t granted_blocks;

static void note_answered(struct cluster_hooks *hooks, struct remote_read *read)
{
    (void)hooks;
    granted_blocks = read->batch.delivered;
}

static void note_released(struct cluster_hooks *hooks, struct remote_read *read)
{
    (void)hooks, (void)read;
}

static void note_changed(struct cluster_hooks *hooks, const struct block_name *name)
{
    (void)hooks, (void)name;
}

/* Also sets `asked` to a batch of what it holds. */
static struct store *open_owner(void)
{
    static struct cluster_hooks hooks = {
        .changed = note_changed, .answered = note_answered, .released = note_released};
    static struct segment_list segments;
    struct store *store = fuzz_store_open(&hooks);
    struct member *member = fuzz_join(store, fuzz_worker());
    fuzz_run_keys(store, fuzz_worker(), member, OP_SAVE, 2);
    struct instance_view view = store_view_member(member).instance;
    segments = view.geometry->groups->segments;
    asked = (struct read_batch){.id = *view.namespace_id,
                                .count = 2,
                                .shapes = {{1, &segments}},
                                .blocks = {{{1}, 0, IN_RAM}, {{2}, 0, IN_RAM}}};
    store_leave(store, member);
    return store;
}

static bool take_ask(struct reader *body)
{
    static struct remote_read read;
    struct error error;
    uint64_t ask;
    int64_t timeout_ns;
    read = (struct remote_read){0};
    granted_blocks = 0;
    if (protocol_read_ask(body, &ask, &read, &timeout_ns, &error) == 0) {
        struct store *store = open_owner();
        struct wire wire = {.fd = -1, .agreement.features = CLUSTER_FEATURES};
        store_begin_remote_read(store, &read);
        protocol_write_grant(&wire, (struct pin){ask}, &read.batch, DATE_MS);
        wire_close(&wire, NULL);
        store_end_remote_read(store, &read);
        fuzz_store_close(store);
    }
    for (uint32_t g = 0; g < MAX_GROUPS; g++)
        free(read.segments[g]);
    return granted_blocks > 0;
}

static bool run_link(enum part part, struct reader input, struct writer *sent)
{
    static char pages[2 * PAGE_BYTES];
    static struct pool pool = {.pages = pages, .page_count = 2};
    static struct nics *nics;
    static const struct extent extent = {1, 1};
    struct error error;
    if (!nics)
        MUST(nics_open(&nics, &(struct nic_config){{{"none"}, 1}}, &error) == 0 &&
             nics_start(nics, &pool, &error) == 0);
    struct wire wire = wire_open(fuzz_socket_open(input));
    struct link *link;
    int64_t deadline_ns = clock_now_ns() + SECOND;
    int code = (part == OWNER ? link_accept : link_dial)(&link, nics, &wire, deadline_ns, &error);
    if (code == 0) {
        code = part == OWNER ? link_send(link, &extent, 1, deadline_ns, &error)
                             : link_pull(link, &(struct pull){&extent, 1}, deadline_ns, &error);
        link_close(link);
    }
    wire_flush(&wire, 0, &error);
    wire_close(&wire, NULL);
    fuzz_socket_close(sent);
    return code == 0;
}

static uint32_t features_of(enum part part)
{
    return part == STAMPED_GRANT ? CLUSTER_STAMPS : 0;
}

bool fuzz_try(struct reader input)
{
    enum part part = read_u8(&input) % PARTS;
    if (part == ASK)
        return take_ask(&input);
    if (part >= OWNER)
        return run_link(part, input, NULL);
    static struct read_batch batch;
    batch = asked;
    int granted =
        protocol_read_grant(&input, features_of(part), &batch, DATE_MS, &(struct error){""});
    MUST(granted <= (int)asked.count);
    for (int i = 0; i < granted; i++) {
        const struct block_stamp *stamp = &batch.blocks[i].stamp;
        MUST(stamp->saved_ms >= 0 && stamp->saved_ms < DATE_MS);
        MUST(stamp->expires_ms == 0 || stamp->expires_ms >= DATE_MS);
    }
    return granted > 0;
}

/* The two sides take turns, each starting afresh with all that the other has said so far. */
static void write_conversation(enum part listener, struct writer *out)
{
    struct writer said[2] = {0};
    for (unsigned turn = 0; turn < 8; turn++) {
        const struct writer *heard = &said[!(turn % 2)];
        said[turn % 2].bytes = 0;
        run_link(OWNER + turn % 2, (struct reader){heard->data, heard->bytes}, &said[turn % 2]);
    }
    write_bytes(out, said[listener == OWNER].data, said[listener == OWNER].bytes);
    free(said[0].data);
    free(said[1].data);
}

bool fuzz_example(unsigned number, struct writer *out)
{
    write_bytes(out, &number, 1);
    if (number >= OWNER) {
        write_conversation(number, out);
        return true;
    }
    struct wire wire = {.fd = -1, .agreement.features = features_of(number)};
    size_t skipped = FRAME_HEADER_BYTES + (number != ASK) * sizeof(struct pin);
    fuzz_store_close(open_owner());
    asked.delivered = 1;
    if (number == ASK)
        protocol_write_ask(&wire, 1, &asked, ANY_TIER, SECOND);
    else
        protocol_write_grant(&wire, (struct pin){0}, &asked, DATE_MS);
    write_bytes(out, wire.out.data + skipped, wire.out.bytes - skipped);
    wire_close(&wire, NULL);
    return true;
}
