/*
 * libkvring: the client of the kvring sidecar.
 *
 * Attach an engine's KV memory once, then probe, prefetch, look up, load and save blocks by key.
 * Each of those is submitted, and later collected exactly once by kvr_wait() or kvr_poll(), or
 * given up by kvr_forget(). A missing, dead or frozen sidecar only makes operations end with a
 * count of 0; the library attaches again by itself. The sidecar may be of an older or a newer
 * release.
 *
 * Calls return 0 or a negative errno value, and kvr_last_error() says more. None prints, exits or
 * raises a signal. Any thread may use a client, but nothing may overlap kvr_close(). A client does
 * not survive fork(): in the child every call but kvr_close() gives -ECHILD.
 *
 * Zero an option struct and set `size` to its sizeof; zero means "the default" in every field.
 * The library copies what it needs, so arguments may be freed when a call returns.
 */
#ifndef KVRING_H
#define KVRING_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KVR_MIN_KEY_BYTES 8
#define KVR_MAX_KEY_BYTES 64
#define KVR_MAX_KEYS 131072     /* in one request */
#define KVR_MAX_OPERATIONS 1000 /* of one client, submitted and not yet collected */
#define KVR_NO_BLOCK UINT32_MAX /* in a block list: leave this position out */
#define KVR_PAGE_BYTES 4096     /* the unit of a probe's hit_pages */
#define KVR_MAX_ANNEX_BYTES 16384
#define KVR_BLOCK_ID_BYTES 16
#define KVR_FOREVER (-1)

typedef struct kvr_client kvr_client;

/* Names an operation. Never 0, and never reused by its client. */
typedef uint64_t kvr_op;

const char *kvr_version(void);

/* Why this thread's last failed call failed. Valid until its next call. */
const char *kvr_last_error(void);

/* ---- Memory ---- */

/* Zeroed, page-aligned memory that the sidecar can map, so that each byte is copied once. */
int kvr_alloc(size_t bytes, void **memory);

/* The memory goes once every client that uses it is closed too. NULL is ignored. */
int kvr_free(void *memory);

/* ---- Attaching ---- */

/*
 * One segment of every block, such as one layer's K: `repeat` pieces of `length` bytes.
 * Piece r of block b starts at start + b * block_stride + r * repeat_stride.
 * A client's runs are all in host memory, or all on one GPU; the library finds out which.
 */
struct kvr_run {
    void *start;
    int64_t block_stride;
    uint64_t length;
    int64_t repeat_stride;
    uint32_t repeat; /* default 1 */
    uint32_t layer;  /* for kvr_wait_layers(); a group lists its runs in order of layer */
};

/* Layers that share a block table. */
struct kvr_group {
    const struct kvr_run *runs;
    const char *format; /* what the bytes mean, such as "bf16 [16,8,128]"; part of the namespace */
    uint32_t run_count;
    uint32_t block_count;
    uint32_t span;   /* keys per block; default 1 */
    uint32_t window; /* trailing blocks that a hit needs; default all */
};

/*
 * The one factor that is for people only: the model's name, as ipcctl and the metrics show it. It
 * is no part of the namespace, and the clients of an instance need not agree on it.
 */
#define KVR_NAME_FACTOR "kvring.name"

struct kvr_factor {
    const char *name;
    const char *value;
};

struct kvr_attach_options {
    size_t size;
    const char *socket;   /* default: $KVRING_SOCKET, then the sidecar's own default */
    const char *instance; /* names one start of one engine; default: random */
    /* Everything that decides the bytes under a key. Only equal factors and groups share blocks. */
    const struct kvr_factor *factors;
    const struct kvr_group *groups; /* none for a scheduler, which copies nothing */
    uint32_t factor_count;
    uint32_t group_count;
    uint32_t shard;
    uint32_t shard_count; /* default 1 */
    int64_t timeout_ns;   /* for the sidecar's first answer; default 2 s, or 15 s for a GPU */
    int64_t poll_ns;      /* the longest that a wait polls first; default 100 us, negative never */
};

/*
 * Succeeds without a sidecar too. Fails if the options are wrong, or if the sidecar refuses them:
 * for example when workers of one instance disagree.
 */
int kvr_attach(const struct kvr_attach_options *options, kvr_client **client);

/*
 * Cancels what has not started, waits for what has, and releases every lease. Afterwards the
 * sidecar writes nothing to the engine's memory. NULL is ignored.
 */
void kvr_close(kvr_client *client);

/*
 * The waiting part of kvr_close(), with a timeout. After 0, kvr_close() returns at once. After
 * -ETIMEDOUT, call it again: a frozen sidecar may hold a started copy for any length of time. The
 * process may exit meanwhile, but it must not free or reuse the blocks of that copy.
 */
