/* What the publisher and the directory clients have in common. */
#include "base/log.h"
#include "base/thread.h"
#include "sidecar/peer/parts.h"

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
static int find_own_address(struct cluster *cluster, struct address *self, struct error *error)
{
    pthread_mutex_lock(&cluster->lock);
    struct address_parts parts = cluster->advertised;
    pthread_mutex_unlock(&cluster->lock);
    int code = address_is_wildcard(&parts)
                   ? address_towards(cluster->location.seeds[0].text, &parts, error)
                   : 0;
    pthread_mutex_lock(&cluster->lock);
    if (address_is_wildcard(&cluster->advertised)) {
        cluster->advertised = parts;
        if (address_is_loopback(&parts))
            log_warning(
                "the directory is reached over loopback, so this host is listed as %s, which "
                "other hosts cannot dial; give its real address with --advertise",
                address_join(&parts).text);
    }
    *self = address_join(&cluster->advertised);
    pthread_mutex_unlock(&cluster->lock);
    return code;
}

int directory_thread_connect(struct directory_thread *thread, struct address *self,
                             int64_t deadline_ns, struct error *error)
{
    struct cluster *cluster = thread->cluster;
    *self = (struct address){""};
    int code = cluster->config.listen ? find_own_address(cluster, self, error) : 0;
    struct directory *directory = NULL;
    if (code == 0 &&
        (code = directory_connect(&directory, &cluster->location, deadline_ns, error)) == 0)
        thread->directory = directory;
    return code;
}

void directory_note_state(struct cluster *cluster, const struct error *problem)
{
    pthread_mutex_lock(&cluster->lock);
    bool was_down = *cluster->directory_problem.text;
    cluster->directory_problem = problem ? *problem : (struct error){""};
    pthread_mutex_unlock(&cluster->lock);
    if (problem && !was_down)
        log_warning("the directory %s is down, and only local blocks hit until it is back: %s",
                    cluster->location.shown, problem->text);
    else if (!problem && was_down)
        log_info("the directory %s is back", cluster->location.shown);
}
