/* What a kind of directory provides. directory.c has checked the arguments by then. */
#pragma once

#include "meta/claim.h"
#include "meta/erasures.h"

/* The first member of a back end's own connection. */
struct directory {
    const struct directory_location *location;
    bool has_epoch;
};

struct directory_back_end {
    /* Sets `directory` as soon as there is something to close, even if it then fails. */
    int (*connect)(struct directory **directory, const struct directory_location *location,
                   int64_t deadline_ns, struct error *error);
    void (*close)(struct directory *directory);
    int (*begin_epoch)(struct directory *directory, const struct address *owner,
                       int64_t lifetime_ns, int64_t deadline_ns, struct error *error);
    int (*heartbeat)(struct directory *directory, int64_t deadline_ns, struct error *error);
    int (*end_epoch)(struct directory *directory, int64_t deadline_ns, struct error *error);
    int (*publish)(struct directory *directory, struct directory_update *updates, uint32_t count,
                   int64_t deadline_ns, struct error *error);
    int (*plan)(struct directory *directory, const struct plan_question *question,
                struct plan *plan, int64_t deadline_ns, struct error *error);
    /* Appends each as a `struct directory_host`, in any order and perhaps more than once. */
    int (*list_hosts)(struct directory *directory, struct writer *hosts, int64_t deadline_ns,
                      struct error *error);
    int (*check_in)(struct directory *directory, const struct check_in *check_in,
                    struct list_news *news, int64_t deadline_ns, struct error *error);
    /* As list_hosts does. Each step can only make `state` worse. */
    int (*list_reports)(struct directory *directory, struct list_place place,
                        struct list_state *state, struct writer *reports, int64_t deadline_ns,
                        struct error *error);
    /* For a refusal it only sets `holder` and gives -EADDRINUSE. */
    int (*claim_epoch)(struct directory *directory, const struct address *owner,
                       int64_t lifetime_ns, const struct claim *claim, struct claim *holder,
                       int64_t deadline_ns, struct error *error);
    /* One round trip on every socket that the connection has open. */
    int (*ping)(struct directory *directory, int64_t deadline_ns, struct error *error);
};

extern const struct directory_back_end kvring_back_end, valkey_back_end;

#define EPOCH_HAS_DIED "this host's epoch has died: a heartbeat came late, or a newer epoch began"

/* Whether others could dial it: HOST:PORT with both parts, and nothing around it. */
bool owner_is_valid(const char *text);

/* -EPROTO unless the plan is one that the question could have got. */
int directory_check_plan(const struct plan_question *question, const struct plan *plan,
                         struct error *error);

/* Shows that the connection still works, and keeps proxies from forgetting it. */
int directory_ping(struct directory *directory, int64_t deadline_ns, struct error *error);

static inline bool updates_share_kind(const struct directory_update *left,
                                      const struct directory_update *right)
{
    return left->group == right->group && namespace_id_equal(&left->id, &right->id);
}