int kvr_shutdown(kvr_client *client, int64_t timeout_ns);

/*
 * Says that no engine will enter this client's namespace again, for example because its weights
 * were replaced. If this instance is the last to leave it, its blocks are evicted before all
 * others. Attaching to it again undoes that. Returns at once; a kvr_close() that follows waits up
 * to a second for the sidecar to take note. Without KVR_FEATURE_RETIRE it does nothing.
 */
int kvr_retire(kvr_client *client);

enum kvr_route {
    KVR_ROUTE_NONE,     /* a scheduler */
    KVR_ROUTE_SHARED,   /* the sidecar copies straight to and from the engine's memory */
    KVR_ROUTE_STAGED,   /* the library copies through a shared buffer */
    KVR_ROUTE_CUDA_IPC, /* the sidecar's GPU copies reach the engine's allocations */
    KVR_ROUTE_CUDA_VMM, /* likewise, for memory from cuMemCreate() */
};

/* What the attached sidecar can do. One of release 0.1 has none of these. */
#define KVR_FEATURE_PROBE 1U
#define KVR_FEATURE_PREFETCH 2U
#define KVR_FEATURE_RAM_ONLY 4U
#define KVR_FEATURE_CANCEL 8U /* a cancelled lookup or prefetch starts no more reads */
#define KVR_FEATURE_RETIRE 16U
#define KVR_FEATURE_ERASE 32U /* without it, a save with an erase tag or a time to live fails */
#define KVR_FEATURE_HINT 64U
#define KVR_FEATURE_SUBSCRIBE 128U /* without it, a save's annexes are left out too */

struct kvr_status {
    size_t size;
    uint32_t connected; /* 0 also while the sidecar does not answer */
    uint32_t route;
    uint32_t layer_count;
    uint32_t attaches; /* successful ones, so far */
    char instance[256];
    char problem[512];         /* why it is not connected */
    char staged_because[256];  /* why the route is KVR_ROUTE_STAGED */
    uint32_t protocol_version; /* as agreed with the sidecar; 0 without one */
    uint32_t features;         /* KVR_FEATURE_*; 0 without a sidecar */
    uint32_t era;              /* grows with each erasure; 0 without KVR_FEATURE_ERASE */
};

int kvr_get_status(kvr_client *client, struct kvr_status *status);

/* ---- Operations ---- */

/* The pin on a hit. It is plain data: any worker of the same instance can load from a copy. */
struct kvr_lease {
    uint64_t boot_id;
    uint64_t number; /* 0 after a miss */
};

/* The copy does not start before kvr_signal(). Other operations pass it meanwhile. */
#define KVR_FENCED 1U
/* Load each layer of all blocks before the next layer, and report each as it ends. */
#define KVR_BY_LAYER 2U
/*
 * Look up in RAM alone, and read nothing from the SSD or from peers. A sidecar without
 * KVR_FEATURE_RAM_ONLY gives the same hit, but may read the SSD's part for a later lookup.
 */
#define KVR_RAM_ONLY 4U

/* What kvr_hint() says of the conversation whose keys it is given, from the first. */
#define KVR_HINT_SOON 1U        /* its next request is about to come. This prefetches it too */
#define KVR_HINT_OVER 2U        /* it will not come back. This ends its rolling keep too */
#define KVR_HINT_TOOL_CALL 4U   /* its last answer ended with a tool call */
#define KVR_HINT_END_OF_TURN 8U /* its last answer ended, and waits for a person */
/*
 * Brings the prefix into RAM and holds it there for `keep_ns`, at most a day, as far as the
 * tenant's budget goes. It replaces the keep of the same keys, so a time of 0 ends that. A keep
 * outlives the client, but not the sidecar. It does not outlast an erasure or a time to live.
 */
#define KVR_HINT_KEEP 16U
/* With KVR_HINT_KEEP: it is a rolling keep, and replaces those of any leading part of its keys. */
#define KVR_HINT_ROLLING 32U

