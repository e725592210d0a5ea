/*
 * Lookups and saves on their way from the control thread to one reader, through a bounded queue.
 * Neither side takes a lock, and the writer never waits. The reader opens and closes it.
 */
#pragma once

#include <stdatomic.h>

#include "sidecar/store/store.h"

enum traffic_kind {
    TRAFFIC_LOOKUP,
    TRAFFIC_REPEAT, /* a lookup for a request that has had one */
    TRAFFIC_SAVE,
};

/* A key's id is 64 bits of it. */
struct traffic_event {
    int64_t time_ns;
    uint64_t space;     /* 64 bits of the namespace's id */
    uint64_t key_bytes; /* what a key takes of the pool */
    uint64_t parent;    /* of a save, if it has one */
    uint64_t end;       /* the last key that was hit or saved, if any was */
    uint64_t lost;      /* the queue's count so far */
    uint32_t key_count, hit_count;
    uint32_t id_count, hit_ids; /* those of them that were sampled */
    uint16_t tenant;
    uint8_t kind;
    bool has_parent;
};

struct traffic_queue {
    uint64_t *words;
    uint64_t word_count; /* a power of two */
    uint64_t base; /* the position of the first word. It moves only while the queue is empty */
    _Atomic uint64_t written, lost;
    char apart[CACHE_LINE_BYTES];
    _Atomic uint64_t read;
};

/* A key is sampled if the top 32 bits of its other half are below the rate. */
#define SAMPLE_ALL (UINT64_C(1) << 32)

/* `bytes` is a power of two. Only as much is touched as the reader ever lags by. */
int traffic_open(struct traffic_queue *queue, uint64_t bytes, struct error *error);
void traffic_close(struct traffic_queue *queue);

/* For the control thread. It sets the event's sampled counts. False if the event was lost. */
bool traffic_push(struct traffic_queue *queue, struct traffic_event event, const struct key *keys,
                  uint64_t sample_rate);

/* `ids` has room for MAX_KEYS. False if the queue is empty. */
bool traffic_pop(struct traffic_queue *queue, struct traffic_event *event, uint64_t *ids);
