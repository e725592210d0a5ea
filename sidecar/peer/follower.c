#include "sidecar/peer/follower.h"

#include <errno.h>
#include <search.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "base/text.h"
#include "base/thread.h"
#include "sidecar/peer/back_off.h"
#include "sidecar/peer/membership_state.h"

#define CHECK_INS_PER_LIFETIME 5
#define LONGEST_PAUSE_NS (SETTLE_NS / 4)
#define SHORTEST_CALL_NS (SETTLE_NS / 2)
#define LONGEST_CALL_NS (4 * SECOND)
#define FAREWELL_NS (500 * MILLISECOND)
#define FIRST_LOOK_NS (250 * MILLISECOND)
#define WATCH_NS (10 * MILLISECOND) /* between looks at an eraser that is at work */
#define SCANNED_PER_STEP 4096

_Static_assert(sizeof(struct erasure) == sizeof(struct directory_erasure) &&
                   offsetof(struct erasure, id) == 0,
               "an erasure is sent as it lies");

/* ---- What we know of the directory's list ---- */

struct listed_erasure {
    uint8_t id[sizeof((struct erasure *)0)->id];
    uint32_t position;
};

static int compare_ids(const void *left, const void *right)
{
    return memcmp(left, right, sizeof((struct erasure *)0)->id);
}

static int64_t position_of(const struct follower *follower, const struct erasure *erasure)
{
    struct listed_erasure *const *found = tfind(erasure->id, &follower->listed, compare_ids);
    return found ? (int64_t)(*found)->position : -1;
}

static uint32_t listed_count(const struct follower *follower)
{
    return (uint32_t)(follower->eras.bytes / sizeof(uint32_t));
}

static uint32_t era_at(const struct follower *follower, uint32_t position)
{
    return ((const uint32_t *)follower->eras.data)[position];
}

/* The list is read again from its start, and whatever it turns out to lack is sent. */
static void start_over(struct follower *follower)
{
    void *listed = follower->listed;
    pthread_mutex_lock(&follower->lock);
    follower->listed = NULL;
    follower->view.place = (struct list_place){0};
    pthread_mutex_unlock(&follower->lock);
    tdestroy(listed, free);
    free(follower->eras.data);
    follower->eras = (struct writer){0};
    follower->sound_count = follower->first_unsent = follower->confirmed = follower->tried = 0;
    follower->is_at_end = false;
    follower->is_refilling = true;
}

static bool note_listed(struct follower *follower, const struct erasure *erasure, uint32_t era)
{
    struct listed_erasure *entry = malloc(sizeof *entry);
    if (!entry)
        return false;
    memcpy(entry->id, erasure->id, sizeof entry->id);
    entry->position = listed_count(follower);
    struct listed_erasure **added = tsearch(entry, &follower->listed, compare_ids);
    if (!added || *added != entry)
        free(entry);
    write_u32(&follower->eras, era);
    return added && !follower->eras.failed;
}

/* Under the lock, so that nobody sees a position beyond the view's place. */
static int learn(struct follower *follower, const struct list_news *news, struct error *error)
{
    int code = 0;
    pthread_mutex_lock(&follower->lock);
    for (uint32_t i = 0; code == 0 && i < news->count; i++) {
        struct erasure erasure;
        uint32_t era = 0;
        memcpy(&erasure, &news->erasures[i], sizeof erasure);
        if (erasure_is_sound(&erasure) && !(erasure.flags & ~ERASURE_OVERWRITES)) {
            follower->sound_count += follower->sound_count == listed_count(follower);
            code = eraser_add(follower->membership->eraser, &erasure, &era, error);
        }
        if (code == 0 && !note_listed(follower, &erasure, era))
            code = FAIL_MEMORY(error);
    }
    follower->view.place = news->place;
    pthread_mutex_unlock(&follower->lock);
    if (code != 0)
        start_over(follower);
    return code;
}

/* ---- What we tell the directory ---- */

/*
 * True if that is all. An erasure counts as sent only once we have read it back, so no fail-over
 * can lose it unseen.
 */
static bool gather_unsent(struct follower *follower)
{
    struct check_in *check_in = &follower->check_in;
    struct erasure erasure;
    check_in->count = 0;
    for (uint32_t i = follower->first_unsent, end = i + SCANNED_PER_STEP;
         eraser_list(follower->membership->eraser, i, &erasure, 1); i++) {
        if (i == end || check_in->count == DIRECTORY_ERASURES)
            return false;
        erasure.applied_ms = 0;
        if (!(erasure.flags & ERASURE_IS_LOCAL) && position_of(follower, &erasure) < 0)
            memcpy(&check_in->erasures[check_in->count++], &erasure, sizeof erasure);
        else if (check_in->count == 0)
            follower->first_unsent = i + 1;
    }
    return true;
}

