/*
 * The directory: which host holds which block, in which tier. It is only a hint, and sidecars can
 * always refill it. One interface serves kvring-meta, and Valkey or Redis.
 *
 * A `struct directory` is one connection, for one thread. Every call blocks, until its deadline at
 * most. After any error the only thing left to do is to close it: what was sent may or may not
 * have arrived, so an owner connects again, begins a new epoch and sends everything anew.
 */
#pragma once

#include "base/net/credentials.h"
#include "meta/plan.h"

#define DIRECTORY_UPDATES 4096 /* in one call */
#define DIRECTORY_SEEDS 16

/* The RAM owner, by order of arrival, that is first told that its copy is reclaimable. */
#define RECLAIM_FROM_OWNER 3

struct directory_login {
    char user[256], password[SECRET_FILE_BYTES + 1]; /* either may be empty */
};

struct directory_location {
    const struct directory_back_end *back_end;
    struct address seeds[DIRECTORY_SEEDS]; /* tried in turn; there is at least one */
    uint32_t seed_count;
    char shown[512]; /* the URL without its passwords, for logs */
    struct credentials credentials;

    /* Valkey and Redis. */
    struct directory_login login, sentinel_login;
    uint32_t database;
    char master_name[128]; /* if it is not empty, the seeds are Sentinels */
    bool uses_tls;
    struct tls *tls;           /* from directory_location_open() */
    struct topology *topology; /* likewise */
};

/*
 * Reads kvring://HOST:PORT, or one of the URLs in docs/valkey.md. It takes no resource.
 * `password_file` may be NULL. An error names the flag at fault, and never shows a password.
 */
int directory_locate(struct directory_location *location, const char *url,
                     const char *password_file, const struct credentials *credentials,
                     struct error *error);

/*
 * Call it once, before the first connection. It checks the URL against --encryption and the
 * --meta-tls flags, and reads the files, whose paths outlive the location.
 */
int directory_location_open(struct directory_location *location, const struct tls_files *files,
                            struct error *error);

/* After its last connection. It may also be zeroed, or have failed to open. */
void directory_location_close(struct directory_location *location);

struct directory;

/* The location outlives the connection. */
int directory_connect(struct directory **directory, const struct directory_location *location,
                      int64_t deadline_ns, struct error *error);

/* Never waits. NULL is ignored. An epoch that was not ended lives on until its time is up. */
void directory_close(struct directory *directory);

/* ---- For an owner ---- */

/*
 * Starts with no entries. Every earlier epoch of that address is dead from now on, and this one
 * dies `lifetime_ns` after its last heartbeat. Readers ignore the entries of dead epochs.
 */
int directory_begin_epoch(struct directory *directory, const struct address *owner,
                          int64_t lifetime_ns, int64_t deadline_ns, struct error *error);

/* Fails if the epoch has died, or if the directory may have lost entries, as in a fail-over. */
int directory_heartbeat(struct directory *directory, int64_t deadline_ns, struct error *error);

int directory_end_epoch(struct directory *directory, int64_t deadline_ns, struct error *error);

struct directory_update {
    struct namespace_id id;
    struct key key;
    uint32_t group;
    uint8_t tiers; /* all that the owner now holds it in; none removes the entry */
    /* Set by the call: this made it a RAM owner, and it is the third live one or later. */
    bool reclaimable;
};

/* They take effect in order, and before the call returns. Fails if the epoch has died. */
int directory_publish(struct directory *directory, struct directory_update *updates, uint32_t count,
                      int64_t deadline_ns, struct error *error);

/* ---- For anyone ---- */

int directory_plan(struct directory *directory, const struct plan_question *question,
                   struct plan *plan, int64_t deadline_ns, struct error *error);

struct directory_host {
    struct address address;
    uint32_t features; /* of the cluster protocol; release 0.1 has none */
};

/*
 * The owners whose epochs are alive, sorted by address. The caller frees `hosts`. A kvring-meta of
 * release 0.1 gives -EOPNOTSUPP, and that error alone leaves the connection usable.
 */
int directory_list_hosts(struct directory *directory, struct directory_host **hosts,
                         uint32_t *count, int64_t deadline_ns, struct error *error);
