#include "sidecar/server/arguments.h"

#include <errno.h>
#include <stdlib.h>

#include "base/clock.h"

/* Work that costs about as much as the store spends on one block. */
#define BYTES_PER_UNIT 256U
#define INDICES_PER_UNIT 16U
#define KEYS_PER_UNIT 2U

static bool has_keys(const struct submission *entry)
{
    return opcode_searches(entry->opcode) || entry->opcode == OP_SAVE;
}

static uint64_t blocks_in(const struct submission *entry, const struct attach_spec *spec)
{
    return opcode_searches(entry->opcode) ? 0 : attach_block_count(spec, entry->count);
}

static uint64_t sizes_in(const struct submission *entry)
{
    return has_keys(entry) && entry->key_bytes == 0 ? entry->count : 0;
}

static uint32_t lengths_in(const struct submission *entry)
{
    return submission_has_annexes(entry) ? entry->count : 0;
}

/* Where the keys' sizes begin. */
static size_t sizes_offset(const struct arguments *arguments, const struct submission *entry)
{
    return (arguments->block_count + (size_t)lengths_in(entry)) * sizeof(uint32_t);
}

static uint32_t tag_bytes_in(const struct submission *entry)
{
    return entry->opcode == OP_SAVE ? entry->tag_bytes : 0;
}

static bool is_key_size(uint32_t bytes)
{
    return bytes >= MIN_KEY_BYTES && bytes <= MAX_KEY_BYTES;
}

static int check_hint(const struct submission *entry, struct error *error)
{
    if (entry->hints & ~ALL_HINT_FLAGS)
        return FAIL(error, EPROTO, "hint %#x is unknown", entry->hints & ~ALL_HINT_FLAGS);
    const char *conflict = hint_conflict(entry->hints, entry->keep_ns);
    return conflict ? FAIL(error, EPROTO, "%s", conflict) : 0;
}

int arguments_check(const struct submission *entry, const struct attach_spec *spec,
                    struct error *error)
{
    if (!opcode_searches(entry->opcode) && spec->group_count == 0)
        return FAIL(error, EPROTO, "a client without memory asked to %s",
                    opcode_name(entry->opcode));
    if (entry->count > MAX_KEYS || blocks_in(entry, spec) > MAX_REQUEST_BLOCKS)
        return FAIL(error, EPROTO, "a request of %u keys is beyond the limit", entry->count);
    if ((entry->key_bytes && !is_key_size(entry->key_bytes)) ||
        (entry->parent_bytes && !is_key_size(entry->parent_bytes)))
        return FAIL(error, EPROTO, "keys of %u bytes and a parent of %u are impossible",
                    entry->key_bytes, entry->parent_bytes);
    if (tag_bytes_in(entry) > MAX_TAG_BYTES || (entry->opcode == OP_SAVE && entry->ttl_ns < 0))
        return FAIL(error, EPROTO, "a tag of %u bytes and a time to live of %lld ns are impossible",
                    entry->tag_bytes, (long long)entry->ttl_ns);
    uint64_t known_bytes = (blocks_in(entry, spec) + lengths_in(entry)) * sizeof(uint32_t) +
                           sizes_in(entry) + entry->parent_bytes + tag_bytes_in(entry) +
                           (has_keys(entry) ? (uint64_t)entry->count * entry->key_bytes : 0);
    if ((uint64_t)entry->args_offset + entry->args_bytes > ARENA_BYTES ||
        entry->args_bytes < known_bytes + sizes_in(entry) * MIN_KEY_BYTES ||
        entry->args_bytes > known_bytes + sizes_in(entry) * MAX_KEY_BYTES +
                                (uint64_t)lengths_in(entry) * MAX_ANNEX_BYTES)
        return FAIL(error, EPROTO, "arguments of %u bytes at offset %u are impossible for %u keys",
                    entry->args_bytes, entry->args_offset, entry->count);
    return entry->opcode == OP_HINT ? check_hint(entry, error) : 0;
}

/* How many of `left` items the budget pays for. */
static uint32_t afford(int *budget, uint32_t left, uint32_t per_unit)
{
    uint32_t count = MIN(left, (uint32_t)MAX(*budget, 0) * per_unit);
    *budget -= (int)divide_up(count, per_unit);
    return count;
}

static int check_blocks(struct arguments *arguments, const struct submission *entry,
                        const struct attach_spec *spec, int *budget, struct error *error)
{
    const uint32_t *blocks = (const uint32_t *)arguments->copy;
    uint32_t at = arguments->checked_blocks;
    uint32_t stop = at + afford(budget, arguments->block_count - at, INDICES_PER_UNIT);
    for (uint32_t g = 0, end = 0; at < stop; g++) {
        end += entry->count / spec->groups[g].span;
        for (; at < MIN(end, stop); at++) {
            if (blocks[at] >= spec->groups[g].block_count && blocks[at] != NO_BLOCK)
                return FAIL(error, EPROTO, "block %u is impossible in group %u of %u blocks",
                            blocks[at], g, spec->groups[g].block_count);
        }
    }
    arguments->checked_blocks = stop;
    return stop < arguments->block_count ? -EAGAIN : 0;
}

