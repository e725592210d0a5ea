/*
 * A table without seals, as if all damage had passed them. Whatever is taken up from it is used,
 * and then evicted.
 */
#include "tests/fuzz/fuzz.h"

#define KEYS 4
#define EXTRAS (2 * KEYS)

static uint32_t use(struct store *store, unsigned opcode, uint32_t count)
{
    struct member *member = fuzz_join(store, fuzz_worker());
    struct request request = fuzz_run_keys(store, fuzz_worker(), member, opcode, count);
    store_leave(store, member);
    return request.count;
}

bool fuzz_try(struct reader input)
{
    struct table_image *image = fuzz_table();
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
    write_u32(out, image->slots_made);
    write_bytes(out, image->namespaces, sizeof *image->namespaces);
    write_bytes(out, fuzz_extras(), EXTRAS * sizeof(struct block_extra));
    write_bytes(out, image->slots, image->slots_made * sizeof *image->slots);
    fuzz_store_close(store);
    return number == 0;
}
