#include "tests/sim/origins.h"

#include <stdlib.h>

#define MARK UINT64_C(0xb1)
#define MARK_SHIFT 56
#define SAVE_SHIFT 26
#define KEY_SHIFT 15
#define MODEL_SHIFT 13

#define ROUNDING_NS (10 * MILLISECOND) /* dates are in milliseconds, and each hop rounds them */
#define SPREADING_NS (59 * SECOND)     /* then a host goes by when an erasure was made */
#define SCAN_STRIDE_BYTES 256

static struct origin {
    const struct host *host;
    int64_t began_ns;
    uint32_t era;
} * origins;
static uint32_t origin_count, origin_capacity;

uint32_t chain_class(uint32_t chain)
{
    return chain < CHAINS ? chain % CLASSES : 0;
}

const char *class_tag(uint32_t class)
{
    static const char *const tags[CLASSES] = {NULL, "ann", "bob", "cy"};
    return world.has_tags ? tags[class] : NULL;
}

int64_t class_ttl_ms(uint32_t class)
{
    return class % 2 ? world.save_ttl_ms : 0;
}

uint32_t origins_add(const struct host *host, uint32_t era)
{
    if (origin_count == origin_capacity) {
        origin_capacity = MAX(2 * origin_capacity, 1024);
        struct origin *grown = reallocarray(origins, origin_capacity, sizeof *origins);
        if (!grown)
            abort();
        origins = grown;
    }
    origins[origin_count] = (struct origin){host, world.now_ns, era};
    return origin_count++;
}

void origins_clear(void)
{
    origin_count = 0;
}

/* ---- Words. Word `i` of a segment is its first plus `i`. ---- */

typedef uint64_t word_pair __attribute__((vector_size(16), aligned(8), may_alias));

static uint64_t first_word(const struct segment_name *name, uint64_t save)
{
    return MARK << MARK_SHIFT | save << SAVE_SHIFT | (name->key.high - 1) << KEY_SHIFT |
           (uint64_t)(name->model - models) << MODEL_SHIFT | name->group << 12 | name->shard << 11 |
           name->segment << 9;
}

static uint32_t word_count(const struct segment_name *name)
{
    return name->model->groups[name->group].segment_bytes / (uint32_t)sizeof(uint64_t);
}

void segment_fill(void *bytes, const struct segment_name *name, uint32_t save)
{
    uint64_t first = first_word(name, save);
    uint32_t count = word_count(name);
    word_pair pair = {first, first + 1};
    for (word_pair *at = bytes, *end = at + count / 2; at < end; at++, pair += 2)
        *at = pair;
    ((uint64_t *)bytes)[count - 1] = first + count - 1;
}

bool segment_is_sound(const void *bytes, const struct segment_name *name, uint32_t save)
{
    uint64_t first = first_word(name, save);
    uint32_t count = word_count(name);
    word_pair pair = {first, first + 1}, differences = {0};
    for (const word_pair *at = bytes, *end = at + count / 2; at < end; at++, pair += 2)
        differences |= *at ^ pair;
    return !(differences[0] | differences[1]) && save < origin_count &&
           ((const uint64_t *)bytes)[count - 1] == first + count - 1;
}

static uint32_t field(const void *bytes, unsigned shift, unsigned end)
{
    return (uint32_t)(*(const uint64_t *)bytes % (UINT64_C(1) << end) >> shift);
}

uint32_t segment_save(const void *bytes)
{
    return field(bytes, SAVE_SHIFT, MARK_SHIFT);
}

static uint32_t model_of(const void *bytes)
{
    return field(bytes, MODEL_SHIFT, KEY_SHIFT);
}

static uint32_t class_of(const void *bytes)
{
    return chain_class(field(bytes, KEY_SHIFT, SAVE_SHIFT) / CHAIN_KEYS);
}

/* ---- Verdicts ---- */

/* A block has the stamp of the shard that reserved it, whose save may have begun later. */
static int64_t latest_stamp_ns(const void *bytes)
{
    return origins[segment_save(bytes)].began_ns + ROUNDING_NS +
           (models[model_of(bytes)].shard_count > 1 ? TIMEOUT_NS : 0);
}

bool segment_is_erased(const void *bytes, const struct host *host, const struct erased *erased)
{
    const struct origin *origin = &origins[segment_save(bytes)];
    const struct last_erasure *last = &erased->last[model_of(bytes)][class_of(bytes)];
    if (world.now_ns - last->applied_ns >= SPREADING_NS && world.host_count > 1)
        return false;
    return origin->host == host ? origin->era < last->era
                                : latest_stamp_ns(bytes) < last->applied_ns;
}

bool segment_had_expired(const void *bytes, int64_t then_ns)
{
    int64_t own_ms = class_ttl_ms(class_of(bytes));
    int64_t tenant_ms = model_of(bytes) == MODEL_LARGE ? world.tenant_ttl_ms : 0;
    int64_t age_ms = (then_ns - latest_stamp_ns(bytes)) / MILLISECOND;
    return (own_ms && age_ms > own_ms) || (tenant_ms && age_ms > tenant_ms);
}

bool holds_erased_bytes(const char *bytes, uint64_t size, const struct host *host,
                        const struct erased *erased)
{
    for (uint64_t at = 0; at < size; at += SCAN_STRIDE_BYTES) {
        const uint64_t *words = (const uint64_t *)(bytes + at);
        if (words[0] >> MARK_SHIFT == MARK && words[1] == words[0] + 1 &&
            words[2] == words[0] + 2 && segment_save(words) < origin_count &&
            segment_is_erased(words, host, erased))
            return true;
    }
    return false;
}
