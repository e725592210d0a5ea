#include "sidecar/peer/dirty.h"

#include <sys/mman.h>

#include "base/mapping.h"

struct dirty_mark {
    _Atomic uint64_t number; /* 1 + the position last written here */
    struct namespace_id id;
    struct key key;
    uint32_t group;
};

bool dirty_init(struct dirty *dirty)
{
    *dirty = (struct dirty){.marks = mapping_reserve(DIRTY_MARKS * sizeof *dirty->marks)};
    return dirty->marks != NULL;
}

void dirty_prefault(struct dirty *dirty)
{
    mapping_prefault(dirty->marks, DIRTY_MARKS * sizeof *dirty->marks, false);
}

void dirty_free(struct dirty *dirty)
{
    if (dirty->marks)
        munmap(dirty->marks, DIRTY_MARKS * sizeof *dirty->marks);
}

void dirty_mark(struct dirty *dirty, const struct block_name *name)
{
    uint64_t position = dirty->marked;
    do {
        /* Signed, as `position` may be stale by now. */
        if ((int64_t)(position - dirty->taken) >= DIRTY_MARKS) {
            dirty->has_gap = true;
            return;
        }
    } while (!atomic_compare_exchange_weak(&dirty->marked, &position, position + 1));
    struct dirty_mark *mark = &dirty->marks[position % DIRTY_MARKS];
    mark->id = *name->id;
    mark->key = name->key;
    mark->group = name->group;
    /* Pairs with the taker's acquire. */
    atomic_store_explicit(&mark->number, position + 1, memory_order_release);
}

uint32_t dirty_take(struct dirty *dirty, struct directory_update *updates, uint32_t most)
{
    uint64_t first = dirty->taken;
    uint32_t count = 0;
    for (; count < most; count++) {
        const struct dirty_mark *mark = &dirty->marks[(first + count) % DIRTY_MARKS];
        if (atomic_load_explicit(&mark->number, memory_order_acquire) != first + count + 1)
            break;
        updates[count] = (struct directory_update){mark->id, mark->key, mark->group};
    }
    dirty->taken = first + count;
    return count;
}
