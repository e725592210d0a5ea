#include "sidecar/ssd/generations.h"

#include <sys/mman.h>

#include "base/mapping.h"
#include "base/thread.h"

#define FIRST_BUCKETS 1024
#define WALKED_PER_STEP 4096
#define COUNTERS_PER_ENTRY 4
#define MAX_FILTER_COUNTERS (1U << 22)

/* liburcu is not built with ThreadSanitizer, which must be told of the order that it gives. */
#if defined(__SANITIZE_THREAD__)
#include <sanitizer/tsan_interface.h>
static char published, left_read_side;
#define ORDER_RELEASE(token) __tsan_release(&(token))
#define ORDER_ACQUIRE(token) __tsan_acquire(&(token))
#else
#define ORDER_RELEASE(token) (void)0
#define ORDER_ACQUIRE(token) (void)0
#endif

static void leave_read_side(void)
{
    ORDER_RELEASE(left_read_side);
    urcu_memb_read_unlock();
}

void generations_wait_for_readers(void)
{
    urcu_memb_synchronize_rcu();
    ORDER_ACQUIRE(left_read_side);
}

void generations_register_thread(void)
{
    urcu_memb_register_thread();
}

void generations_unregister_thread(void)
{
    urcu_memb_unregister_thread();
}

/* ---- The filter ---- */

static size_t filter_bytes(const struct generations *generations)
{
    return (generations->filter_mask + (size_t)1) * sizeof *generations->filter;
}

bool generations_add_filter(struct generations *generations, uint64_t most_entries)
{
    uint32_t count = 1;
    while (count < MAX_FILTER_COUNTERS && count / COUNTERS_PER_ENTRY < most_entries)
        count *= 2;
    generations->filter_mask = count - 1;
    void *counters = mapping_reserve(filter_bytes(generations));
    if (counters)
        madvise(counters, filter_bytes(generations), MADV_HUGEPAGE);
    generations->filter = counters;
    return counters != NULL;
}

static _Atomic uint16_t *counter_of(const struct generations *generations, unsigned long hash)
{
    return &generations->filter[hash >> 32 & generations->filter_mask];
}

/* An entry is counted before it can be found, and until it no longer can. */
static void count_in_filter(struct generations *generations, unsigned long hash, int change)
{
    if (generations->filter)
        *counter_of(generations, hash) += (uint16_t)change;
}

/* ---- Growth ---- */

/*
 * liburcu's own CDS_LFHT_AUTO_RESIZE can stop for good. It queues the work and only then sets
 * `resize_initiated`, which the worker clears when it ends. If the worker ends first, the flag
 * stays set and no resize is queued again. So the table is resized from here.
 */
static void grow(struct generations *generations, int64_t max_load)
{
    pthread_mutex_lock(&generations->growth_lock);
    while (generations->entries > max_load * generations->buckets) {
        cds_lfht_resize(generations->table, 2 * (unsigned long)generations->buckets);
        generations->buckets = 2 * generations->buckets;
    }
    pthread_mutex_unlock(&generations->growth_lock);
}

static void *grow_when_asked(void *argument)
{
    struct generations *generations = argument;
    generations_register_thread();
    while (sem_wait(&generations->growth_wanted) != 0 || !generations->is_stopping) {
        generations->is_growth_asked = false;
        grow(generations, 1);
    }
    generations_unregister_thread();
    return NULL;
}

/*
 * Not on the read side. Doubling a large table takes long enough to delay a ring's reads, so a
 * ring does it itself only if it has outrun the table's thread, as it may in recovery.
 */
static void count_new_entry(struct generations *generations)
{
    int64_t entries = ++generations->entries, buckets = generations->buckets;
    if (entries > MAX_ENTRIES_PER_BUCKET * buckets)
        grow(generations, MAX_ENTRIES_PER_BUCKET);
    else if (entries > buckets && !atomic_exchange(&generations->is_growth_asked, true))
        sem_post(&generations->growth_wanted);
}

bool generations_init(struct generations *generations, struct key seed,
                      struct generation_listener listener)
{
    *generations = (struct generations){.seed = seed,
                                        .listener = listener,
                                        .buckets = FIRST_BUCKETS,
                                        .growth_lock = PTHREAD_MUTEX_INITIALIZER};
    sem_init(&generations->growth_wanted, 0, 0);
    generations->table =
        cds_lfht_new_flavor(FIRST_BUCKETS, FIRST_BUCKETS, 0, 0, &urcu_memb_flavor, NULL);
    struct error ignored;
    if (generations->table && thread_start(&generations->growth_thread, "ssd-table",
                                           grow_when_asked, generations, &ignored) != 0) {
        cds_lfht_destroy(generations->table, NULL);
        generations->table = NULL;
    }
    return generations->table != NULL;
}

void generations_free(struct generations *generations)
{
    if (!generations->table)
        return;
    generations->is_stopping = true;
    sem_post(&generations->growth_wanted);
    pthread_join(generations->growth_thread, NULL);
    cds_lfht_destroy(generations->table, NULL);
    if (generations->filter)
        munmap((void *)generations->filter, filter_bytes(generations));
}

/* ---- Entries ---- */

static unsigned long hash_of(const struct generations *generations, const struct block_name *name)
{
    uint32_t kind;
    memcpy(&kind, name->id->bytes, sizeof kind);
    return key_hash(name->key, kind + name->group, generations->seed);
}

static struct generation_entry *entry_of(struct cds_lfht_node *node)
{
    return node ? CONTAINER_OF(node, struct generation_entry, node) : NULL;
}

static int matches(struct cds_lfht_node *node, const void *wanted)
{
    ORDER_ACQUIRE(published);
    const struct generation_entry *entry = entry_of(node);
    const struct block_name *name = wanted;
    return key_equal(entry->key, name->key) && entry->kind->group == name->group &&
           namespace_id_equal(&entry->kind->id, name->id);
}

