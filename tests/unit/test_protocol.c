#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/mapping.h"
#include "shmipc/attach.h"
#include "shmipc/claim.h"
#include "shmipc/doorbell.h"
#include "shmipc/message.h"
#include "shmipc/ring.h"
#include "tests/unit/suites.h"

#define TRIPS 20000

static struct channel *channel;
static int event_fd;

/* Never polls and has no timeout, so one lost wake-up hangs the test. */
static void *answer_from_sleep(void *unused)
{
    struct ipc_ring_end in = {&channel->submissions}, out = {&channel->completions};
    struct submission entry;
    eventfd_t rings;
    while (in.position < TRIPS) {
        doorbell_sidecar_sleeps(&channel->sidecar_sleeps, true);
        if (ipc_ring_peek(&in) == IPC_RING_EMPTY)
            eventfd_read(event_fd, &rings);
        doorbell_sidecar_sleeps(&channel->sidecar_sleeps, false);
        while (ipc_ring_pop(&in, &entry, sizeof entry) == IPC_RING_ENTRY) {
            struct completion completion = {.id = entry.id, .lease = entry.lease};
            ipc_ring_push(&out, &completion, sizeof completion);
            doorbell_wake_client(channel, -1);
        }
    }
    return unused;
}

START_TEST(entries_arrive_whole_and_in_order_between_sleeping_threads)
{
    channel = mapping_reserve(sizeof *channel);
    event_fd = eventfd(0, 0);
    pthread_t thread;
    pthread_create(&thread, NULL, answer_from_sleep, NULL);
    struct ipc_ring_end out = {&channel->submissions}, in = {&channel->completions};
    uint64_t seed = 1;
    while (in.position < TRIPS) {
        for (uint32_t n = 1 + random_below(&seed, 3); n > 0 && out.position < TRIPS; n--) {
            struct submission entry = {.id = out.position, .lease = mix64(out.position)};
            ipc_ring_push(&out, &entry, sizeof entry);
            doorbell_wake_sidecar(&channel->sidecar_sleeps, event_fd);
        }
        while (in.position < out.position) {
            struct completion completion;
            uint32_t ticket = doorbell_client_sleeps(channel, DOORBELL_FUTEX);
            if (ipc_ring_pop(&in, &completion, sizeof completion) != IPC_RING_ENTRY)
                doorbell_wait(channel, ticket, NEVER);
            else if (completion.id != in.position - 1 || completion.lease != mix64(completion.id))
                ck_abort_msg("entry %lu is wrong", in.position);
        }
    }
    pthread_join(thread, NULL);
    ck_assert_int_eq(ipc_ring_peek(&in), IPC_RING_EMPTY);
    ipc_ring_next_cell(&in)->index = in.position + 2;
    ck_assert_int_eq(ipc_ring_peek(&in), IPC_RING_BROKEN);
}

START_TEST(a_claim_goes_to_one_side_and_to_one_operation)
{
    channel = mapping_reserve(sizeof *channel);
    claim_open(channel, 7);
    ck_assert(claim_take(channel, 7, CLAIM_CANCELLED));
    ck_assert(!claim_take(channel, 7, CLAIM_STARTED));
    claim_open(channel, 7 + IPC_RING_SLOTS);
    ck_assert(!claim_take(channel, 7, CLAIM_STARTED));
    ck_assert(claim_take(channel, 7 + IPC_RING_SLOTS, CLAIM_STARTED));
    ck_assert(!claim_take(channel, 7 + IPC_RING_SLOTS, CLAIM_CANCELLED));
}

START_TEST(a_message_carries_more_descriptors_than_one_send_can)
{
    int pair[2], fds[300];
    char payload[] = "abc";
    struct error error;
    ck_assert_int_eq(socketpair(AF_UNIX, SOCK_STREAM, 0, pair), 0);
    for (size_t i = 0; i < COUNT_OF(fds); i++)
        fds[i] = eventfd((unsigned)i + 1, 0);
    struct message message = {MESSAGE_ATTACH, 3, COUNT_OF(fds), payload, fds};
    ck_assert_int_eq(message_send(pair[0], &message, NEVER, &error), 0);
    ck_assert_int_eq(message_receive(pair[1], &message, NEVER, &error), 0);
    ck_assert_str_eq(message.payload, "abc");
    for (size_t i = 0; i < COUNT_OF(fds); i++) {
        eventfd_t value;
        eventfd_read(message.fds[i], &value);
        ck_assert_uint_eq(value, i + 1);
    }
    message_free(&message);
    ck_assert_int_eq(message_receive(pair[1], &message, 0, &error), -ETIMEDOUT);
}

static bool runs_stay_inside(const struct attach_spec *spec)
{
    for (uint32_t g = 0; g < spec->group_count; g++) {
        for (uint32_t i = 0; i < 4 * spec->groups[g].run_count; i++) {
            const struct run_spec *run = &spec->groups[g].runs[i / 4];
            __int128 at = run->offset;
            at += i & 1 ? (__int128)run->block_stride * (spec->groups[g].block_count - 1) : 0;
            at += i & 2 ? (__int128)run->repeat_stride * (run->repeat - 1) : 0;
            if (at < 0 || at + run->length > spec->regions[run->region].bytes)
                return false;
        }
    }
    return true;
}

START_TEST(a_damaged_attach_message_is_refused_or_stays_in_bounds)
{
    struct region_spec region = {.kind = REGION_HOST, .bytes = 4096};
    struct run_spec runs[] = {{0, 256, 64, 32, 2}, {3840, -256, 0, 128, 1}};
    static struct attach_spec spec;
    spec = (struct attach_spec){.instance = "engine",
                                .note = "",
                                .shard_count = 1,
                                .factor_count = 1,
                                .group_count = 1,
                                .region_count = 1,
                                .run_count = 2,
                                .factors = {{"model", "m"}},
                                .groups = {{"u8", 1, 0, 16, 2, runs}},
                                .regions = &region,
                                .runs = runs};
    struct writer writer = {0};
    attach_encode(&spec, &writer);
    uint64_t seed = 2;
    unsigned accepted = 0;
    for (unsigned trial = 0; trial < 20000; trial++) {
        size_t bytes =
            trial % 10 == 9 ? 1 + random_below(&seed, (uint32_t)writer.bytes - 1) : writer.bytes;
        char *damaged = memcpy(malloc(bytes), writer.data, bytes);
        for (unsigned n = 0; n < trial % 3; n++)
            damaged[random_below(&seed, (uint32_t)bytes)] = (char)random_below(&seed, 256);
        struct error error;
        spec = (struct attach_spec){0};
        int code = attach_decode(damaged, bytes, &spec, &error);
        if (code == 0 ? !runs_stay_inside(&spec) : trial % 3 == 0 && bytes == writer.bytes)
            ck_abort_msg("trial %u was judged wrongly", trial);
        accepted += code == 0;
        attach_spec_free(&spec);
        free(damaged);
    }
    ck_assert(accepted > 6000 && accepted < 16000);
    free(writer.data);
}

void add_protocol_tests(TCase *tests)
{
    tcase_add_test(tests, entries_arrive_whole_and_in_order_between_sleeping_threads);
    tcase_add_test(tests, a_claim_goes_to_one_side_and_to_one_operation);
    tcase_add_test(tests, a_message_carries_more_descriptors_than_one_send_can);
    tcase_add_test(tests, a_damaged_attach_message_is_refused_or_stays_in_bounds);
}