static struct host_report make_report(struct follower *follower,
                                      const struct erase_progress *progress)
{
    while (follower->confirmed < follower->sound_count &&
           era_at(follower, follower->confirmed) <= progress->confirmed)
        follower->confirmed++;
    while (follower->tried < listed_count(follower) &&
           era_at(follower, follower->tried) <= progress->tried)
        follower->tried++;
    struct host_report report = {
        .name = follower->view.name,
        .address = follower->view.address,
        .flags = follower->view.is_caught_up ? HOST_IS_CAUGHT_UP : 0,
        .lifetime_ms = (uint32_t)(follower->membership->flags->epoch_timeout_ns / MILLISECOND),
        .confirmed = follower->confirmed,
        .failed = follower->tried,
    };
    if (report.failed > report.confirmed)
        text_copy(report.problem, sizeof report.problem,
                  follower->confirmed == follower->sound_count
                      ? "it cannot read one of the directory's erasures; upgrade it"
                      : progress->problem.text);
    return report;
}

/* Fills the next check-in in. True if it has something to say, or to ask, that cannot wait. */
static bool prepare(struct follower *follower, const struct erase_progress *progress)
{
    struct check_in *check_in = &follower->check_in;
    check_in->count = 0;
    bool is_all = follower->is_at_end && gather_unsent(follower);
    follower->is_refilling &= !is_all;
    bool is_caught_up = follower->has_whole_list && progress->applied >= follower->whole_era;
    pthread_mutex_lock(&follower->lock);
    follower->view.has_unsent = check_in->count > 0;
    if (is_caught_up && !follower->view.is_caught_up) {
        follower->view.is_caught_up = true;
        pthread_cond_broadcast(&follower->changed);
    }
    pthread_mutex_unlock(&follower->lock);

    struct host_report last = check_in->report;
    check_in->place = follower->view.place;
    check_in->report = make_report(follower, progress);
    if (follower->is_refilling || check_in->count == DIRECTORY_ERASURES)
        check_in->report.flags |= HOST_IS_REFILLING;
    return !is_all || check_in->count > 0 || check_in->report.flags != last.flags ||
           check_in->report.confirmed != last.confirmed || check_in->report.failed != last.failed;
}

/* ---- The thread ---- */

static int64_t call_deadline(const struct follower *follower)
{
    int64_t timeout_ns = (int64_t)follower->membership->flags->meta_timeout_ns;
    return clock_now_ns() + MIN(MAX(timeout_ns, SHORTEST_CALL_NS), LONGEST_CALL_NS);
}

/* Its address, if that is the same after a restart. Else its machine and its erasure log. */
static struct address name_of_host(const struct membership *membership,
                                   const struct address *address)
{
    struct address_parts asked;
    if (*address->text &&
        address_split(membership->flags->listen, &asked, &(struct error){0}) == 0 &&
        asked.port != 0)
        return *address;
    char machine[HOST_NAME_MAX + 1] = "";
    gethostname(machine, sizeof machine - 1);
    const char *path = membership->eraser->log.path;
    struct address name;
    snprintf(name.text, sizeof name.text, "%s:%.200s", machine,
             path + strlen(path) - MIN(strlen(path), (size_t)200));
    text_make_printable(name.text);
    return name;
}

/*
 * A host whose address another has must not confirm erasures in that one's name, not even after
 * that one has stopped and left it the address. So it keeps the name that stands in until it ends,
 * and a later start that has the address tells the directory to forget that name.
 */
static int choose_name(struct follower *follower, struct error *error)
{
    struct host_report *report = &follower->check_in.report;
    struct address address = membership_listed_address(follower->membership);
    struct address stand_in = name_of_host(follower->membership, &(struct address){""});
    follower->has_had_conflict |= membership_has_conflict(follower->membership);
    struct address name =
        follower->has_had_conflict ? stand_in : name_of_host(follower->membership, &address);
    follower->has_retired_stand_in &= *address.text != '\0';
    if (!follower->has_retired_stand_in && strcmp(name.text, stand_in.text) != 0) {
        report->name = stand_in;
        report->flags |= HOST_IS_GONE;
        int code = directory_check_in(follower->connection.directory, &follower->check_in,
                                      &follower->news, call_deadline(follower), error);
        report->flags &= ~HOST_IS_GONE;
        if (code != 0)
            return code;
        follower->has_retired_stand_in = true;
    }
    pthread_mutex_lock(&follower->lock);
    report->name = follower->view.name = name;
    report->address = follower->view.address = address;
    pthread_mutex_unlock(&follower->lock);
    return 0;
}

