/*
 * What a hit does to its blocks. Those that were saved or last hit together lie side by side in one
 * list and are alike in all that counts, so they follow the first of them as one run.
 */
#include "sidecar/store/ops/state.h"

static enum hit_source source_of(const struct block *block)
{
    if (!(block->flags & BLOCK_FROM_TIER))
        return HIT_RAM;
    if (!(block->flags & BLOCK_FROM_PEER))
        return HIT_SSD;
    return block->flags & BLOCK_FROM_PEER_SSD ? HIT_PEER_SSD : HIT_PEER_RAM;
}

/* What the first block was before its use. */
struct likeness {
    uint64_t used_at;
    unsigned traits, flags;
    uint32_t colder;
    struct lru_list *list;
};

/* Makes the blocks that were like the first like it again, and returns the end of them. */
static uint32_t stamp_run(struct store *store, const uint32_t *ids, uint32_t count,
                          struct likeness was)
{
    const uint64_t used_at = block_at(store, ids[0])->used_at;
    const unsigned traits = block_at(store, ids[0])->traits;
    const bool spills = store->config.tier;
    union slot *slots = store->table.slots;
    uint32_t end = 1;
    for (; end < count && ids[end] && ids[end] == was.colder; end++) {
        struct block *block = &slots[ids[end]].block;
        if (block_state(block) != BLOCK_PUBLISHED || block->flags != was.flags ||
            block->used_at != was.used_at || block->parent != ids[end - 1] ||
            block->traits != was.traits)
            break;
        block->used_at = used_at & USED_AT_MASK;
        block->traits = traits & TRAITS_MASK;
        was.colder = block->colder;
        if (spills && block->spill_checked != store->spill.clock)
            spill_consider(store, ids[end]);
    }
    return end;
}

uint32_t hit_use_blocks(struct store *store, struct request *request, const uint32_t *ids,
                        uint32_t count, bool chained, bool is_final)
{
    struct share *share = request_space(request)->share;
    struct block *first = block_at(store, ids[0]);
    struct likeness was = {first->used_at, first->traits, first->flags, first->colder,
                           lru_list_of(&share->lru, first)};
    bool is_published = block_state(first) == BLOCK_PUBLISHED;
    /* Once, though a lookup that fetches comes by twice. */
    bool learns = share->reuse && is_published && was.used_at < request->state.began_at;
    if (learns)
        policy_note_hit(store, ids[0]);
    block_use(store, request, ids[0], chained);

    uint32_t end = is_published && was.flags & BLOCK_LISTED ? stamp_run(store, ids, count, was) : 1;
    if (end > 1) {
        lru_move_run(&share->lru, was.list, ids[1], ids[end - 1], ids[0]);
        request->state.chain = request->state.previous[lru_is_reclaimable(first)] = ids[end - 1];
    }
    if (end > 1 && learns) {
        reuse_note_returns(share->reuse, was.traits, store->requests - was.used_at, end - 1);
        reuse_note_entries(share->reuse, first->traits, end - 1);
    }
    if (is_final) {
        request->hit_blocks[source_of(first)] += end;
        for (uint32_t i = 0; was.flags & BLOCK_FROM_TIER && i < end; i++)
            block_at(store, ids[i])->flags &= (uint8_t)~BLOCK_FROM_TIER;
    }
    return end;
}
