#include "sidecar/admin/drain.h"

#include <errno.h>
#include <inttypes.h>

#include "base/json.h"
#include "base/log.h"
#include "shmipc/command.h"
#include "sidecar/admin/answer.h"
#include "sidecar/admin/task.h"

#define REPORT_EVERY_NS (200 * MILLISECOND)
#define PAUSE_NS (2 * MILLISECOND)
#define STALL_NS COMMAND_WORK_NS

struct drain {
    struct admin *admin;
    int socket_fd;
    struct handover *handover; /* NULL for a drain to the SSD */
    uint64_t max_pages;
    uint64_t unnamed; /* records of release 0.1 whose tenant is not known */
    struct inventory inventory;
    struct write_out write_out;
    enum step step;
    const char *state;
    int64_t began_ns, report_due_ns;
    bool is_stopped;
};

static atomic_flag is_running = ATOMIC_FLAG_INIT;

/* ---- Progress ---- */

static json_t *describe(const struct drain *drain)
{
    const struct inventory *inventory = &drain->inventory;
    const uint64_t *blocks = inventory->blocks;
    uint64_t all_blocks = 0, all_pages = 0;
    for (unsigned state = 0; state < ITEM_STATES; state++) {
        all_blocks += blocks[state];
        all_pages += inventory->pages[state];
    }
    json_t *report = json_object();
    json_put_text(report, "state", drain->state);
    json_put_text(report, "to", drain->handover ? "peers" : "ssd");
    json_put_count(report, "blocks", all_blocks);
    json_put_count(report, "total_bytes", all_pages * PAGE_BYTES);
    json_put_count(report, "moved_blocks", blocks[ITEM_MOVED]);
    json_put_count(report, "moved_bytes", inventory->pages[ITEM_MOVED] * PAGE_BYTES);
    json_put_count(report, "present_blocks", blocks[ITEM_PRESENT]);
    json_put_count(report, "gone_blocks", blocks[ITEM_GONE]);
    json_put_count(report, "failed_blocks", blocks[ITEM_FAILED]);
    json_put_count(report, "pending_blocks", blocks[ITEM_PENDING] + blocks[ITEM_UNDER_WAY]);
    json_put_seconds(report, "elapsed_seconds", clock_now_ns() - drain->began_ns);
    if (drain->handover)
        json_object_set_new(report, "peers", handover_report(drain->handover));
    return report;
}

/* A reader that has paused, in a pager say, misses reports and does not hold the drain up. */
static void send_progress(struct drain *drain)
{
    struct error error;
    json_t *report = describe(drain);
    drain->is_stopped = answer_send(drain->socket_fd, report, NULL, 0, STALL_NS, &error) != 0;
    json_decref(report);
    drain->report_due_ns = clock_now_ns() + REPORT_EVERY_NS;
}

/* Between any two steps. */
static int check_in(struct drain *drain, struct error *error)
{
    struct pollfd watch = {drain->socket_fd, POLLIN | POLLOUT};
    poll(&watch, 1, 0);
    drain->is_stopped |= (watch.revents & ~POLLOUT) != 0;
    if (!drain->is_stopped && watch.revents & POLLOUT && clock_now_ns() >= drain->report_due_ns)
        send_progress(drain);
    if (!drain->is_stopped)
        return 0;
    return FAIL(error, ECANCELED, "the drain was stopped%s; run it again to move the rest",
                drain->admin->server->connections.stopping ? ", as the sidecar is stopping" : "");
}

/* A long drain outlasts a control thread that is slow for a moment. */
static int ask_store(struct drain *drain, admin_task_function *function, struct error *error)
{
    int64_t deadline_ns = clock_now_ns() + STALL_NS;
    int code;
    while ((code = check_in(drain, error)) == 0 &&
           (code = admin_task_run(drain->admin, function, drain, error)) == -ETIMEDOUT &&
           clock_now_ns() < deadline_ns)
        continue;
    return code;
}

/* ---- Listing ---- */

static void count_slots(struct admin *admin, void *argument)
{
    struct drain *drain = argument;
    drain->inventory.capacity = store_slot_count(admin->store);
}