struct kvr_request {
    size_t size;
    /* All but load: `key_count` keys end to end, each of `key_bytes` or else key_sizes[i]. */
    const void *keys;
    const uint8_t *key_sizes;
    uint32_t key_bytes;
    uint32_t key_count; /* load: how many keys of the hit to load */
    /* Save and load: group after group, key_count / span block indices for each. */
    const uint32_t *blocks;
    /* Save: the key before the first, so that eviction takes the prefix's tail first. */
    const void *parent;
    uint32_t parent_bytes;
    /* Load: keys of the hit to pass over, a multiple of every span. */
    uint32_t first_key;
    struct kvr_lease lease;
    /*
     * Lookup, and prefetch or hint: how long the SSD and peers may take; default 0.5 s, and 10 s.
     * Probe: how long the directory may take; default 0.5 s. The client gives up 0.25 s later.
     * Save and load: how long the copy may take to start; default 5 s. A started copy runs on.
     */
    int64_t timeout_ns;
    uint64_t tag; /* comes back in the result */
    uint32_t flags;
    uint32_t reserved;
    /*
     * GPU memory: the CUstream whose work so far the copy must wait for; NULL is the legacy default
     * stream. It must not be capturing a graph. Neither the stream nor the caller is made to wait.
     */
    void *stream;
    /*
     * Save. Its new blocks can be erased by this text of 1 to 4,096 bytes, and live at most so
     * long. NULL and 0 are none. A block that is stored already keeps its own.
     */
    const char *erase_tag;
    int64_t ttl_ns;
    /*
     * Save: kvr_status.era from when these data came to be, or 0 for now. The save stores nothing
     * if its tag, namespace or tenant has been erased since.
     */
    uint64_t era;
    uint64_t hints;  /* hint: KVR_HINT_* */
    int64_t keep_ns; /* with KVR_HINT_KEEP */
    /*
     * Save; may be NULL. For each key an annex of annex_sizes[i] bytes, or of 0 for none, end to
     * end. Each block keeps that of the key that names it, which is its last, and gives it to
     * subscribers. Any one shard may bring it. A stored block gains one, and never changes it.
     */
    const void *annexes;
    const uint32_t *annex_sizes;
};

enum kvr_source {
    KVR_SOURCE_RAM,
    KVR_SOURCE_SSD,
    KVR_SOURCE_PEER_RAM,
    KVR_SOURCE_PEER_SSD,
    KVR_SOURCES,
};

struct kvr_result {
    kvr_op op;
    uint64_t tag;
    /*
     * 0, or -ENOTCONN (no sidecar), -ETIMEDOUT, -ECANCELED, -ESTALE (the lease is gone), -EINVAL,
     * -E2BIG, -ENOMEM, -EIO or -EOPNOTSUPP (the sidecar lacks the feature). After a failed load,
     * the blocks from `count` on may hold anything.
     */
    int32_t status;
    uint32_t count; /* leading keys that were hit, are now stored for this shard, or were loaded */
    struct kvr_lease lease;
    const char *reason; /* static text; empty after success */
    __extension__ union {
        uint32_t hit_blocks[KVR_SOURCES]; /* lookup: the blocks of all groups, by where they were */
        uint32_t hit_pages[KVR_SOURCES];  /* probe: the size of the hit, by where it is */
    };
    /*
     * How long the work took, whenever the result is collected: without the wait for a fence, and
     * for a staged copy with the library's part. 0 from a sidecar of release 0.1.
     */
    int64_t elapsed_ns;
    /* Lookup, prefetch, hint: `count`, or more if reads were late or failed, or a keep is cut. */
    uint32_t found;
    uint32_t ram_count;  /* probe: the hit from RAM alone */
    int64_t expected_ns; /* probe: how long the reads of the rest should take */
    uint32_t reserved[2];
};

/*
 * All seven give -EAGAIN while too many operations, or too many keys, are in flight; or -ENOTCONN
 * if those wait for a sidecar that does not answer.
 */

/*
 * Tells what a lookup would give, and what that would cost. It reads nothing, pins nothing, and
 * does not count as a use of the blocks.
 */
int kvr_probe(kvr_client *client, const struct kvr_request *request, kvr_op *op);

/*
 * Reads the prefix into the sidecar's RAM, after every lookup's reads. Its `count` is how far the
 * prefix is in RAM at its end. It leaves no pin, and does not count as a use of the blocks.
 */
int kvr_prefetch(kvr_client *client, const struct kvr_request *request, kvr_op *op);

/*
 * Says what is known of a conversation. It concerns the blocks that are stored by then, so send it
 * after their saves have ended. Its `count` is the leading keys that are now kept with
 * KVR_HINT_KEEP, or else in RAM with KVR_HINT_SOON, or else 0. Without KVR_FEATURE_HINT it does
 * nothing, and ends with -EOPNOTSUPP.
 */
int kvr_hint(kvr_client *client, const struct kvr_request *request, kvr_op *op);

/* Finds and pins the longest prefix that can be loaded. Release the lease when it has served. */
int kvr_lookup(kvr_client *client, const struct kvr_request *request, kvr_op *op);

/* The first key lies at a multiple of every span. Leave the blocks unchanged until it ends. */
int kvr_save(kvr_client *client, const struct kvr_request *request, kvr_op *op);

