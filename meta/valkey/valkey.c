/* The back end for Valkey and Redis. */
#include <errno.h>
#include <stdlib.h>

#include "meta/back_end.h"
#include "meta/valkey/changes.h"
#include "meta/valkey/discovery.h"
#include "meta/valkey/epoch.h"
#include "meta/valkey/erasures.h"
#include "meta/valkey/lookup.h"
#include "meta/valkey/owners.h"
#include "meta/valkey/sweep.h"

struct valkey {
    struct directory directory;
    struct valkey_epoch epoch;
    struct sweep sweep;
    struct discovery discovery;
    struct shards shards;
};

static int dial(struct directory **directory, const struct directory_location *location,
                int64_t deadline_ns, struct error *error)
{
    struct valkey *valkey = calloc(1, sizeof *valkey);
    if (!valkey)
        return FAIL_MEMORY(error);
    valkey->directory.location = location;
    *directory = &valkey->directory;
    return discovery_open(&valkey->discovery, &valkey->shards, location, deadline_ns, error);
}

static void hang_up(struct directory *directory)
{
    struct valkey *valkey = (struct valkey *)directory;
    discovery_close(&valkey->discovery);
    shards_close(&valkey->shards);
    free(valkey);
}

static int check_master(struct valkey *valkey, int64_t deadline_ns, struct error *error)
{
    return discovery_check(&valkey->discovery, &valkey->shards, deadline_ns, error);
}

/* `claim` and `holder` may be NULL. */
static int claim_epoch(struct directory *directory, const struct address *owner,
                       int64_t lifetime_ns, const struct claim *claim, struct claim *holder,
                       int64_t deadline_ns, struct error *error)
{
    struct valkey *valkey = (struct valkey *)directory;
    int code = valkey_epoch_begin(&valkey->epoch, &valkey->shards, owner, lifetime_ns, claim,
                                  holder, deadline_ns, error);
    /* Or else a server that is full of dead records would never have an owner to sweep it. */
    if (code == -ENOSPC) {
        valkey->sweep.is_littered = true;
        sweep_step(&valkey->sweep, &valkey->shards, deadline_ns, &(struct error){0});
    }
    return code;
}

static int begin_epoch(struct directory *directory, const struct address *owner,
                       int64_t lifetime_ns, int64_t deadline_ns, struct error *error)
{
    return claim_epoch(directory, owner, lifetime_ns, NULL, NULL, deadline_ns, error);
}

static int heartbeat(struct directory *directory, int64_t deadline_ns, struct error *error)
{
    struct valkey *valkey = (struct valkey *)directory;
    int code = check_master(valkey, deadline_ns, error);
    if (code == 0)
        code = valkey_epoch_renew(&valkey->epoch, &valkey->shards, deadline_ns, error);
    return code ? code : sweep_step(&valkey->sweep, &valkey->shards, deadline_ns, error);
}

static int end_epoch(struct directory *directory, int64_t deadline_ns, struct error *error)
{
    struct valkey *valkey = (struct valkey *)directory;
    return valkey_epoch_end(&valkey->epoch, &valkey->shards, deadline_ns, error);
}

static bool is_reclaimable(const struct change *change, const struct roster *roster)
{
    uint32_t in_ram = 1;
    for (size_t i = 0; i < change->before.count; i++) {
        const struct record *record = &change->before.at[i];
        if (!(record->tiers & IN_RAM))
            continue;
        if (epoch_id_equal(&record->epoch, &change->record.epoch))
            return false;
        const struct member *member = roster_find(roster, &record->epoch);
        in_ram += member && member->address;
    }
    return (change->record.tiers & IN_RAM) && in_ram >= RECLAIM_FROM_OWNER;
}

/* Removing the dead among the other owners is how a refill clears away its own predecessor. */
static int judge_other_owners(const struct changes *changes, struct directory_update *updates,
                              int64_t deadline_ns, struct error *error)
{
    struct roster roster = {0};
    struct changes removals = {{changes->pipeline.shards}};
    for (uint32_t i = 0; i < changes->count; i++)
        roster_meet(&roster, changes->all[i].before);
    int code = roster_check(&roster, changes->pipeline.shards, deadline_ns, error);
    for (uint32_t i = 0; code == 0 && i < changes->count; i++) {
        const struct change *change = &changes->all[i];
        updates[change->order].reclaimable = is_reclaimable(change, &roster);
        changes_remove_dead(&removals, &roster, &change->part, change->key, change->before);
    }
    if (code == 0)
        code = changes_apply(&removals, deadline_ns, error);
    changes_free(&removals);
    roster_free(&roster);
    return code;
}

static int publish(struct directory *directory, struct directory_update *updates, uint32_t count,
                   int64_t deadline_ns, struct error *error)
{
    struct valkey *valkey = (struct valkey *)directory;
    struct changes changes = {{&valkey->shards}};
    for (uint32_t i = 0; i < count; i++) {
        struct part part = part_of(&updates[i].id, updates[i].group, updates[i].key);
        changes_add(&changes, &part, updates[i].key,
                    (struct record){valkey->epoch.id, updates[i].tiers});
    }
    int code = changes_apply(&changes, deadline_ns, error);
    if (code == 0)
        code = valkey_epoch_confirm(&valkey->epoch, &valkey->shards, deadline_ns, error);
    if (code == 0)
        code = judge_other_owners(&changes, updates, deadline_ns, error);
    changes_free(&changes);
    return code ? code
                : sweep_after_updates(&valkey->sweep, &valkey->shards, count, deadline_ns, error);
}

static int ask_for_plan(struct directory *directory, const struct plan_question *question,
                        struct plan *plan, int64_t deadline_ns, struct error *error)
{
    struct valkey *valkey = (struct valkey *)directory;
    int code = check_master(valkey, deadline_ns, error);
    return code ? code : valkey_plan(&valkey->shards, question, plan, deadline_ns, error);
}

static int list_hosts(struct directory *directory, struct writer *hosts, int64_t deadline_ns,
                      struct error *error)
{
    return valkey_list_owners(&((struct valkey *)directory)->shards, hosts, deadline_ns, error);
}

static int check_in(struct directory *directory, const struct check_in *check_in,
                    struct list_news *news, int64_t deadline_ns, struct error *error)
{
    /* Every host checks in, and often, so this connection keeps watch for the others. */
    struct valkey *valkey = (struct valkey *)directory;
    int code = discovery_watch(&valkey->discovery, &valkey->shards, deadline_ns, error);
    return code ? code : valkey_check_in(&valkey->shards, check_in, news, deadline_ns, error);
}

static int list_reports(struct directory *directory, struct list_place place,
                        struct list_state *state, struct writer *reports, int64_t deadline_ns,
                        struct error *error)
{
    return valkey_list_reports(&((struct valkey *)directory)->shards, place, state, reports,
                               deadline_ns, error);
}

static int ping(struct directory *directory, int64_t deadline_ns, struct error *error)
{
    struct valkey *valkey = (struct valkey *)directory;
    int code = check_master(valkey, deadline_ns, error);
    return code ? code : shards_ping(&valkey->shards, deadline_ns, error);
}

const struct directory_back_end valkey_back_end = {
    dial,         hang_up,    begin_epoch, heartbeat,    end_epoch,   publish,
    ask_for_plan, list_hosts, check_in,    list_reports, claim_epoch, ping,
};
