/*
 * The client protocol: everything that a client and the sidecar share in memory, and the limits
 * that both enforce. Fields are in the host's byte order.
 *
 * The two sides may be of different releases. A client attaches in the oldest version that it
 * speaks, and the two then state what they support in the channel's label. So, here, in attach.h
 * and in the payloads of message.h:
 *   - A new opcode, flag or outcome needs a feature, and is used only if both sides have that.
 *   - A field at the end of a completion needs nothing. An older sidecar leaves it 0, and an older
 *     client does not read it.
 *   - Any other change needs a new version.
 */
#pragma once

#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/negotiation.h"
#include "base/util.h"

#define PROTOCOL_MAGIC 0x676e726bU /* "krng" */
#define MIN_PROTOCOL_VERSION 1
#define MAX_PROTOCOL_VERSION 1

/* Release 0.1 has none. */
#define FEATURE_PROBE 1U
#define FEATURE_PREFETCH 2U
#define FEATURE_RAM_ONLY 4U
#define FEATURE_CANCEL 8U
#define FEATURE_RETIRE 16U
#define FEATURE_ERASE 32U /* a save has a tag, a time to live and an era */
#define FEATURE_HINT 64U
#define FEATURE_SUBSCRIBE 128U /* see subscription.h; and a save may have annexes */
#define ALL_FEATURES                                                                               \
    (FEATURE_PROBE | FEATURE_PREFETCH | FEATURE_RAM_ONLY | FEATURE_CANCEL | FEATURE_RETIRE |       \
     FEATURE_ERASE | FEATURE_HINT | FEATURE_SUBSCRIBE)

#define MIN_KEY_BYTES 8
#define MAX_KEY_BYTES 64
#define MAX_KEYS (1U << 17)           /* in one request */
#define MAX_REQUEST_BLOCKS (1U << 20) /* in one request, over all groups */
#define MAX_TAG_BYTES 4096
#define MAX_ANNEX_BYTES 16384U
#define MAX_SHARDS 64
#define MAX_GROUPS 64
#define MAX_RUNS 16384 /* in one layout, over all groups */
#define MAX_LAYERS 4096
#define MAX_REGIONS 1024
#define MAX_CHUNKS 15000          /* of CUDA VMM memory, over all regions */
#define MAX_SHARD_BYTES (4 * GIB) /* of one block */
#define MAX_FACTORS 128
#define MAX_NAME_BYTES 255
#define MAX_FACTOR_BYTES 16384 /* of all names and values together */

/* A dead process's copies to or from a GPU may land for this long after it has gone. */
#define DEVICE_GRACE_NS INT64_C(1000000000)

#define IPC_RING_SLOTS 1024U
#define ARENA_BYTES (16 * MIB)
#define NO_BLOCK UINT32_MAX

enum opcode {
    OP_PING = 1,
    OP_LOOKUP,
    OP_SAVE,
    OP_LOAD,
    OP_RELEASE,
    OP_PROBE,
    OP_PREFETCH,
    OP_CANCEL, /* has the sidecar look at the claim word of the operation whose id is in `lease` */
    OP_RETIRE, /* no engine will enter this client's namespace again */
    OP_HINT,
    OP_COUNT,
};

#define SUBMIT_BY_LAYER 1U /* load */
#define SUBMIT_RAM_ONLY 2U /* lookup: nothing is read from the SSD or from peers */
#define SUBMIT_ANNEXES 4U  /* save */

/* What a hint says. kvring.h explains them. */
#define HINT_FLAG_SOON 1U
#define HINT_FLAG_OVER 2U
#define HINT_FLAG_TOOL_CALL 4U
#define HINT_FLAG_END_OF_TURN 8U
#define HINT_FLAG_KEEP 16U
#define HINT_FLAG_ROLLING 32U
#define ALL_HINT_FLAGS 63U

/*
 * The arguments lie in the arena, in this order, each only where the opcode has it:
 *   blocks  save, load          per group, count / span indices of 32 bits
 *   lengths save with annexes   32 bits per key: the bytes of its annex
 *   sizes   save, the searches  one byte per key, only if key_bytes is 0
 *   parent  save                parent_bytes
 *   tag     save                tag_bytes
 *   keys    save, the searches  end to end
 *   annexes save with annexes   end to end
 */
