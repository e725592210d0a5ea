/*
 * An engine that stays attached, and answers each line of its input with one line.
 * `save N` stores the blocks of prompt N, whose bytes follow from N. `load N` checks them.
 */
#include <kvring.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BLOCKS 32
#define BLOCK_WORDS 16384
#define WORDS ((uint64_t)BLOCKS * BLOCK_WORDS)
#define TIMEOUT_NS 20000000000

static uint64_t word_of(uint64_t prompt, uint64_t index)
{
    return ~index * index + prompt + 1;
}

static struct kvr_result run(kvr_client *client, const struct kvr_request *request,
                             int (*submit)(kvr_client *, const struct kvr_request *, kvr_op *))
{
    struct kvr_result result = {0};
    kvr_op op;
    if (submit(client, request, &op) == 0)
        kvr_wait(client, op, KVR_FOREVER, &result);
    return result;
}

static void load(kvr_client *client, struct kvr_request *request, uint64_t *words, uint64_t prompt)
{
    memset(words, 0, sizeof *words * WORDS);
    struct kvr_result hit = run(client, request, kvr_lookup);
    request->lease = hit.lease;
    if (hit.count < BLOCKS || run(client, request, kvr_load).count < BLOCKS) {
        puts("miss");
    } else {
        uint64_t wrong = 0;
        for (uint64_t i = 0; i < WORDS; i++)
            wrong += words[i] != word_of(prompt, i);
        printf("%u from RAM, %u from SSD, %u from peers, %llu wrong\n",
               hit.hit_blocks[KVR_SOURCE_RAM], hit.hit_blocks[KVR_SOURCE_SSD],
               hit.hit_blocks[KVR_SOURCE_PEER_RAM] + hit.hit_blocks[KVR_SOURCE_PEER_SSD],
               (unsigned long long)wrong);
    }
    kvr_release(client, hit.lease);
}

int main(void)
{
    uint64_t *words, keys[BLOCKS];
    uint32_t blocks[BLOCKS];
    kvr_client *client;
    if (kvr_alloc(sizeof *words * WORDS, (void **)&words) != 0)
        return 1;
    struct kvr_run layer = {words, sizeof *words * BLOCK_WORDS, sizeof *words * BLOCK_WORDS};
    struct kvr_group group = {.runs = &layer, .run_count = 1, .block_count = BLOCKS};
    struct kvr_attach_options options = {sizeof options, .groups = &group, .group_count = 1,
                                         .timeout_ns = TIMEOUT_NS};
    if (kvr_attach(&options, &client) != 0)
        return 1;
    for (char line[64] = ""; fgets(line, sizeof line, stdin); fflush(stdout)) {
        uint64_t prompt = strtoull(line + strlen("save"), NULL, 10);
        for (uint32_t i = 0; i < BLOCKS; i++) {
            keys[i] = prompt * BLOCKS + i;
            blocks[i] = i;
        }
        struct kvr_request request = {sizeof request,
                                      keys,
                                      .key_bytes = sizeof *keys,
                                      .key_count = BLOCKS,
                                      .blocks = blocks,
                                      .timeout_ns = TIMEOUT_NS};
        if (strncmp(line, "save", strlen("save")) == 0) {
            for (uint64_t i = 0; i < WORDS; i++)
                words[i] = word_of(prompt, i);
            printf("saved %u\n", run(client, &request, kvr_save).count);
        } else {
            load(client, &request, words, prompt);
        }
    }
    kvr_close(client);
    return 0;
}