static int check_in(struct follower *follower, struct error *error)
{
    const struct list_news *news = &follower->news;
    struct directory_connection *connection = &follower->connection;
    int code = 0;
    if (!connection->directory || directory_connection_is_outdated(connection))
        code = directory_connection_open(connection, follower->membership, call_deadline(follower),
                                         error);
    if (code != 0 || (code = choose_name(follower, error)) != 0 ||
        (code = directory_check_in(follower->connection.directory, &follower->check_in,
                                   &follower->news, call_deadline(follower), error)) != 0)
        return code;
    if (news->state.is_lost) {
        log_info("the directory has lost erasures; sending it those that it lacks");
        start_over(follower);
        return 0;
    }
    if ((code = learn(follower, news, error)) != 0)
        return code;
    follower->is_at_end = !news->has_more;
    if (follower->is_at_end && !follower->has_whole_list &&
        (news->was_caught_up || news->state.quiet_ms >= SETTLE_NS / MILLISECOND)) {
        follower->has_whole_list = true;
        follower->whole_era = eraser_progress(follower->membership->eraser).known;
    }
    return 0;
}

static void note_result(struct follower *follower, int code, const struct error *error)
{
    struct follower_view *view = &follower->view;
    if (code == -EOPNOTSUPP && view->code != code)
        log_warning("erasures reach no other host, because of the directory %s: %s",
                    follower->membership->location.shown, error->text);
    /* Such a server passes the pings of the lookups' connections, so nothing else need notice. */
    if ((code == -EREMOTEIO || code == -ENOSPC) && view->code != code)
        log_warning("the directory %s answers with errors: %s",
                    follower->membership->location.shown, error->text);
    if (code == -EOPNOTSUPP)
        follower->has_whole_list = follower->is_at_end = true; /* it has none, and never will */
    if (code != 0)
        directory_connection_close(&follower->connection);
    pthread_mutex_lock(&follower->lock);
    if (view->code == 0)
        view->failing_from_ns = clock_now_ns();
    view->code = code;
    view->problem = code ? *error : (struct error){""};
    follower->has_read_all |= follower->is_at_end;
    pthread_cond_broadcast(&follower->changed);
    pthread_mutex_unlock(&follower->lock);
}

static int64_t pause_after(const struct follower *follower, int code, int64_t *back_off_ns)
{
    int64_t lifetime_ns = (int64_t)follower->membership->flags->epoch_timeout_ns;
    int64_t pause_ns = MIN(lifetime_ns / CHECK_INS_PER_LIFETIME, LONGEST_PAUSE_NS);
    if (code == -EOPNOTSUPP)
        return 2 * LONGEST_PAUSE_NS;
    if (code != 0) {
        int64_t retry_ns = back_off(back_off_ns);
        return MIN(pause_ns, retry_ns);
    }
    *back_off_ns = 0;
    if (follower->has_whole_list)
        return pause_ns;
    int64_t quiet_ns = (int64_t)MIN(follower->news.state.quiet_ms, UINT32_MAX) * MILLISECOND;
    return MIN(pause_ns, MAX(SETTLE_NS - quiet_ns, WATCH_NS));
}

/* True if an admin's thread has asked for a check-in. */
static bool sleep_until(struct follower *follower, int64_t wake_ns)
{
    pthread_mutex_lock(&follower->lock);
    while (!follower->is_wanted && !follower->membership->stopping &&
           thread_wait_until(&follower->changed, &follower->lock, wake_ns))
        continue;
    bool is_wanted = follower->is_wanted;
    follower->is_wanted = false;
    pthread_mutex_unlock(&follower->lock);
    return is_wanted;
}

/* A host that keeps nothing cannot bring a block back, so nobody need wait for it again. */
static void say_goodbye(struct follower *follower)
{
    struct erase_progress progress = eraser_progress(follower->membership->eraser);
    prepare(follower, &progress);
    follower->check_in.report.flags |=
        follower->storage.is_lasting ? HOST_HAS_STOPPED : HOST_IS_GONE;
    directory_check_in(follower->connection.directory, &follower->check_in, &follower->news,
                       clock_now_ns() + FAREWELL_NS, &(struct error){0});
}

static void *run(void *argument)
{
    struct follower *follower = argument;
    int64_t due_ns = 0, back_off_ns = 0;
    while (!follower->membership->stopping) {
        struct erase_progress progress = eraser_progress(follower->membership->eraser);
        bool is_urgent = prepare(follower, &progress) && follower->view.code == 0;
        int64_t now_ns = clock_now_ns();
        if (is_urgent || now_ns >= due_ns) {
            struct error error;
            int code = check_in(follower, &error);
            note_result(follower, code, &error);
            due_ns = now_ns + pause_after(follower, code, &back_off_ns);
        } else if (sleep_until(follower, progress.tried < progress.known
                                             ? MIN(due_ns, now_ns + WATCH_NS)
                                             : due_ns)) {
            due_ns = 0;
        }
    }
    if (follower->connection.directory)
        say_goodbye(follower);
    directory_connection_close(&follower->connection);
    return NULL;
}

