/* What the publisher and the directory clients have in common. */
#include "base/log.h"
#include "base/thread.h"
#include "sidecar/peer/membership_parts.h"

int directory_thread_start(struct directory_thread *thread, const char *name, void *(*run)(void *),
                           struct error *error)
{
    int code = thread_start(&thread->thread, name, run, thread, error);
    thread->running = code == 0;
    return code;
}

bool directory_thread_stop(struct directory_thread *thread, int64_t deadline_ns)
{
    if (!thread->running)
        return true;
    event_queue_post(&thread->events, &thread->wake_event, event_queue_only_wake);
    return thread_join_within(thread->thread, MAX(deadline_ns - clock_now_ns(), SECOND));
}

/* A host that listens on every interface is known by the one that faces the directory. */
static int find_own_address(struct membership *membership, struct address *self,
                            struct error *error)
{
    pthread_mutex_lock(&membership->lock);
    struct address_parts parts = membership->advertised;
    pthread_mutex_unlock(&membership->lock);
    int code = address_is_wildcard(&parts)
                   ? address_towards(membership->location.seeds[0].text, &parts, error)
                   : 0;
    pthread_mutex_lock(&membership->lock);
    if (address_is_wildcard(&membership->advertised)) {
        membership->advertised = parts;
        if (address_is_loopback(&parts))
            log_warning(
                "the directory is reached over loopback, so this host is listed as %s, which "
                "other hosts cannot dial; give its real address with --advertise",
                address_join(&parts).text);
    }
    *self = address_join(&membership->advertised);
    pthread_mutex_unlock(&membership->lock);
    return code;
}

int directory_thread_connect(struct directory_thread *thread, struct address *self,
                             int64_t deadline_ns, struct error *error)
{
    struct membership *membership = thread->membership;
    *self = (struct address){""};
    int code = membership->flags->listen ? find_own_address(membership, self, error) : 0;
    struct directory *directory = NULL;
    if (code == 0 &&
        (code = directory_connect(&directory, &membership->location, deadline_ns, error)) == 0)
        thread->directory = directory;
    return code;
}

void directory_note_state(struct membership *membership, const struct error *problem)
{
    pthread_mutex_lock(&membership->lock);
    bool was_down = *membership->directory_problem.text;
    membership->directory_problem = problem ? *problem : (struct error){""};
    pthread_mutex_unlock(&membership->lock);
    if (problem && !was_down)
        log_warning("the directory %s is down, and only local blocks hit until it is back: %s",
                    membership->location.shown, problem->text);
    else if (!problem && was_down)
        log_info("the directory %s is back", membership->location.shown);
}
