/* What only a C caller can get wrong. None of it needs a sidecar. */
#include <errno.h>
#include <kvring.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "base/util.h"
#include "sidecar/store/blocks/key.h"
#include "tests/unit/suites.h"

static struct kvr_run run = {.block_stride = 1024, .length = 1024};
static struct kvr_group group = {.runs = &run, .run_count = 1, .block_count = 4};
static struct kvr_attach_options options = {
    .size = sizeof options, .socket = "/nonexistent/socket", .groups = &group, .group_count = 1};
static kvr_client *client;

START_TEST(a_run_that_leaves_its_allocation_is_refused)
{
    ck_assert_int_eq(kvr_alloc(4095, &run.start), 0);
    ck_assert_int_eq(kvr_attach(&options, &client), -ERANGE);
    ck_assert_contains(kvr_last_error(), "run 0 of group 0 leaves its memory of 4095 bytes");
    ck_assert_int_eq(kvr_free(run.start), 0);
    ck_assert_int_eq(kvr_free(run.start), -EINVAL);
}

START_TEST(memory_that_the_host_cannot_read_is_refused_and_not_touched)
{
    run.start = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ck_assert_int_eq(kvr_attach(&options, &client), -EINVAL);
    ck_assert_contains(kvr_last_error(), "neither the host's nor a GPU's");
}

START_TEST(a_longer_struct_is_taken_only_if_its_new_fields_are_zero)
{
    ck_assert_int_eq(kvr_alloc(4096, &run.start), 0);
    struct {
        struct kvr_attach_options known;
        uint64_t future;
    } newer = {options, 1};
    newer.known.size = sizeof newer;
    ck_assert_int_eq(kvr_attach(&newer.known, &client), -E2BIG);
    newer.future = 0;
    ck_assert_int_eq(kvr_attach(&newer.known, &client), 0);
    kvr_close(client);
    options.size = 0;
    ck_assert_int_eq(kvr_attach(&options, &client), -EINVAL);
    kvr_free(run.start);
}

START_TEST(structs_of_the_first_release_are_long_enough_and_shorter_ones_are_not)
{
    ck_assert_int_eq(kvr_alloc(4096, &run.start), 0);
    options.size = offsetof(struct kvr_attach_options, poll_ns) + sizeof options.poll_ns - 1;
    ck_assert_int_eq(kvr_attach(&options, &client), -EINVAL);
    options.size++;
    ck_assert_int_eq(kvr_attach(&options, &client), 0);

    kvr_op op;
    struct kvr_request request = {.keys = "12345678", .key_bytes = 8, .key_count = 1};
    request.size = offsetof(struct kvr_request, stream) + sizeof request.stream - 1;
    ck_assert_int_eq(kvr_lookup(client, &request, &op), -EINVAL);
    request.size++;
    ck_assert_int_eq(kvr_lookup(client, &request, &op), 0);

    struct kvr_status status;
    status.size = offsetof(struct kvr_status, staged_because) + sizeof status.staged_because - 1;
    ck_assert_int_eq(kvr_get_status(client, &status), -EINVAL);
    status.size++;
    ck_assert_int_eq(kvr_get_status(client, &status), 0);
    kvr_close(client);
    kvr_free(run.start);
}

START_TEST(an_allocation_that_fails_says_why)
{
    void *memory;
    ck_assert_int_eq(kvr_alloc(0, &memory), -EINVAL);
    ck_assert_int_eq(kvr_alloc(SIZE_MAX, &memory), -ENOMEM);
    struct rlimit descriptors;
    getrlimit(RLIMIT_NOFILE, &descriptors);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, descriptors.rlim_max});
    int code = kvr_alloc(4096, &memory);
    setrlimit(RLIMIT_NOFILE, &descriptors);
    ck_assert_int_eq(code, -EMFILE);
    ck_assert_contains(kvr_last_error(), "Too many open files");
}

