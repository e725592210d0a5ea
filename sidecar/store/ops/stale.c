/* Erasing and expiry: what they do at once, and how a stale block is told. */
#include "sidecar/store/ops/stale.h"

#include "sidecar/store/ops/keep.h"

#define SPREADING_MS 60000

void store_set_date(struct store *store, int64_t date_ms)
{
    store->date_ms = MAX(date_ms, ERASED_MS);
}

/* ---- Erasing ---- */

static void note_erasure(struct store *store, const struct erasure *erasure)
{
    if (erasure->kind == ERASE_TAG)
        store->tag_era = store->erasures.count;
    store->last_applied_ms = MAX(store->last_applied_ms, erasure->applied_ms);
}

bool store_take_past_erasures(struct store *store)
{
    const struct erasure_list *past = store->config.erasures;
    for (uint32_t i = 0; past && i < past->count; i++) {
        if (!erasure_list_add(&store->erasures, &past->all[i]))
            return false;
        note_erasure(store, &past->all[i]);
    }
    store->shown_swept_era = store->swept_era = store->erasures.count;
    return true;
}

void store_erase(struct store *store, struct erasure *erasure)
{
    erasure->applied_ms = MAX(store->date_ms, store->last_saved_ms);
    bool is_listed = erasure_list_add(&store->erasures, erasure);
    INVARIANT(is_listed, "there is no memory to note an erasure");
    note_erasure(store, erasure);
    store->wants_sweep = true;
    for (uint32_t i = 0; erasure->kind != ERASE_TAG && i < store->blocks.spaces_end; i++) {
        struct space *space = store->blocks.spaces[i];
        if (space && (erasure->kind == ERASE_TENANT
                          ? strcmp(space->record->tenant, erasure->tenant) == 0
                          : namespace_id_equal(&space->record->id, &erasure->namespace_id)))
            drop_begin(store, space, false);
    }
    store->reads.era = store->erasures.count;
    store->changes++;
}

uint32_t store_swept_era(const struct store *store)
{
    return store->shown_swept_era;
}

/* ---- Blocks ---- */

bool block_is_erased(const struct store *store, uint32_t id)
{
    const struct block_stamp *stamp = block_stamp(store, id);
    if (stamp->expires_ms == ERASED_MS)
        return true;
    return stamp->tag && store->swept_era < store->tag_era &&
           stamp->saved_ms <=
               erasure_list_match(&store->erasures, NULL, NULL, stamp->tag).applied_ms;
}

/* Only a table that was damaged before it had seals, or a peer's drain, gives such a block. */
bool block_is_misshapen(const struct store *store, const struct space *space, uint32_t id)
{
    if (!space->has_misshapen)
        return false;
    uint32_t g = block_group(block_at(&store->blocks, id));
    return g >= space->geometry->group_count ||
           block_pages(&store->blocks, id) != space->geometry->groups[g].pages;
}

static int64_t expiry_of(const struct store *store, const struct space *space, uint32_t id)
{
    return block_is_misshapen(store, space, id)
               ? ERASED_MS
               : stamp_expiry_ms(block_stamp(store, id), space->ttl_ms);
}

void space_check_shapes(struct store *store, struct space *space)
{
    const struct geometry *geometry = space->geometry;
    for (uint32_t g = 0; g < MAX_GROUPS; g++) {
        uint32_t pages = space->restored_pages[g];
        space->has_misshapen |=
            pages && (g >= geometry->group_count || pages != geometry->groups[g].pages);
    }
    if (space->has_misshapen)
        store->first_expiry_ms = space->first_expiry_ms = space->next_expiry_ms = ERASED_MS;
}

bool block_check_stale(const struct store *store, const struct space *space, uint32_t id)
{
    if (!id || block_is_being_read(block_at(&store->blocks, id)))
        return false;
    return store->date_ms >= expiry_of(store, space, id) || block_is_erased(store, id);
}