/* On the read side. */
static struct generation_entry *look_up(const struct generations *generations,
                                        const struct block_name *name, struct cds_lfht_iter *place)
{
    unsigned long hash = hash_of(generations, name);
    if (generations->filter && *counter_of(generations, hash) == 0)
        return NULL;
    cds_lfht_lookup(generations->table, hash, matches, name, place);
    return entry_of(cds_lfht_iter_get_node(place));
}

bool generations_find(const struct generations *generations, const struct block_name *name,
                      struct found_record *found)
{
    struct cds_lfht_iter place;
    urcu_memb_read_lock();
    const struct generation_entry *entry = look_up(generations, name, &place);
    if (entry)
        *found = (struct found_record){entry_generation(entry),
                                       entry->offset,
                                       entry->kind->pages,
                                       entry->era,
                                       entry->stamp,
                                       entry->kind->space->tenant,
                                       entry->kind->is_unnamed,
                                       entry->kind->annex_pages};
    leave_read_side();
    return entry != NULL;
}

bool generations_holds(const struct generations *generations, const struct block_name *name,
                       struct generation generation)
{
    struct found_record found;
    return generations_find(generations, name, &found) &&
           generation_equal(found.generation, generation);
}

void generations_claim(const struct generations *generations, const struct block_name *name,
                       struct ssd_namespaces *namespaces, const struct ssd_tenant *tenant)
{
    struct cds_lfht_iter place;
    urcu_memb_read_lock();
    const struct generation_entry *entry = look_up(generations, name, &place);
    if (entry)
        namespace_set_tenant(namespaces, entry->kind->space, tenant);
    leave_read_side();
}

/* On the read side. Leaves `place` at the next entry to pass. */
static void resume_walk(const struct generations *generations, const struct generations_walk *walk,
                        struct cds_lfht_iter *place)
{
    for (uint64_t back = 1; back <= MIN(walk->passed, WALK_ANCHORS); back++) {
        const struct walk_anchor *anchor = &walk->anchors[(walk->passed - back) % WALK_ANCHORS];
        if (look_up(generations, &(struct block_name){&anchor->id, anchor->group, anchor->key},
                    place)) {
            cds_lfht_next(generations->table, place);
            return;
        }
    }
    cds_lfht_first(generations->table, place);
}

bool generations_list(const struct generations *generations, struct generations_walk *walk,
                      const struct namespace_id *id, struct block_ref *refs, uint32_t *count,
                      uint32_t most)
{
    struct cds_lfht_iter place;
    const struct generation_entry *entry;
    urcu_memb_read_lock();
    resume_walk(generations, walk, &place);
    for (unsigned i = 0;
         (entry = entry_of(cds_lfht_iter_get_node(&place))) && i < WALKED_PER_STEP && *count < most;
         i++, cds_lfht_next(generations->table, &place)) {
        ORDER_ACQUIRE(published);
        walk->anchors[walk->passed++ % WALK_ANCHORS] =
            (struct walk_anchor){entry->kind->id, entry->key, entry->kind->group};
        if (namespace_id_equal(&entry->kind->id, id))
            refs[(*count)++] = (struct block_ref){entry->key, entry->kind->group};
    }
    leave_read_side();
    return entry != NULL;
}

static void announce(const struct generations *generations, const struct generation_entry *entry,
                     bool visible)
{
    struct block_name name = entry_name(entry);
    entry->kind->visible += visible ? 1 : UINT64_MAX;
    generations->listener.changed(generations->listener.context, &name, entry_generation(entry),
                                  visible);
}

static bool may_replace(const struct generation_entry *held, const struct generation_entry *fresh,
                        const struct generation *expected)
{
    if (expected && generation_equal(entry_generation(held), *expected))
        return true;
    return held->kind->ring == fresh->kind->ring ? held->begin < fresh->begin
                                                 : entry_written_ms(held) < entry_written_ms(fresh);
}

bool generations_commit(struct generations *generations, struct generation_entry *entry,
                        const struct generation *expected)
{
    struct block_name name = entry_name(entry);
    unsigned long hash = hash_of(generations, &name);
    struct generation_entry *held;
    bool committed = false;
    count_in_filter(generations, hash, 1);
    ORDER_RELEASE(published);
    urcu_memb_read_lock();
    /* It goes round again only if another ring changed this very block meanwhile. */
    do {
        struct cds_lfht_iter place;
        held = look_up(generations, &name, &place);
        if (!held)
            committed = cds_lfht_add_unique(generations->table, hash, matches, &name,
                                            &entry->node) == &entry->node;
        else if (may_replace(held, entry, expected))
            committed = cds_lfht_replace(generations->table, &place, hash, matches, &name,
                                         &entry->node) == 0;
        else
            break;
    } while (!committed);
    if (committed && held)
        announce(generations, held, false);
    if (committed)
        announce(generations, entry, true);
    leave_read_side();
    if (committed && !held)
        count_new_entry(generations);
    else
        count_in_filter(generations, hash, -1);
    return committed;
}

bool generations_retire(struct generations *generations, const struct block_name *name,
                        struct generation expected)
{
    struct cds_lfht_iter place;
    urcu_memb_read_lock();
    struct generation_entry *held = look_up(generations, name, &place);
    bool retired = held && generation_equal(entry_generation(held), expected) &&
                   cds_lfht_del(generations->table, &held->node) == 0;
    if (retired)
        announce(generations, held, false);
    leave_read_side();
    generations->entries -= retired;
    if (retired)
        count_in_filter(generations, hash_of(generations, name), -1);
    return retired;
}
