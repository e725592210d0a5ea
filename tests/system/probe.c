/* Probes, prefetches and looks up as a scheduler in C, and prints each result on a line. */
#include <kvring.h>
#include <stdio.h>
#include <stdlib.h>

#define KEY_BYTES 32
#define MAX_KEY_COUNT 64

typedef int search(kvr_client *client, const struct kvr_request *request, kvr_op *op);

static void check(int code)
{
    if (code < 0) {
        fprintf(stderr, "%s\n", kvr_last_error());
        exit(1);
    }
}

static void show(kvr_client *client, search *submit, const struct kvr_request *request)
{
    kvr_op op;
    struct kvr_result result;
    check(submit(client, request, &op));
    check(kvr_wait(client, op, KVR_FOREVER, &result));
    printf("%d %u %u %u %u %d %d\n", result.status, result.count, result.ram_count, result.found,
           result.hit_pages[KVR_SOURCE_SSD], result.expected_ns > 0, result.lease.number != 0);
    check(kvr_release(client, result.lease));
}

/* The keys come on standard input, and the socket in KVRING_SOCKET. */
int main(void)
{
    static char keys[MAX_KEY_COUNT][KEY_BYTES];
    struct kvr_request request = {.size = sizeof request, .keys = keys, .key_bytes = KEY_BYTES};
    request.key_count = (uint32_t)fread(keys, KEY_BYTES, MAX_KEY_COUNT, stdin);
    request.timeout_ns = KVR_FOREVER;
    struct kvr_request ram_only = request;
    ram_only.flags = KVR_RAM_ONLY;

    kvr_client *client;
    struct kvr_attach_options options = {
        .size = sizeof options, .instance = "engine", .timeout_ns = KVR_FOREVER};
    check(kvr_attach(&options, &client));
    show(client, kvr_probe, &request);
    show(client, kvr_lookup, &ram_only);
    show(client, kvr_prefetch, &request);
    show(client, kvr_lookup, &ram_only);
    kvr_close(client);
    return 0;
}