bool block_remove_stale(struct store *store, uint32_t id)
{
    const struct block *block = block_at(&store->blocks, id);
    struct block_stamp *stamp = block_stamp(store, id);
    bool is_erased = block_is_erased(store, id);
    store->stats.erased_blocks +=
        is_erased && stamp->expires_ms != ERASED_MS && block_is_published(block);
    if (is_erased) {
        seal_revoke(&store->blocks.table, id);
        stamp->expires_ms = ERASED_MS;
    }
    keep_let_go(store, id);
    if (block->pins) {
        annex_free(&store->blocks, id);
        watchers_mark(store, block);
        block_note_stamp(store, space_of(&store->blocks, block), id);
        return false;
    }
    if (block_is_misshapen(store, space_of(&store->blocks, block), id))
        store->stats.damaged_blocks++;
    else
        store->stats.outlived_blocks += !is_erased;
    block_dismiss(store, id, LOSS_DROPPED);
    return true;
}

void block_note_stamp(struct store *store, struct space *space, uint32_t id)
{
    const struct block_stamp *stamp = block_stamp(store, id);
    int64_t expiry_ms = expiry_of(store, space, id);
    space->has_tags |= stamp->tag != 0;
    space->first_expiry_ms = MIN(space->first_expiry_ms, expiry_ms);
    space->next_expiry_ms = MIN(space->next_expiry_ms, expiry_ms);
    store->first_expiry_ms = MIN(store->first_expiry_ms, expiry_ms);
    store->last_saved_ms = MAX(store->last_saved_ms, stamp->saved_ms);
}

/* ---- Stamps ---- */

/* Later than every erasure, also if the date was set back. */
static int64_t saved_now_ms(struct store *store)
{
    int64_t saved_ms = MAX(store->date_ms, store->last_applied_ms + 1);
    store->last_saved_ms = MAX(store->last_saved_ms, saved_ms);
    return saved_ms;
}

struct block_stamp stamp_new(struct store *store, const struct space *space, uint64_t tag,
                             int64_t ttl_ms)
{
    if (!ttl_ms || (space->ttl_ms && space->ttl_ms < ttl_ms))
        ttl_ms = space->ttl_ms;
    return (struct block_stamp){tag, saved_now_ms(store), ttl_ms ? store->date_ms + ttl_ms : 0};
}

bool stamp_is_stale_on_file(const struct store *store, const struct space *space,
                            const struct block_stamp *stamp)
{
    struct erasure_match match = space->erased_at_start;
    if (stamp->tag && (!match.era || stamp->saved_ms > match.applied_ms))
        match = erasure_list_match(&store->erasures, NULL, NULL, stamp->tag);
    return (match.era && stamp->saved_ms <= match.applied_ms) || stamp->expires_ms == ERASED_MS ||
           store->date_ms >= stamp_expiry_ms(stamp, space->ttl_ms);
}

/* Until every other host has heard of an erasure, the clock of the host that made it is not
 * trusted. */
static int64_t erased_up_to_ms(const struct store *store, struct erasure_match match)
{
    bool is_spreading = store->date_ms - match.applied_ms < SPREADING_MS;
    return is_spreading ? MAX(match.made_ms, match.applied_ms) : match.made_ms;
}

/*
 * A local source has seen to the erasures from before the read. Another host may not know of them,
 * or may be meant to keep its copy, so there the dates decide.
 */
bool stamp_accept(struct store *store, const struct space *space, const struct read_batch *batch,
                  struct block_stamp *stamp)
{
    bool is_remote = batch->holder->source->is_remote;
    if (is_remote || batch->era < store->erasures.count) {
        struct erasure_match match = erasure_list_match(
            &store->erasures, &batch->id, space ? space->record->tenant : NULL, stamp->tag);
        if (match.era > batch->era ||
            (is_remote && match.era && stamp->saved_ms <= erased_up_to_ms(store, match)))
            return false;
    }
    if (stamp->saved_ms == 0)
        stamp->saved_ms = saved_now_ms(store);
    return store->date_ms < stamp_expiry_ms(stamp, space ? space->ttl_ms : 0);
}
