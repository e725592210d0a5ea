/*
 * Which generation of each block can be read: a lock-free hash table, private and rebuilt at start.
 *
 * Any registered thread finds. Ring threads change it, and every change names the generation that
 * it expects, so a late or repeated change does nothing. An entry belongs to the ring that made it,
 * which frees it only after generations_wait_for_readers().
 */
#pragma once

#include <pthread.h>
#include <semaphore.h>

#define URCU_INLINE_SMALL_FUNCTIONS
#include <urcu/urcu-memb.h>
/* After the flavour. */
#include <urcu/rculfhash.h>

#include "sidecar/ssd/format.h"
#include "sidecar/ssd/namespaces.h"

#define MAX_ENTRIES_PER_BUCKET 4 /* on average, when a commit returns */

/* What many records of one ring have in common, so that an entry need not repeat it. */
struct record_kind {
    struct namespace_id id;
    uint32_t group;
    uint32_t pages;
    uint32_t ring;
    bool is_unnamed;     /* their summaries do not say whose they are */
    uint8_t annex_pages; /* as a summary has them */
    uint8_t label_tries; /* recovery's own */
    struct ssd_namespace *space;
    _Atomic uint64_t visible; /* entries of this kind in the table */
};

struct generation_entry {
    struct cds_lfht_node node;
    struct key key;
    uint64_t begin;
    struct record_kind *kind;
    struct generation_entry *next; /* its ring's to use */
    uint64_t offset;               /* in the file */
    struct block_stamp stamp;
    uint32_t era; /* how many of its ring's erasures it outlives */
    uint32_t written_after_ms;
};

/* What an entry said when it was found. */
struct found_record {
    struct generation generation;
    uint64_t offset;
    uint32_t pages, era;
    struct block_stamp stamp;
    const struct ssd_tenant *tenant; /* NULL if it is not known */
    bool is_unnamed;
    uint8_t annex_pages;
};

/* Is told, on a ring's thread, of each generation that is committed or that goes. */
struct generation_listener {
    void (*changed)(void *context, const struct block_name *name, struct generation generation,
                    bool visible);
    void *context;
    void (*repeat)(void *context, const struct block_name *name); /* on request, of any entry */
};

struct generations {
    struct cds_lfht *table;
    struct key seed;
    struct generation_listener listener;

    /* The entries with each value of some bits of the hash. NULL without a filter. */
    _Atomic uint16_t *filter;
    uint32_t filter_mask;

    /* A thread of its own doubles the buckets whenever they are fewer than the entries. */
    _Atomic int64_t entries; /* lags, so it can dip below 0 */
    _Atomic int64_t buckets;
    _Atomic bool is_growth_asked, is_stopping;
    sem_t growth_wanted;
    pthread_mutex_t growth_lock;
    pthread_t growth_thread;
};

bool generations_init(struct generations *generations, struct key seed,
                      struct generation_listener listener);

/*
 * For a table that is still empty. A search for an absent key then mostly reads one counter, and
 * not the table's scattered nodes. It takes up to 8 MiB, and helps less beyond two million entries.
 */
bool generations_add_filter(struct generations *generations, uint64_t most_entries);
/* The table is empty. */
void generations_free(struct generations *generations);

/* Around a thread's use of any table. */
void generations_register_thread(void);
void generations_unregister_thread(void);

bool generations_find(const struct generations *generations, const struct block_name *name,
                      struct found_record *found);
bool generations_holds(const struct generations *generations, const struct block_name *name,
                       struct generation generation);

/* Says whose that block's namespace is, if the table has the block and nobody has said yet. */
void generations_claim(const struct generations *generations, const struct block_name *name,
                       struct ssd_namespaces *namespaces, const struct ssd_tenant *tenant);

#define WALK_ANCHORS 32

/*
 * A walk over the table that holds nothing between its steps. Entries keep their order, so it goes
 * on after the last one that it passed and that is still there, or else starts again. Starts
 * zeroed.
 */
struct generations_walk {
    struct walk_anchor {
        struct namespace_id id;
        struct key key;
        uint32_t group;
    } anchors[WALK_ANCHORS];
    uint64_t passed;
};

/*
 * Appends some blocks of a namespace, while `*count` is below `most`. False at the end. By then it
 * has given, once or more, each block that was there all the time.
 */
bool generations_list(const struct generations *generations, struct generations_walk *walk,
                      const struct namespace_id *id, struct block_ref *refs, uint32_t *count,
                      uint32_t most);

/*
 * Makes the entry visible, unless the table holds another generation than `expected` (which may be
 * NULL) that is not plainly older. Between rings, the dates of their writes decide.
 */
bool generations_commit(struct generations *generations, struct generation_entry *entry,
                        const struct generation *expected);

/* False if the table holds another generation of the block, or none. */
bool generations_retire(struct generations *generations, const struct block_name *name,
                        struct generation expected);

/* Afterwards no thread still sees an entry that was retired or replaced before. */
void generations_wait_for_readers(void);

static inline uint64_t kind_record_bytes(const struct record_kind *kind)
{
    return record_bytes(kind->pages, kind->annex_pages);
}

static inline struct block_name entry_name(const struct generation_entry *entry)
{
    return (struct block_name){&entry->kind->id, entry->kind->group, entry->key};
}

static inline struct generation entry_generation(const struct generation_entry *entry)
{
    return (struct generation){entry->kind->ring, entry->begin};
}

static inline int64_t entry_written_ms(const struct generation_entry *entry)
{
    return entry->stamp.saved_ms + entry->written_after_ms;
}

static inline bool generation_equal(struct generation left, struct generation right)
{
    return left.ring == right.ring && left.begin == right.begin;
}