START_TEST(each_operation_is_collected_once_and_their_number_is_bounded)
{
    ck_assert_int_eq(kvr_alloc(4096, &run.start), 0);
    ck_assert_int_eq(kvr_attach(&options, &client), 0);
    ck_assert_int_eq(kvr_free(run.start), 0);
    struct kvr_request request = {
        .size = sizeof request, .keys = "12345678", .key_bytes = 8, .key_count = 1};
    struct kvr_result result;
    kvr_op op = 0;
    for (; request.tag < KVR_MAX_OPERATIONS; request.tag++)
        ck_assert_int_eq(kvr_lookup(client, &request, &op), 0);
    ck_assert_int_eq(kvr_lookup(client, &request, &op), -EAGAIN);
    for (uint64_t tag = 0; tag < KVR_MAX_OPERATIONS; tag++) {
        ck_assert_int_eq(kvr_poll(client, &result), 1);
        ck_assert(result.tag == tag && result.status == -ENOTCONN && result.count == 0);
    }
    ck_assert_int_eq(kvr_poll(client, &result), 0);
    ck_assert_int_eq(kvr_wait(client, op, 0, &result), -ENOENT);
    ck_assert_int_eq(kvr_save(client, &request, &op), -EINVAL);
    ck_assert_int_eq(kvr_lookup(NULL, &request, &op), -EINVAL);
    ck_assert_int_eq(kvr_lookup(client, NULL, &op), -EINVAL);
    kvr_close(client);
}

START_TEST(a_flag_that_is_unknown_or_misplaced_is_refused_by_name)
{
    ck_assert_int_eq(kvr_alloc(4096, &run.start), 0);
    ck_assert_int_eq(kvr_attach(&options, &client), 0);
    kvr_op op;
    struct kvr_request request = {.size = sizeof request, .flags = KVR_RAM_ONLY};
    ck_assert_int_eq(kvr_lookup(client, &request, &op), 0);
    ck_assert_int_eq(kvr_prefetch(client, &request, &op), -EINVAL);
    ck_assert_contains(kvr_last_error(), "KVR_RAM_ONLY is for a lookup, not a prefetch");
    request.flags = KVR_BY_LAYER;
    ck_assert_int_eq(kvr_probe(client, &request, &op), -EINVAL);
    ck_assert_contains(kvr_last_error(), "KVR_BY_LAYER is for a load, not a probe");
    request.flags = KVR_FENCED | 0x40;
    ck_assert_int_eq(kvr_lookup(client, &request, &op), -EINVAL);
    ck_assert_contains(kvr_last_error(), "flag 0x40 is unknown");
    kvr_close(client);
    kvr_free(run.start);
}

START_TEST(a_hint_that_is_unknown_or_misplaced_is_refused_by_name)
{
    ck_assert_int_eq(kvr_alloc(4096, &run.start), 0);
    ck_assert_int_eq(kvr_attach(&options, &client), 0);
    struct kvr_request request = {.size = sizeof request, .hints = KVR_HINT_SOON | 0x100};
    kvr_op op;
    ck_assert_int_eq(kvr_hint(client, &request, &op), -EINVAL);
    ck_assert_contains(kvr_last_error(), "hint 0x100 is unknown");
    request.hints = KVR_HINT_SOON;
    ck_assert_int_eq(kvr_lookup(client, &request, &op), -EINVAL);
    ck_assert_contains(kvr_last_error(), "are for a hint, not a lookup");
    request.keep_ns = 1;
    ck_assert_int_eq(kvr_hint(client, &request, &op), -EINVAL);
    ck_assert_contains(kvr_last_error(), "only a keep has a time");
    request.hints = KVR_HINT_KEEP;
    ck_assert_int_eq(kvr_hint(client, &request, &op), 0);
    request.keep_ns = -1;
    ck_assert_int_eq(kvr_hint(client, &request, &op), -EINVAL);
    ck_assert_contains(kvr_last_error(), "cannot be negative");
    kvr_close(client);
    kvr_free(run.start);
}

START_TEST(a_status_of_the_first_release_is_not_written_past_its_end)
{
    ck_assert_int_eq(kvr_alloc(4096, &run.start), 0);
    ck_assert_int_eq(kvr_attach(&options, &client), 0);
    struct kvr_status status = {.size = offsetof(struct kvr_status, protocol_version),
                                .features = 77};
    ck_assert_int_eq(kvr_get_status(client, &status), 0);
    ck_assert_uint_eq(status.features, 77);
    status.size = sizeof status;
    ck_assert_int_eq(kvr_get_status(client, &status), 0);
    ck_assert_uint_eq(status.features, 0);
    ck_assert_int_eq(kvr_retire(client), 0);
    ck_assert_int_eq(kvr_shutdown(client, KVR_FOREVER), 0);
    ck_assert_int_eq(kvr_shutdown(client, 0), 0);
    kvr_close(client);
    kvr_free(run.start);
}