struct submission {
    uint64_t id; /* never reused; id % IPC_RING_SLOTS names the operation's slot */
    uint8_t opcode;
    uint8_t flags;
    uint8_t key_bytes;
    uint8_t parent_bytes;
    uint32_t count; /* keys */
    union {
        uint32_t first;     /* load: keys of the lease to pass over */
        uint32_t tag_bytes; /* save */
        uint32_t hints;     /* hint: HINT_FLAG_* */
    };
    uint32_t args_offset;
    uint32_t args_bytes;
    uint32_t era; /* save: what the label had when its data came to be, or 0 */
    union {
        uint64_t lease;
        int64_t ttl_ns;  /* save; 0 for none */
        int64_t keep_ns; /* hint */
    };
    int64_t timeout_ns;   /* relative, as the two sides may not share a clock */
    int64_t submitted_ns; /* on the client's clock; the sidecar never acts on it */
};

enum outcome {
    OUTCOME_DONE,
    OUTCOME_CANCELLED,
    OUTCOME_UNKNOWN_LEASE,
    OUTCOME_OUTSIDE_LEASE,
    OUTCOME_SHAPE_MISMATCH,
    OUTCOME_TOO_MANY_BLOCKS,
    OUTCOME_NO_MEMORY,
    OUTCOME_CLOSING,
    OUTCOME_DROPPED,
    OUTCOME_DEVICE_ERROR,
    OUTCOME_NOT_PINNED, /* the connection closes too, and the next attach is told to stage */
    OUTCOME_COUNT,
};

/* Where a block of a hit was when the lookup began. */
enum hit_source {
    HIT_RAM,
    HIT_SSD,
    HIT_PEER_RAM,
    HIT_PEER_SSD,
    HIT_SOURCES,
};

struct completion {
    uint64_t id;
    uint32_t outcome;
    uint32_t count; /* leading keys hit, stored, loaded, kept or, after a prefetch, in RAM */
    union {
        uint64_t lease;       /* lookup: 0 if count is 0 */
        uint64_t expected_ns; /* probe: how long the reads should take */
    };
    union {
        uint32_t hit_blocks[HIT_SOURCES]; /* lookup */
        uint32_t hit_pages[HIT_SOURCES];  /* probe: in units of 4 KiB */
    };
    uint64_t elapsed_ns; /* from taking the entry off its ring */
    uint32_t found;      /* lookup, prefetch: the hit if every read had succeeded in time */
    uint32_t ram_count;  /* probe: the hit from RAM alone */
};

/* One cache line, so that handing an entry over moves exactly one line between cores. */
struct ipc_ring_cell {
    alignas(CACHE_LINE_BYTES) _Atomic uint64_t index; /* 1 + the position last written here */
    union {
        struct submission submission;
        struct completion completion;
    };
};

/* Each side keeps its own position privately. `tail` and `head` only show them to observers. */
struct ipc_ring {
    alignas(CACHE_LINE_BYTES) _Atomic uint64_t tail;
    alignas(CACHE_LINE_BYTES) _Atomic uint64_t head;
    struct ipc_ring_cell cells[IPC_RING_SLOTS];
};

/* What both sides know of a save or load while it runs. */
struct slot_words {
    _Atomic uint64_t claim;
    _Atomic uint32_t layers_done;
};

struct channel_label {
    uint32_t magic;
    uint32_t version; /* the sidecar's oldest */
    uint64_t client;
    char instance[MAX_NAME_BYTES + 1];
    /* These lie in padding of release 0.1, which neither writes nor reads them. */
    struct protocol_support sidecar_supports; /* written before the welcome */
    struct protocol_support client_supports;  /* written before the first submission */
    _Atomic uint32_t era;                     /* 1 + the erasures that the sidecar knows */
};

#define CHANNEL_MEMFD_NAME "kvring-channel"

/* One client's sealed memfd. The client can write all of it, so the sidecar believes none of it. */
struct channel {
    struct channel_label label;
    alignas(CACHE_LINE_BYTES) _Atomic uint32_t sidecar_sleeps;
    alignas(CACHE_LINE_BYTES) _Atomic uint32_t client_sleeps;
    struct ipc_ring submissions;
    struct ipc_ring completions;
    struct slot_words slots[IPC_RING_SLOTS];
    alignas(4096) unsigned char arena[ARENA_BYTES];
};

