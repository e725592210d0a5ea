/* What an admin's thread asks the directory about the other hosts, on a connection of its own. */
#include <errno.h>
#include <stdio.h>

#include "base/json.h"
#include "base/units.h"
#include "sidecar/peer/membership_state.h"

int cluster_list_hosts(struct cluster *cluster, struct directory_host **hosts, uint32_t *count,
                       int64_t deadline_ns, struct error *error)
{
    *hosts = NULL;
    *count = 0;
    if (!cluster)
        return 0;
    struct membership *membership = cluster_membership(cluster);
    struct directory_connection connection = {0};
    uint32_t listed = 0;
    int code = directory_connection_open(&connection, membership, deadline_ns, error);
    if (code == 0)
        code = directory_list_hosts(connection.directory, hosts, &listed, deadline_ns, error);
    directory_connection_close(&connection);
    struct address self = membership_listed_address(membership);
    for (uint32_t i = 0; i < listed; i++) {
        if (strcmp((*hosts)[i].address.text, self.text) != 0)
            (*hosts)[(*count)++] = (*hosts)[i];
    }
    return code ? FAIL(error, -code, "the directory %s cannot list the hosts: %s",
                       cluster_membership(cluster)->location.shown, error->text)
                : 0;
}

/* ---- Who has confirmed an erasure ---- */

struct roll {
    struct directory *directory;
    struct list_state state;
    struct host_report *reports;
    struct directory_host *owners;
    uint32_t report_count, owner_count;
};

/* After a failure too, call roll_free(). */
static int roll_read(struct roll *roll, struct cluster *cluster, struct list_place place,
                     int64_t deadline_ns, struct error *error)
{
    struct directory_connection connection = {0};
    int code =
        directory_connection_open(&connection, cluster_membership(cluster), deadline_ns, error);
    *roll = (struct roll){connection.directory};
    /* The owners first: a host that starts in between has a report before it has an epoch. */
    if (code == 0)
        code = directory_list_hosts(roll->directory, &roll->owners, &roll->owner_count, deadline_ns,
                                    error);
    return code ? code
                : directory_list_reports(roll->directory, place, &roll->state, &roll->reports,
                                         &roll->report_count, deadline_ns, error);
}

static void roll_free(struct roll *roll)
{
    directory_close(roll->directory);
    free(roll->reports);
    free(roll->owners);
}

static int compare_addresses(const void *left, const void *right)
{
    return strcmp(left, right);
}

static struct directory_host *owner_at(const struct roll *roll, const struct address *address)
{
    return roll->owner_count ? bsearch(address, roll->owners, roll->owner_count,
                                       sizeof *roll->owners, compare_addresses)
                             : NULL;
}

static bool is_down(const struct host_report *report)
{
    return (report->flags & HOST_HAS_STOPPED) || report->silent_ms > report->lifetime_ms;
}

static const char *shown_name(const struct address *name, const struct address *address)
{
    return *address->text ? address->text : name->text;
}

static void add_row(json_t *hosts, const char *host, const char *state, const char *reason)
{
    json_t *row = json_object();
    json_put_text(row, "host", host);
    json_put_text(row, "state", state);
    json_put_text(row, "reason", reason);
    json_array_append_new(hosts, row);
}

static void add_reported(json_t *hosts, const struct host_report *report, int64_t position)
{
    const char *host = shown_name(&report->name, &report->address);
    char silence[128];
    snprintf(silence, sizeof silence, "%s %s ago; it erases when it is back",
             report->flags & HOST_HAS_STOPPED ? "stopped" : "last heard",
             units_format_duration(MIN(report->silent_ms, UINT32_MAX) * MILLISECOND).text);
    if (position < report->confirmed)
        add_row(hosts, host, "confirmed", NULL);
    else if (is_down(report))
        add_row(hosts, host, "down", silence);
    else if (position < report->failed)
        add_row(hosts, host, "failed", report->problem);
    else
        add_row(hosts, host, "pending", NULL);
}