static void list_some(struct admin *admin, void *argument)
{
    struct drain *drain = argument;
    drain->step = store_list_blocks(admin->store, &drain->inventory) ? STEP_AGAIN : STEP_DONE;
}

static int check_in_for_ssd(void *drain, struct error *error)
{
    return check_in(drain, error);
}

static int take_inventory(struct drain *drain, struct error *error)
{
    struct inventory *inventory = &drain->inventory;
    struct ssd_waiter waiter = {check_in_for_ssd, drain, STALL_NS};
    drain->state = "listing";
    int code = ssd_await_recovery(drain->admin->ssd, &waiter, error);
    if (code != 0 || (code = ask_store(drain, count_slots, error)) != 0)
        return code;
    inventory_reserve(inventory, inventory->capacity);
    for (drain->step = STEP_AGAIN; code == 0 && drain->step != STEP_DONE;)
        code = ask_store(drain, list_some, error);
    if (code != 0)
        return code;
    inventory_rank(inventory);
    if (drain->handover &&
        (code = ssd_list(drain->admin->ssd, inventory, &drain->unnamed, &waiter, error)) != 0)
        return code;
    if (inventory->has_failed)
        return FAIL(error, ENOMEM, "there is not enough memory to list the blocks");
    inventory_close(inventory, drain->max_pages);
    drain->state = "moving";
    return 0;
}

/* ---- Moving ---- */

static void write_some_out(struct admin *admin, void *argument)
{
    struct drain *drain = argument;
    drain->write_out.stuck_writes = ssd_stuck_writes(admin->ssd);
    drain->step = store_write_out(admin->store, &drain->write_out);
}

static int drain_to_ssd(struct drain *drain, struct error *error)
{
    const struct write_out *out = &drain->write_out;
    drain->write_out.inventory = &drain->inventory;
    int64_t stalls_ns = clock_now_ns() + STALL_NS;
    for (drain->step = STEP_AGAIN; drain->step != STEP_DONE;) {
        uint32_t settled = out->settled;
        int code = ask_store(drain, write_some_out, error);
        if (code != 0)
            return code;
        if (drain->step != STEP_WAIT || out->settled != settled)
            stalls_ns = clock_now_ns() + STALL_NS;
        else if (clock_now_ns() >= stalls_ns)
            return FAIL(error, ETIMEDOUT,
                        "the SSD has written nothing for %.0f s; see `ipcctl ssd`",
                        clock_seconds(STALL_NS));
        if (drain->step == STEP_WAIT)
            clock_sleep(PAUSE_NS);
    }
    drain->state = "syncing";
    return ssd_sync(drain->admin->ssd, &(struct ssd_waiter){check_in_for_ssd, drain, STALL_NS},
                    error);
}

static int drain_to_peers(struct drain *drain, struct error *error)
{
    int code;
    while ((code = check_in(drain, error)) == 0 &&
           handover_advance(drain->handover, &drain->inventory, clock_now_ns() + REPORT_EVERY_NS))
        continue;
    return code;
}

/* ---- The outcome ---- */

static void explain_failures(const struct drain *drain, json_t *problems)
{
    uint64_t failed = drain->inventory.blocks[ITEM_FAILED];
    uint64_t unwritten = MIN(drain->write_out.failed_writes, failed);
    size_t i;
    json_t *peer, *peers = drain->handover ? handover_report(drain->handover) : NULL;
    json_array_foreach (peers, i, peer) {
        if (*json_text(peer, "problem"))
            json_array_append_new(problems, json_sprintf("%s: %s", json_text(peer, "address"),
                                                         json_text(peer, "problem")));
    }
    json_decref(peers);
    if (unwritten > 0)
        json_array_append_new(
            problems,
            json_sprintf("%" PRIu64 " writes to the SSD failed; see `ipcctl ssd`", unwritten));
    if (!drain->handover && failed > unwritten)
        json_array_append_new(problems,
                              json_sprintf("%" PRIu64
                                           " blocks do not fit the SSD or their tenant's share of "
                                           "it; drain --to peers, or give a --limit",
                                           failed - unwritten));
}