/* Of a group with a window, only that many blocks at the end of the list are written. */
int kvr_load(kvr_client *client, const struct kvr_request *request, kvr_op *op);

/* An empty round trip through the rings. */
int kvr_ping(kvr_client *client, kvr_op *op);

/* Lets a KVR_FENCED operation start; on a GPU, after what its stream has been given by now. */
int kvr_signal(kvr_client *client, kvr_op op);

/*
 * Ends the operation with -ECANCELED, and no byte of it ever moves. -EBUSY if its copy has started,
 * -EALREADY if it has ended. It must still be collected. A lookup or prefetch starts no more reads,
 * and what has arrived stays in the cache.
 */
int kvr_cancel(kvr_client *client, kvr_op op);

/* For the client that looked up. Loads already submitted are not affected. Idempotent. */
int kvr_release(kvr_client *client, struct kvr_lease lease);

/* ---- Collecting ---- */

/* -ETIMEDOUT if the operation has not ended by then; it goes on. A timeout of 0 only looks. */
int kvr_wait(kvr_client *client, kvr_op op, int64_t timeout_ns, struct kvr_result *result);

/* Collects the operation that ended first. Returns 1, or 0 if none has ended. */
int kvr_poll(kvr_client *client, struct kvr_result *result);

/*
 * A descriptor for an event loop; do not read or close it. After kvr_poll() has returned 0, it
 * becomes readable when there may be more to collect.
 */
int kvr_fd(kvr_client *client);

/* Makes kvr_fd() readable, for a binding that has ended an operation of its own. */
int kvr_wake(kvr_client *client);

/*
 * Waits until a load has written its first `layers` layers, and returns how many it has written:
 * fewer after the timeout. If the load has failed, returns its status. It collects nothing.
 */
int kvr_wait_layers(kvr_client *client, kvr_op op, uint32_t layers, int64_t timeout_ns);

/* Nobody will collect this operation. It goes on, and a lookup's lease is released. */
int kvr_forget(kvr_client *client, kvr_op op);

/* ---- Subscriptions ---- */

typedef struct kvr_subscription kvr_subscription;

enum kvr_event_kind {
    KVR_EVENT_RESET,   /* forget every block; a snapshot follows when there is one to give */
    KVR_EVENT_STORED,  /* it comes again for a tier only if the block has gained an annex there */
    KVR_EVENT_REMOVED, /* only ever of a block that was announced in that tier */
    KVR_EVENT_SYNCED,  /* the snapshot is whole */
};

struct kvr_event {
    uint32_t kind;
    uint32_t tier; /* KVR_SOURCE_RAM or KVR_SOURCE_SSD */
    uint32_t group;
    uint32_t has_parent; /* stored: 0 for a first block, or one whose save named no parent */
    uint8_t id[KVR_BLOCK_ID_BYTES];
    uint8_t
        parent[KVR_BLOCK_ID_BYTES]; /* the block before it in its group, which may not be held */
    const void *annex;              /* valid until the subscription's next read or its end */
    uint32_t annex_bytes;
    uint32_t reserved;
};

/* The id under which events name the block of a key. */
int kvr_block_id(const void *key, size_t key_bytes, uint8_t id[KVR_BLOCK_ID_BYTES]);

/* Stored events bring their blocks' annexes. */
#define KVR_WITH_ANNEXES 1U

/*
 * Follows which blocks of the client's namespace each tier of this host holds. It succeeds without
 * a sidecar, and before the last shard has attached. kvr_close() frees those that are left.
 */
int kvr_subscribe(kvr_client *client, uint32_t flags, kvr_subscription **subscription);

/*
 * Returns how many events it has written, or 0 at the timeout. The first is a reset, and another
 * comes when the reader has fallen behind, the namespace was dropped, or the sidecar has gone. A
 * block follows its parent, if that is held in either tier. One thread at a time may read.
 *
 * -ESHUTDOWN after kvr_subscription_stop() or kvr_shutdown(). -EOPNOTSUPP while the sidecar lacks
 * KVR_FEATURE_SUBSCRIBE, and -EUSERS while it has too many subscriptions; a later read may succeed.
 */
int kvr_subscription_read(kvr_subscription *subscription, struct kvr_event *events,
                          uint32_t capacity, int64_t timeout_ns);

/* From any thread: ends a read that waits, and all later ones. */
int kvr_subscription_stop(kvr_subscription *subscription);

/* Frees it. Nothing of that subscription may overlap this. NULL is ignored. */
void kvr_unsubscribe(kvr_subscription *subscription);

#ifdef __cplusplus
}
#endif

#endif