START_TEST(a_block_id_is_the_sidecars_fold_for_keys_of_every_length)
{
    uint8_t key[KVR_MAX_KEY_BYTES + 1], id[KVR_BLOCK_ID_BYTES];
    uint64_t seed = 1;
    for (size_t round = 0; round < 1000; round++) {
        size_t bytes = KVR_MIN_KEY_BYTES + round % (KVR_MAX_KEY_BYTES - KVR_MIN_KEY_BYTES + 1);
        struct key folded;
        for (size_t i = 0; i < sizeof key; i++)
            key[i] = (uint8_t)random_below(&seed, 256);
        key_fold(&folded, key, bytes, 1);
        ck_assert_int_eq(kvr_block_id(key, bytes, id), 0);
        ck_assert_mem_eq(id, &folded, sizeof id);
    }
    ck_assert_int_eq(kvr_block_id(key, sizeof key, id), -EINVAL);
    ck_assert_contains(kvr_last_error(), "the key has 65 bytes");
}

START_TEST(a_subscription_begins_with_a_reset_and_ends_with_its_client)
{
    kvr_subscription *stopped, *left;
    struct kvr_event event;
    struct kvr_attach_options scheduler = {
        .size = sizeof scheduler, .socket = options.socket, .instance = "engine"};
    ck_assert_int_eq(kvr_attach(&scheduler, &client), 0);
    ck_assert_int_eq(kvr_subscribe(client, 2, &left), -EINVAL);
    ck_assert_contains(kvr_last_error(), "flag 0x2 is unknown");
    ck_assert_int_eq(kvr_subscribe(client, KVR_WITH_ANNEXES, &left), 0);
    ck_assert_int_eq(kvr_subscribe(client, 0, &stopped), 0);
    ck_assert_int_eq(kvr_subscription_read(left, &event, 0, 0), -EINVAL);
    ck_assert_int_eq(kvr_subscription_read(left, &event, 1, 0), 1);
    ck_assert_uint_eq(event.kind, KVR_EVENT_RESET);
    ck_assert_int_eq(kvr_subscription_stop(stopped), 0);
    ck_assert_int_eq(kvr_subscription_read(stopped, &event, 1, KVR_FOREVER), -ESHUTDOWN);
    kvr_unsubscribe(stopped);
    ck_assert_int_eq(kvr_subscription_read(left, &event, 1, 0), 0);
    ck_assert_int_eq(kvr_shutdown(client, KVR_FOREVER), 0);
    ck_assert_int_eq(kvr_subscription_read(left, &event, 1, KVR_FOREVER), -ESHUTDOWN);
    kvr_close(client);
}

void add_api_tests(TCase *tests)
{
    tcase_add_test(tests, a_block_id_is_the_sidecars_fold_for_keys_of_every_length);
    tcase_add_test(tests, a_subscription_begins_with_a_reset_and_ends_with_its_client);
    tcase_add_test(tests, a_run_that_leaves_its_allocation_is_refused);
    tcase_add_test(tests, memory_that_the_host_cannot_read_is_refused_and_not_touched);
    tcase_add_test(tests, a_longer_struct_is_taken_only_if_its_new_fields_are_zero);
    tcase_add_test(tests, structs_of_the_first_release_are_long_enough_and_shorter_ones_are_not);
    tcase_add_test(tests, an_allocation_that_fails_says_why);
    tcase_add_test(tests, each_operation_is_collected_once_and_their_number_is_bounded);
    tcase_add_test(tests, a_flag_that_is_unknown_or_misplaced_is_refused_by_name);
    tcase_add_test(tests, a_hint_that_is_unknown_or_misplaced_is_refused_by_name);
    tcase_add_test(tests, a_status_of_the_first_release_is_not_written_past_its_end);
}
