#include "sidecar/admin/actions.h"

#include <errno.h>
#include <sodium.h>
#include <strings.h>

#include "base/json.h"
#include "base/log.h"

#define MIN_ID_DIGITS 6

static json_t *count_writes(struct admin *admin, void *count)
{
    *(uint64_t *)count =
        store_stats(admin->store).ssd_pending_writes - ssd_stuck_writes(admin->ssd);
    return json_null();
}

int action_flush(struct admin *admin, int64_t deadline_ns, struct error *error)
{
    uint64_t waiting = 0;
    json_t *nothing;
    for (int64_t pause_ns = 50 * MICROSECOND;; pause_ns = MIN(pause_ns * 5 / 4, 5 * MILLISECOND)) {
        int code = admin_task_run(admin, count_writes, &waiting, &nothing, error);
        if (code != 0 || waiting == 0)
            return code;
        if (clock_now_ns() >= deadline_ns)
            return FAIL(error, ETIMEDOUT, "%llu blocks are still waiting for the SSD",
                        (unsigned long long)waiting);
        clock_sleep(pause_ns);
    }
}

struct emptying {
    uint64_t evicted, left;
    bool more;
};

static json_t *evict_some(struct admin *admin, void *argument)
{
    struct emptying *emptying = argument;
    emptying->more = store_evict_some(admin->store, &emptying->evicted);
    emptying->left = store_stats(admin->store).blocks;
    return json_null();
}

int action_evict(struct admin *admin, int64_t deadline_ns, json_t **result, struct error *error)
{
    struct emptying emptying = {.more = true};
    int code = action_flush(admin, deadline_ns, error);
    if (code != 0)
        return FAIL(error, -code, "nothing was evicted: %s", error->text);
    while (code == 0 && emptying.more && clock_now_ns() < deadline_ns)
        code = admin_task_run(admin, evict_some, &emptying, result, error);
    *result = json_object();
    json_put_count(*result, "evicted_blocks", emptying.evicted);
    json_put_count(*result, "blocks_in_use", emptying.left);
    return code;
}

static int resolve(const char *name, const json_t *namespaces, struct namespace_id *id,
                   struct error *error)
{
    size_t digits = strlen(name);
    if (digits < MIN_ID_DIGITS || digits > 2 * sizeof *id ||
        strspn(name, "0123456789abcdefABCDEF") != digits)
        return FAIL(error, EINVAL,
                    "'%.80s' is not a namespace; give at least %d digits of an id from `ipcctl "
                    "namespaces`",
                    name, MIN_ID_DIGITS);
    /* A whole id need not be known: an SSD ring that is still recovering may yet find it. */
    const char *whole = name;
    unsigned matches = digits == 2 * sizeof *id;
    for (size_t i = 0; digits < 2 * sizeof *id && i < json_array_size(namespaces); i++) {
        const char *known = json_text(json_array_get(namespaces, i), "namespace");
        if (strncasecmp(known, name, digits) == 0) {
            whole = known;
            matches++;
        }
    }
    if (matches != 1)
        return FAIL(error, EINVAL, "%u namespaces begin with %s; see `ipcctl namespaces --json`",
                    matches, name);
    return sodium_hex2bin(id->bytes, sizeof *id, whole, 2 * sizeof *id, NULL, NULL, NULL);
}

static json_t *drop_now(struct admin *admin, void *id)
{
    json_t *result = json_object();
    json_put_text(result, "namespace", namespace_id_text(id).text);
    json_put_count(result, "ram_blocks", store_drop(admin->store, id));
    ssd_drop_now(admin->ssd);
    return result ? result : json_null();
}

static json_t *ask_if_dropping(struct admin *admin, void *id)
{
    return json_boolean(store_is_dropping(admin->store, id));
}

/* The control thread sweeps a slice of the table in each of its turns. */
static int wait_for_sweep(struct admin *admin, struct namespace_id *id, int64_t deadline_ns,
                          struct error *error)
{
    for (json_t *is_dropping;; clock_sleep(MILLISECOND)) {
        int code = admin_task_run(admin, ask_if_dropping, id, &is_dropping, error);
        if (code != 0 || json_is_false(is_dropping))
            return code;
        if (clock_now_ns() >= deadline_ns)
            return FAIL(error, ETIMEDOUT, "it is dropped, but not all of its RAM is free yet");
    }
}

/* The tombstones are stored by now, so the SSD drops it even if the RAM does not. */
static int drop_from_tiers(struct admin *admin, struct namespace_id *id, int64_t deadline_ns,
                           json_t **result, struct error *error)
{
    struct error reason;
    int code;
    do
        code = admin_task_run(admin, drop_now, id, result, &reason);
    while (code == -ETIMEDOUT && clock_now_ns() < deadline_ns);
    if (code != 0)
        ssd_drop_now(admin->ssd);
    uint64_t records = 0;
    int ssd_code = ssd_drop_wait(admin->ssd, deadline_ns, &records, error);
    if (code != 0)
        return FAIL(error, -code, "it is still in RAM, so drop it again: %s", reason.text);
    json_put_count(*result, "ssd_blocks", records);
    log_info("namespace %s was dropped", namespace_id_text(id).text);
    return ssd_code;
}

int action_drop(struct admin *admin, const char *name, const json_t *namespaces,
                int64_t deadline_ns, json_t **result, struct error *error)
{
    struct namespace_id id;
    int code = resolve(name, namespaces, &id, error);
    if (code != 0 || (code = ssd_drop_lock(admin->ssd, deadline_ns, error)) != 0)
        return code;
    int tombstone_code = ssd_drop_begin(admin->ssd, &id, error);
    code = drop_from_tiers(admin, &id, deadline_ns, result, error);
    if (code != 0 || (code = tombstone_code) != 0)
        return code;
    return wait_for_sweep(admin, &id, deadline_ns, error);
}