/* An owner of release 0.1 takes the place of a report from before a downgrade. */
static int add_others(json_t *hosts, const struct roll *roll, const struct follower_view *self,
                      int64_t position, struct error *error)
{
    bool *has_report = calloc(roll->owner_count + 1, sizeof *has_report);
    if (!has_report)
        return FAIL_MEMORY(error);
    for (uint32_t i = 0; i < roll->report_count; i++) {
        const struct host_report *report = &roll->reports[i];
        const struct directory_host *owner = owner_at(roll, &report->address);
        if (owner && !(owner->features & CLUSTER_ERASURES))
            continue;
        if (owner)
            has_report[owner - roll->owners] = true;
        if (strcmp(report->name.text, self->name.text) != 0)
            add_reported(hosts, report, position);
    }
    for (uint32_t i = 0; i < roll->owner_count; i++) {
        const char *host = roll->owners[i].address.text;
        if (has_report[i] || strcmp(host, self->address.text) == 0)
            continue;
        if (roll->owners[i].features & CLUSTER_ERASURES)
            add_row(hosts, host, "pending", "it has not reported yet");
        else
            add_row(hosts, host, "too_old", "release 0.1 cannot erase; it erases once upgraded");
    }
    free(has_report);
    return 0;
}

int cluster_poll_erasure(struct cluster *cluster, const struct erasure *erasure,
                         const char *own_state, const char *own_reason, json_t *hosts,
                         int64_t deadline_ns, struct error *error)
{
    int64_t position;
    struct follower_view self =
        follower_look(&cluster_membership(cluster)->follower, erasure, &position);
    const char *shown = cluster_membership(cluster)->location.shown;
    add_row(hosts, shown_name(&self.name, &self.address), own_state, own_reason);
    if (position < 0)
        return FAIL(error, self.code ? -self.code : EAGAIN,
                    "the directory %s has not taken it, so no other host is known to have it; this "
                    "host sends it when it can%s%s",
                    shown, self.code ? ": " : "", self.problem.text);
    struct roll roll;
    int code = roll_read(&roll, cluster, self.place, deadline_ns, error);
    if (code != 0)
        error_set(error, "the directory %s took it, but cannot say who has confirmed: %s", shown,
                  error->text);
    else if (!roll.state.is_lost)
        code = add_others(hosts, &roll, &self, position, error);
    if (code == 0 && (roll.state.is_lost || roll.state.quiet_ms < SETTLE_NS / MILLISECOND))
        code = FAIL(error, EAGAIN, "the directory %s is being refilled, so hosts may be missing",
                    shown);
    roll_free(&roll);
    return code;
}

/* ---- A host that is gone for good ---- */

static int forget(const struct roll *roll, const struct host_report *report, int64_t deadline_ns,
                  struct error *error)
{
    struct {
        struct check_in check_in;
        struct list_news news;
    } *call = calloc(1, sizeof *call);
    if (!call)
        return FAIL_MEMORY(error);
    call->check_in.report = (struct host_report){report->name, .flags = HOST_IS_GONE};
    int code =
        directory_check_in(roll->directory, &call->check_in, &call->news, deadline_ns, error);
    free(call);
    return code;
}

int cluster_forget_host(struct cluster *cluster, const char *host, int64_t deadline_ns,
                        struct error *error)
{
    if (!cluster)
        return FAIL(error, EINVAL, "this sidecar has no --meta, so it knows no other host");
    struct roll roll;
    uint32_t named = 0, forgotten = 0;
    int code = roll_read(&roll, cluster, (struct list_place){0}, deadline_ns, error);
    for (uint32_t i = 0; code == 0 && i < roll.report_count; i++) {
        const struct host_report *report = &roll.reports[i];
        if (strcmp(shown_name(&report->name, &report->address), host) != 0)
            continue;
        named++;
        if (is_down(report) && (code = forget(&roll, report, deadline_ns, error)) == 0)
            forgotten++;
    }
    roll_free(&roll);
    if (code != 0)
        return FAIL(error, -code, "the directory %s: %s",
                    cluster_membership(cluster)->location.shown, error->text);
    if (named == 0)
        return FAIL(error, ENOENT,
                    "the directory knows no host '%.272s'; name it as `ipcctl erasures ID` does",
                    host);
    return forgotten ? 0 : FAIL(error, EBUSY, "%s is running; stop it first", host);
}
