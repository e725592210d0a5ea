#include "sidecar/store/ops/annexes.h"

#include "sidecar/store/ops/lifecycle.h"
#include "sidecar/store/ops/overwrite.h"

/* A copy on the SSD that lacks the annex is written again. */
static void note_late_annex(struct store *store, uint32_t id)
{
    const struct block *block = block_at(&store->blocks, id);
    struct block_name name = block_name_of(&store->blocks, block);
    struct tier *tier = store->config.tier;
    struct tier_copy copy;
    overwrite_note_live(store, id);
    watchers_mark(store, block);
    if (tier && tier->find(tier, &name, &copy) && !copy.has_annex)
        policy_request_write(store->policy, id);
}

void block_give_annex(struct store *store, uint32_t id, struct annex annex)
{
    struct blocks *blocks = &store->blocks;
    const struct block *block = block_at(blocks, id);
    if (annex.bytes == 0 || !blocks->bytes || block_state(block) == BLOCK_DROPPED ||
        annex_slot(blocks, id))
        return;
    int budget = TICK_BUDGET;
    block_make_room(store, space_of(blocks, block)->share, annex_pages(annex.bytes), &budget);
    if (!annex_attach(blocks, id, annex))
        store->stats.dropped_annexes++;
    else if (block_is_published(block))
        note_late_annex(store, id);
}

uint32_t block_read_annex(struct store *store, uint32_t id,
                          unsigned char data[static MAX_ANNEX_BYTES])
{
    if (!store->blocks.bytes || !annex_slot(&store->blocks, id))
        return 0;
    uint32_t bytes = annex_read(&store->blocks, id, data);
    if (bytes == 0) {
        store->stats.damaged_annexes++;
        annex_free(&store->blocks, id);
    }
    return bytes;
}