_Static_assert(sizeof(struct ipc_ring_cell) == CACHE_LINE_BYTES, "an entry is one cache line");
_Static_assert(offsetof(struct channel, sidecar_sleeps) == 320, "the label keeps its size");
_Static_assert((MAX_KEYS + 1) * (MAX_KEY_BYTES + UINT64_C(1)) + MAX_REQUEST_BLOCKS * UINT64_C(4) <=
                   ARENA_BYTES,
               "the largest request without annexes fits the arena");

static inline struct protocol_support protocol_support_with(uint32_t features)
{
    return (struct protocol_support){MIN_PROTOCOL_VERSION, MAX_PROTOCOL_VERSION, features};
}

/* What the other side must have before it is sent this opcode. */
static inline uint32_t opcode_feature(unsigned opcode)
{
    static const uint32_t features[OP_COUNT] = {
        [OP_PROBE] = FEATURE_PROBE,   [OP_PREFETCH] = FEATURE_PREFETCH,
        [OP_CANCEL] = FEATURE_CANCEL, [OP_RETIRE] = FEATURE_RETIRE,
        [OP_HINT] = FEATURE_HINT,
    };
    return opcode < OP_COUNT ? features[opcode] : 0;
}

/* The flags that a submission of this opcode may have. */
static inline unsigned opcode_flags(unsigned opcode)
{
    static const uint8_t flags[OP_COUNT] = {
        [OP_LOAD] = SUBMIT_BY_LAYER, [OP_LOOKUP] = SUBMIT_RAM_ONLY, [OP_SAVE] = SUBMIT_ANNEXES};
    return opcode < OP_COUNT ? flags[opcode] : 0;
}

static inline bool submission_has_annexes(const struct submission *entry)
{
    return entry->opcode == OP_SAVE && entry->flags & SUBMIT_ANNEXES;
}

/* The operations that look for a prefix. They have keys, and move no byte of the engine's. */
static inline bool opcode_searches(unsigned opcode)
{
    return opcode == OP_LOOKUP || opcode == OP_PROBE || opcode == OP_PREFETCH || opcode == OP_HINT;
}

/* What is wrong with a hint whose flags are all known, or NULL. */
static inline const char *hint_conflict(uint32_t hints, int64_t keep_ns)
{
    if (!hints)
        return "a hint must say something";
    if (hints & HINT_FLAG_OVER && hints & (HINT_FLAG_SOON | HINT_FLAG_KEEP))
        return "a conversation that is over can be neither needed soon nor kept";
    if (hints & HINT_FLAG_TOOL_CALL && hints & HINT_FLAG_END_OF_TURN)
        return "an answer ends with a tool call or with the end of its turn, not both";
    if (!(hints & HINT_FLAG_KEEP) && (keep_ns || hints & HINT_FLAG_ROLLING))
        return "only a keep has a time, or is rolling";
    return keep_ns < 0 ? "the time of a keep cannot be negative" : NULL;
}

static inline const char *opcode_name(unsigned opcode)
{
    static const char *const names[OP_COUNT] = {"invalid", "ping",    "lookup", "save",
                                                "load",    "release", "probe",  "prefetch",
                                                "cancel",  "retire",  "hint"};
    return names[opcode < COUNT_OF(names) ? opcode : 0];
}

static inline const char *outcome_name(unsigned outcome)
{
    static const char *const names[OUTCOME_COUNT] = {
        [OUTCOME_DONE] = "done",
        [OUTCOME_CANCELLED] = "cancelled",
        [OUTCOME_UNKNOWN_LEASE] = "the lease was released, expired or belongs to another instance",
        [OUTCOME_OUTSIDE_LEASE] = "the lease does not cover every block asked for",
        [OUTCOME_SHAPE_MISMATCH] = "the stored segments do not fit this layout",
        [OUTCOME_TOO_MANY_BLOCKS] = "the request covers more than 1048576 blocks",
        [OUTCOME_NO_MEMORY] = "the sidecar is out of memory",
        [OUTCOME_CLOSING] = "the sidecar is closing the connection",
        [OUTCOME_DROPPED] = "the namespace was dropped",
        [OUTCOME_DEVICE_ERROR] = "the GPU driver refused the copy; see ipcctl status",
        [OUTCOME_NOT_PINNED] = "the GPU driver cannot pin that part of the pool",
    };
    return outcome < OUTCOME_COUNT ? names[outcome] : "invalid";
}
