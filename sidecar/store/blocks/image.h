/*
 * The block table as it lies in memory, which is part of the pool file's format. It holds indices
 * and no pointers. docs/format-pool.md describes it.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#include "sidecar/store/blocks/key.h"
#include "sidecar/store/blocks/label.h"
#include "sidecar/store/blocks/stamp.h"
#include "sidecar/store/blocks/transfer.h"

#define MAX_NAMESPACES 1024
#define TENANT_NAME_BYTES 64 /* with the terminator */
#define GROUP_BITS 6
#define EXTENTS_PER_SLOT 7
#define USED_AT_MASK ((UINT64_C(1) << 44) - 1)
#define REUSE_CLASS_MASK ((1U << 12) - 1)

enum block_state {
    BLOCK_FREE,
    BLOCK_FILLING,   /* being saved or read, and so a miss */
    BLOCK_PUBLISHED, /* immutable */
    BLOCK_DROPPED,   /* out of the index; its pages go with its pins, its slot with its children */
    BLOCK_EXTENTS,   /* the slot is a struct extent_slot */
    BLOCK_BUFFER,    /* pages into which the SSD is read for a peer; in no index and no list */
    BLOCK_ANNEX,     /* the pages of the annex of its `parent`; likewise */
};

enum block_flag {
    BLOCK_LISTED = 1,      /* in one of the policy's lists */
    BLOCK_QUEUED = 2,      /* to be written to the SSD, unless it is there */
    BLOCK_ONLY_IN_RAM = 4, /* saved, and not yet given to the SSD */
    BLOCK_FROM_SOURCE = 8, /* being read, or read and not yet counted as a hit */
    BLOCK_RECLAIMABLE = 16,
    BLOCK_FROM_PEER = 32, /* so it is never written to the SSD */
    BLOCK_FROM_PEER_SSD = 64,
    BLOCK_PROMOTED = 128, /* it was reclaimable, and is used too often to be so again */
};

/* What is left to do about the checksum of a published block. */
enum block_check {
    CHECK_DONE,
    CHECK_MISSING, /* it has none yet, and can be used */
    CHECK_DUE,     /* it is from an earlier process, and cannot be used until it is verified */
    CHECK_AWAITED, /* the same, and it is being verified for somebody who waits */
    CHECK_STATES,
};

enum buffer_state {
    BUFFER_READING,
    BUFFER_FILLED,
    BUFFER_FAILED,
};

/* Slot numbers name blocks. Slot 0 is no block. */
struct block {
    _Atomic uint8_t state;
    uint8_t flags;
    uint16_t kind; /* namespace << GROUP_BITS | group */
    uint32_t more; /* the slot that lists further extents; in a free slot, the next free one */
    union {
        struct key key;
        struct {
            uint64_t checksum, bytes;
        } annex;
    };
    struct extent first;
    uint64_t used_at : 44;     /* the number of the turn that used it last */
    uint64_t reuse_class : 12; /* of that turn. It comes from the file, so may be any value. */
    /* These have meaning only to the process that wrote them. */
    uint64_t place : 2;
    uint64_t is_branch : 1;  /* it has had two children */
    uint64_t must_write : 1; /* for a flush or a drain */
    uint64_t unused : 2;
    uint64_t check : 2;
    uint32_t parent; /* the block before it in its prefix */
    /* The rest has meaning only to the process that wrote it. */
    uint32_t children;
    uint32_t pins;
    uint32_t colder, hotter;
    union {
        uint32_t fill;          /* while it is filling */
        uint32_t write_checked; /* then: the SSD's clock when its copy there was last seen to */
        enum buffer_state buffer;
    };
};

struct extent_slot {
    _Atomic uint8_t state;
    uint8_t count;
    uint16_t unused;
    uint32_t more;
    struct extent extents[EXTENTS_PER_SLOT];
};

union slot {
    struct block block;
    struct extent_slot list;
};

/* What a lookup seldom needs of a block. It lies apart, so that a slot stays one cache line. */
struct block_extra {
    struct block_stamp stamp;
    struct key parent;      /* of the block before it in its group, held or not; zeros for none */
    _Atomic uint32_t annex; /* its slot, or 0 */
    uint32_t unused;
    _Atomic uint64_t seal;     /* of its entry; see seal.h */
    _Atomic uint64_t checksum; /* of its pages and its name, or NO_CHECKSUM */
};

struct namespace_record {
    _Atomic uint32_t seal; /* 0 if it is not in use */
    struct namespace_id id;
    char tenant[TENANT_NAME_BYTES];
    char label[LABEL_BYTES];
};

/* The slots' extras follow it, at table_slots_bytes(). */
struct table_image {
    _Atomic uint32_t slots_made; /* slots from here on were never written, and may not be backed */
    _Atomic uint32_t slots_made_seal;
    uint8_t unused[PAGE_BYTES / 2 - 2 * sizeof(uint32_t)];
    uint16_t label_seals[MAX_NAMESPACES];
    struct namespace_record namespaces[MAX_NAMESPACES];
    union slot slots[];
};

_Static_assert(sizeof(union slot) == CACHE_LINE_BYTES, "a block is one cache line");
_Static_assert(sizeof(struct namespace_record) == 1024 && sizeof(struct block_extra) == 64 &&
                   offsetof(struct table_image, namespaces) == PAGE_BYTES,
               "part of the pool file's format");