/* ---- Starting and stopping ---- */

void follower_init(struct follower *follower, struct membership *membership)
{
    follower->membership = membership;
    pthread_mutex_init(&follower->lock, NULL);
    pthread_cond_init(&follower->changed, NULL);
}

static bool is_asked_to_stop(void)
{
    sigset_t pending;
    return sigpending(&pending) == 0 &&
           (sigismember(&pending, SIGTERM) || sigismember(&pending, SIGINT));
}

/*
 * With the lock. A host that had stored nothing only takes a first look, so that an old erasure
 * does not cost it its first blocks. A directory that is not running needs SETTLE_NS once it is.
 */
static bool is_worth_waiting(const struct follower *follower, int64_t left_ns)
{
    const struct follower_view *view = &follower->view;
    if (!follower->storage.has_blocks)
        return left_ns > 0 && !follower->has_read_all && view->code == 0;
    return left_ns > (view->code == -ECONNREFUSED ? SETTLE_NS : 0) && !view->is_caught_up;
}

/* Engines learn the era only after the erasure log is written. Until then their saves are lost. */
static void await_new_era(struct eraser *eraser, uint32_t era_at_start)
{
    uint32_t era = eraser_progress(eraser).known;
    if (era > era_at_start)
        eraser_wait(eraser, era, clock_now_ns() + FIRST_LOOK_NS, &(struct error){0});
}

int follower_start(struct follower *follower, struct error *error)
{
    int64_t wait_ns = (int64_t)MIN(follower->membership->flags->erasure_wait_ns, (uint64_t)NEVER);
    follower->view.address = membership_listed_address(follower->membership);
    follower->view.name = name_of_host(follower->membership, &follower->view.address);
    if (!follower->storage.has_blocks) {
        follower->view.is_caught_up = follower->has_whole_list = true;
        wait_ns = MIN(wait_ns, FIRST_LOOK_NS);
    }
    uint32_t era_at_start = eraser_progress(follower->membership->eraser).known;
    int code = thread_start(&follower->thread, "follower", run, follower, error);
    follower->running = code == 0;
    int64_t deadline_ns = clock_after(clock_now_ns(), wait_ns);
    pthread_mutex_lock(&follower->lock);
    while (code == 0 && is_worth_waiting(follower, deadline_ns - clock_now_ns())) {
        thread_wait_until(&follower->changed, &follower->lock,
                          MIN(deadline_ns, clock_now_ns() + WATCH_NS));
        if (is_asked_to_stop())
            code = FAIL(error, EINTR, "stopping");
    }
    struct follower_view view = follower->view;
    pthread_mutex_unlock(&follower->lock);
    if (code == 0)
        await_new_era(follower->membership->eraser, era_at_start);
    if (code == -EINTR)
        log_info("stopping");
    else if (code == 0 && !view.is_caught_up)
        log_warning("serving stored blocks that may have been erased while this host was down; a "
                    "longer --erasure-wait would hold them back. The directory: %s",
                    view.code ? view.problem.text : "it has yet to give its whole list");
    return code;
}

static void wake(struct follower *follower)
{
    pthread_mutex_lock(&follower->lock);
    follower->is_wanted = true;
    pthread_cond_broadcast(&follower->changed);
    pthread_mutex_unlock(&follower->lock);
}

bool follower_stop(struct follower *follower, int64_t deadline_ns)
{
    if (!follower->running)
        return true;
    wake(follower);
    return thread_join_within(follower->thread, MAX(deadline_ns - clock_now_ns(), SECOND));
}

void follower_free(struct follower *follower)
{
    tdestroy(follower->listed, free);
    free(follower->eras.data);
}

/* ---- For other threads ---- */

void cluster_note_storage(struct cluster *cluster, struct cluster_storage storage)
{
    if (cluster)
        cluster_membership(cluster)->follower.storage = storage;
}

void cluster_spread_erasures(struct cluster *cluster)
{
    if (cluster)
        wake(&cluster_membership(cluster)->follower);
}

struct follower_view follower_look(struct follower *follower, const struct erasure *erasure,
                                   int64_t *position)
{
    pthread_mutex_lock(&follower->lock);
    struct follower_view view = follower->view;
    if (erasure)
        *position = position_of(follower, erasure);
    pthread_mutex_unlock(&follower->lock);
    return view;
}