/* A disk that is down may hold blocks that a drain to peers could not even list. */
static json_t *conclude(struct drain *drain, const struct error *failure)
{
    const uint64_t *blocks = drain->inventory.blocks;
    json_t *problems = json_array();
    if (failure)
        json_array_append_new(problems, json_string(failure->text));
    if (blocks[ITEM_FAILED] > 0)
        explain_failures(drain, problems);
    if (blocks[ITEM_FAILED] > 0 || (drain->handover && drain->max_pages == UINT64_MAX))
        ssd_report_problems(drain->admin->ssd, problems);
    if (drain->unnamed > 0 && drain->max_pages == UINT64_MAX)
        json_array_append_new(
            problems,
            json_sprintf("%" PRIu64
                         " blocks that release 0.1 wrote to the SSD were left out, as their tenant "
                         "is known only once an engine of their model has looked one up here",
                         drain->unnamed));
    if (failure && drain->is_stopped)
        drain->state = "stopped";
    else
        drain->state =
            failure || blocks[ITEM_FAILED] || json_array_size(problems) ? "failed" : "done";
    log_info("drain to %s %s: %" PRIu64 " blocks moved, %" PRIu64 " there already, %" PRIu64
             " not moved",
             drain->handover ? "peers" : "the SSD", drain->state, blocks[ITEM_MOVED],
             blocks[ITEM_PRESENT],
             blocks[ITEM_FAILED] + blocks[ITEM_PENDING] + blocks[ITEM_UNDER_WAY]);
    json_t *report = describe(drain);
    json_object_set_new(report, "problems", problems);
    return report;
}

/* ---- The command ---- */

static int choose_target(struct drain *drain, const json_t *to, struct error *error)
{
    const struct admin *admin = drain->admin;
    const char *addresses[MAX_RECEIVERS];
    uint32_t count = (uint32_t)MIN(json_array_size(to), MAX_RECEIVERS);
    for (uint32_t i = 0; i < count; i++) {
        if (!(addresses[i] = json_string_value(json_array_get(to, i))))
            return FAIL(error, EINVAL, "--to is ssd, peers or HOST:PORT,...");
    }
    bool has_ssd = ssd_is_configured(admin->ssd);
    if (count == 0 && !has_ssd && !admin->cluster)
        return FAIL(error, EINVAL,
                    "there is nowhere to drain to: this sidecar has neither --ssd-dir nor --meta");
    if (count == 1 && strcmp(addresses[0], "ssd") == 0)
        return has_ssd ? 0 : FAIL(error, EINVAL, "this sidecar has no --ssd-dir; try --to peers");
    if (count == 0 && has_ssd)
        return 0;
    if (count == 1 && strcmp(addresses[0], "peers") == 0)
        count = 0;
    return handover_open(&drain->handover, admin->cluster, addresses, count, error);
}

static int run(struct drain *drain, const json_t *order, json_t **result, struct error *error)
{
    uint64_t limit_bytes = json_count(order, "limit_bytes");
    drain->max_pages = limit_bytes ? limit_bytes / PAGE_BYTES : UINT64_MAX;
    int code = choose_target(drain, json_object_get(order, "to"), error);
    if (code != 0)
        return code;
    if ((code = take_inventory(drain, error)) == 0)
        code = (drain->handover ? drain_to_peers : drain_to_ssd)(drain, error);
    *result = conclude(drain, code ? error : NULL);
    handover_close(drain->handover);
    inventory_free(&drain->inventory);
    return 0;
}

int drain_command(struct admin *admin, const char *order, int socket_fd, json_t **result,
                  struct error *error)
{
    if (atomic_flag_test_and_set(&is_running))
        return FAIL(error, EBUSY, "another drain is running; wait for it, or stop it with Ctrl-C");
    json_t *parsed = json_loads(order, 0, NULL);
    struct drain drain = {admin, socket_fd, .began_ns = clock_now_ns()};
    int code = json_is_object(parsed) ? run(&drain, parsed, result, error)
                                      : FAIL(error, EINVAL, "a drain's order is a JSON object");
    json_decref(parsed);
    atomic_flag_clear(&is_running);
    return code;
}