static int fold_keys(struct arguments *arguments, const struct submission *entry, int *budget,
                     struct error *error)
{
    const unsigned char *sizes = arguments->copy + sizes_offset(arguments, entry);
    uint32_t at = arguments->folded_keys;
    uint32_t stop = at + afford(budget, entry->count - at, KEYS_PER_UNIT);
    while (at < stop) {
        uint32_t bytes = entry->key_bytes ? entry->key_bytes : sizes[at];
        uint32_t count = entry->key_bytes ? stop - at : 1;
        if (!is_key_size(bytes) || bytes * count > entry->args_bytes - arguments->key_offset)
            return FAIL(error, EPROTO, "key %u has the impossible length %u", at, bytes);
        key_fold(&arguments->keys[at], arguments->copy + arguments->key_offset, bytes, count);
        arguments->key_offset += bytes * count;
        at += count;
    }
    arguments->folded_keys = stop;
    return stop < entry->count ? -EAGAIN : 0;
}

/* Turns the annexes' lengths into their ends. They follow the keys, which have been folded. */
static int sum_annexes(struct arguments *arguments, const struct submission *entry, int *budget,
                       struct error *error)
{
    uint32_t *ends = (uint32_t *)arguments->copy + arguments->block_count;
    uint32_t at = arguments->summed_annexes;
    uint32_t stop = at + afford(budget, lengths_in(entry) - at, INDICES_PER_UNIT);
    for (; at < stop; at++) {
        uint32_t start = at ? ends[at - 1] : 0;
        if (ends[at] > MIN(MAX_ANNEX_BYTES, entry->args_bytes - arguments->key_offset - start))
            return FAIL(error, EPROTO, "annex %u has the impossible length %u", at, ends[at]);
        ends[at] += start;
    }
    arguments->summed_annexes = stop;
    return stop < lengths_in(entry) ? -EAGAIN : 0;
}

static int allocate(struct arguments *arguments, const struct submission *entry,
                    const struct attach_spec *spec, struct error *error)
{
    size_t copy_bytes = round_up(entry->args_bytes + UINT64_C(1), sizeof(struct key));
    arguments->copy =
        malloc(copy_bytes + (has_keys(entry) ? entry->count : 0) * sizeof(struct key));
    if (!arguments->copy)
        return FAIL_MEMORY(error);
    arguments->keys = (struct key *)(arguments->copy + copy_bytes);
    arguments->block_count = (uint32_t)blocks_in(entry, spec);
    arguments->key_offset = (uint32_t)(sizes_offset(arguments, entry) + sizes_in(entry) +
                                       entry->parent_bytes + tag_bytes_in(entry));
    return 0;
}

int arguments_read(struct arguments *arguments, const struct submission *entry,
                   const struct attach_spec *spec, const struct channel *channel,
                   struct request *request, int *budget, struct error *error)
{
    if (!arguments->copy && allocate(arguments, entry, spec, error) != 0)
        return -ENOMEM;
    uint32_t done = arguments->copied_bytes;
    arguments->copied_bytes += afford(budget, entry->args_bytes - done, BYTES_PER_UNIT);
    memcpy(arguments->copy + done, channel->arena + entry->args_offset + done,
           arguments->copied_bytes - done);
    if (arguments->copied_bytes < entry->args_bytes)
        return -EAGAIN;

    int code = check_blocks(arguments, entry, spec, budget, error);
    if (code != 0 ||
        (has_keys(entry) && (code = fold_keys(arguments, entry, budget, error)) != 0) ||
        (code = sum_annexes(arguments, entry, budget, error)) != 0)
        return code;
    size_t offset = sizes_offset(arguments, entry) + sizes_in(entry);
    if (entry->opcode == OP_SAVE)
        request->save = (struct save_terms){
            .tag = entry->tag_bytes ? arguments->copy + offset + entry->parent_bytes : NULL,
            .tag_bytes = entry->tag_bytes,
            .ttl_ms = entry->ttl_ns ? MAX(entry->ttl_ns / MILLISECOND, 1) : 0,
            .has_era = entry->era > 0,
            .era = entry->era - 1,
            .annex_ends =
                lengths_in(entry) ? (uint32_t *)arguments->copy + arguments->block_count : NULL,
            .annexes = arguments->copy + arguments->key_offset,
        };
    if (entry->opcode == OP_HINT)
        request->hint = (struct hint_terms){entry->hints, entry->keep_ns};
    if (entry->parent_bytes) {
        key_fold(&arguments->parent, arguments->copy + offset, entry->parent_bytes, 1);
        request->parent = &arguments->parent;
    }
    request->keys = arguments->keys;
    request->blocks = (const uint32_t *)arguments->copy;
    request->key_count = entry->count;
    request->first_key = entry->opcode == OP_LOAD ? entry->first : 0;
    request->lease = entry->opcode == OP_LOAD ? entry->lease : 0;
    return 0;
}

void arguments_free(struct arguments *arguments)
{
    free(arguments->copy);
}
