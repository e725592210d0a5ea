/*
 * A table without seals, as if all damage had passed them. Whatever is taken up from it is used,
 * and then evicted. The input also damages what the eviction policy had learnt.
 */
#include "base/clock.h"
#include "tests/fuzz/fuzz.h"

#define KEYS 4
#define EXTRAS (2 * KEYS)
#define LEARNT_FAULTS 16

static uint32_t use(struct store *store, unsigned opcode, uint32_t count)
{
    struct member *member = fuzz_join(store, fuzz_worker());
    struct request request = fuzz_run_keys(store, fuzz_worker(), member, opcode, count);
    store_leave(store, member);
    return request.count;
}

struct learnt_fault {
    uint16_t word, words;
    uint32_t flips;
};

/* It is longer than any input, so that names runs of words, and the bits to flip in each. */
static void damage_learnt(struct reader *input)
{
    static alignas(uint64_t) uint32_t sound[LEARNT_SLOT_BYTES / 4], damaged[COUNT_OF(sound)];
    if (!fuzz_learnt) {
        fuzz_learnt = (char *)sound;
        fuzz_store_close(fuzz_store_open(NULL));
    }
    fuzz_learnt = memcpy(damaged, sound, sizeof sound);
    for (unsigned i = 0; i < LEARNT_FAULTS; i++) {
        struct learnt_fault fault;
        read_bytes(input, &fault, sizeof fault);
        for (size_t at = fault.word; at < MIN(fault.word + fault.words + 1U, COUNT_OF(sound)); at++)
            damaged[at] ^= fault.flips;
    }
}

bool fuzz_try(struct reader input)
{
    struct table_image *image = fuzz_table();
    damage_learnt(&input);
    image->slots_made = read_u32(&input);
    read_bytes(&input, image->namespaces, sizeof *image->namespaces);
    read_bytes(&input, fuzz_extras(), EXTRAS * sizeof(struct block_extra));
    size_t slot_bytes = input.left;
    read_bytes(&input, image->slots, slot_bytes);
    struct store *store = fuzz_store_open(NULL);
    struct namespace_view view;
    if (store_view_namespace(store, 0, &view))
        MUST(strlen(view.tenant) < TENANT_NAME_BYTES && strlen(view.label) < LABEL_BYTES);
    uint32_t probed = use(store, OP_PROBE, KEYS), hit = use(store, OP_LOOKUP, KEYS);
    MUST(probed == hit);
    use(store, OP_SAVE, 16 * KEYS);
    store_tick(store, SECOND); /* it learns in a tick */
    fuzz_store_close(store);
    memset(image->slots, 0, slot_bytes);
    memset(fuzz_extras(), 0, EXTRAS * sizeof(struct block_extra));
    return hit == KEYS;
}

bool fuzz_example(unsigned number, struct writer *out)
{
    struct store *store = fuzz_store_open(NULL);
    const struct table_image *image = fuzz_table();
    use(store, OP_SAVE, KEYS);
    write_bytes(out, (struct learnt_fault[LEARNT_FAULTS]){0},
                LEARNT_FAULTS * sizeof(struct learnt_fault));
    write_u32(out, image->slots_made);
    write_bytes(out, image->namespaces, sizeof *image->namespaces);
    write_bytes(out, fuzz_extras(), EXTRAS * sizeof(struct block_extra));
    write_bytes(out, image->slots, image->slots_made * sizeof *image->slots);
    fuzz_store_close(store);
    return number == 0;
}
