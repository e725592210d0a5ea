#include "base/net/resolver.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"

#define MAX_THREADS 4
#define ABSENCES_OF_A_MOVE 2
/* An answer that came too late serves the next try, or a slow resolver would fail them all. */
#define LATE_ANSWER_NS (10 * SECOND)

struct name {
    TAILQ_ENTRY(name) link;
    struct address_parts parts;
    enum {
        IDLE,
        QUEUED,
        BEING_LOOKED_UP
    } state;
    LIST_HEAD(, name_request) requests;
    struct endpoints endpoints; /* the last good answer */
    int64_t kept_until_ns;

    bool is_followed, is_abandoned;
    bool has_current, has_failed;
    union endpoint current;
    uint32_t absences;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, name) names = TAILQ_HEAD_INITIALIZER(names);
static uint32_t thread_count;
static _Atomic uint64_t moves;

/* ---- Under the lock ---- */

static bool has_answer(const struct name *name)
{
    return name->endpoints.count > 0 && (name->is_followed || clock_now_ns() < name->kept_until_ns);
}

/* Also frees the names that nobody needs any more. */
static struct name *find(const struct address_parts *parts)
{
    struct name *found = NULL;
    for (struct name *name = TAILQ_FIRST(&names), *next; name; name = next) {
        next = TAILQ_NEXT(name, link);
        if (name->parts.port == parts->port && strcmp(name->parts.host, parts->host) == 0) {
            found = name;
        } else if (name->state != BEING_LOOKED_UP && LIST_EMPTY(&name->requests) &&
                   !name->is_followed && !has_answer(name)) {
            TAILQ_REMOVE(&names, name, link);
            free(name);
        }
    }
    return found;
}

static struct name *find_or_add(const struct address_parts *parts)
{
    struct name *name = find(parts);
    if (!name && (name = calloc(1, sizeof *name))) {
        name->parts = *parts;
        TAILQ_INSERT_TAIL(&names, name, link);
    }
    return name;
}

static struct name *find_followed(const struct address_parts *parts)
{
    struct name *name = find(parts);
    return name && name->is_followed ? name : NULL;
}

static void give_endpoints(const struct name *name, struct name_request *request)
{
    struct endpoints *endpoints = &request->endpoints;
    *endpoints = name->endpoints;
    request->code = 0;
    request->only_first = name->has_current && !name->has_failed;
    uint32_t at = endpoints_find(endpoints, &name->current);
    if (!name->has_current || (at == endpoints->count && name->has_failed))
        return;
    if (at < endpoints->count)
        endpoints->at[at] = endpoints->at[0];
    endpoints->at[0] = name->current;
}

static void answer_all(struct name *name, int code, const struct error *error)
{
    for (struct name_request *request; (request = LIST_FIRST(&name->requests));) {
        LIST_REMOVE(request, link);
        request->code = code;
        if (code == 0)
            give_endpoints(name, request);
        else
            request->error = *error;
        eventfd_write(request->event_fd, 1);
    }
}

static void move(struct name *name, const union endpoint *to)
{
    log_info("%s has moved from %s to %s", name->parts.host, endpoint_describe(&name->current).host,
             endpoint_describe(to).host);
    name->has_current = name->has_failed = false;
    name->absences = 0;
    moves++;
}

static void take_endpoints(struct name *name, const struct endpoints *found)
{
    name->endpoints = *found;
    name->kept_until_ns = LIST_EMPTY(&name->requests) ? clock_now_ns() + LATE_ANSWER_NS : 0;
    if (!name->has_current || endpoints_find(found, &name->current) < found->count)
        name->absences = 0;
    else if (++name->absences == ABSENCES_OF_A_MOVE)
        move(name, &found->at[0]);
}

static struct name *first_queued(void)
{
    struct name *name = TAILQ_FIRST(&names);
    while (name && name->state != QUEUED)
        name = TAILQ_NEXT(name, link);
    return name;
}

static void *look_up_all(void *unused)
{
    (void)unused;
    pthread_mutex_lock(&lock);
    for (struct name *name; (name = first_queued());) {
        struct endpoints found;
        struct error error;
        name->state = BEING_LOOKED_UP;
        pthread_mutex_unlock(&lock);
        int code = endpoints_look_up(&name->parts, &found, &error);
        pthread_mutex_lock(&lock);
        name->state = IDLE;
        if (code == 0)
            take_endpoints(name, &found);
        answer_all(name, code, &error);
    }
    thread_count--;
    pthread_mutex_unlock(&lock);
    return NULL;
}

static void enqueue(struct name *name)
{
    if (name->state != IDLE || name->is_abandoned)
        return;
    name->state = QUEUED;
    if (thread_count == MAX_THREADS)
        return;
    pthread_t thread;
    struct error error;
    int code = thread_start(&thread, "resolver", look_up_all, NULL, &error);
    if (code == 0) {
        pthread_detach(thread); /* nothing can interrupt it, so no stop may wait for it */
        thread_count++;
    } else if (thread_count == 0) {
        name->state = IDLE;
        answer_all(name, code, &error);
    }
}

/* ---- Requests ---- */

void resolver_ask(struct name_request *request, const struct address_parts *parts, int event_fd)
{
    *request = (struct name_request){.code = -EINPROGRESS, .event_fd = event_fd};
    pthread_mutex_lock(&lock);
    struct name *name = find_or_add(parts);
    if (!name) {
        request->code = FAIL_MEMORY(&request->error);
    } else if (has_answer(name)) {
        give_endpoints(name, request);
    } else if (name->is_abandoned) {
        request->code = FAIL(&request->error, ECANCELED, "stopping");
    } else {
        LIST_INSERT_HEAD(&name->requests, request, link);
        enqueue(name);
    }
    pthread_mutex_unlock(&lock);
}

bool resolver_has_answered(const struct name_request *request)
{
    pthread_mutex_lock(&lock);
    bool has_answered = request->code != -EINPROGRESS;
    pthread_mutex_unlock(&lock);
    return has_answered;
}

void resolver_cancel(struct name_request *request)
{
    pthread_mutex_lock(&lock);
    if (request->code == -EINPROGRESS) {
        LIST_REMOVE(request, link);
        request->code = -ECANCELED;
    }
    pthread_mutex_unlock(&lock);
}

static bool settle_on(struct name *name, const union endpoint *endpoint)
{
    if (!name->has_current || !endpoint_equal(&name->current, endpoint)) {
        if ((name->has_current && !name->has_failed) ||
            endpoints_find(&name->endpoints, endpoint) == name->endpoints.count)
            return false;
        if (name->has_current)
            move(name, endpoint);
    }
    name->current = *endpoint;
    name->has_current = true;
    name->has_failed = false;
    return true;
}

bool resolver_note_connected(const struct address_parts *parts, const union endpoint *endpoint)
{
    pthread_mutex_lock(&lock);
    struct name *name = find_followed(parts);
    bool is_right = !name || settle_on(name, endpoint);
    pthread_mutex_unlock(&lock);
    return is_right;
}

void resolver_note_failure(const struct address_parts *parts)
{
    pthread_mutex_lock(&lock);
    struct name *name = find_followed(parts);
    if (name && !name->has_failed) {
        name->has_failed = true;
        enqueue(name);
    }
    pthread_mutex_unlock(&lock);
}

/* ---- Followed names ---- */

static bool is_name(const char *address, struct address_parts *parts)
{
    struct error ignored;
    return address_split(address, parts, &ignored) == 0 &&
           endpoints_parse(parts, &(struct endpoints){0}, &ignored) == -ENOENT;
}

bool resolver_follow(const char *address)
{
    struct address_parts parts;
    if (!is_name(address, &parts))
        return true;
    pthread_mutex_lock(&lock);
    struct name *name = find_or_add(&parts);
    if (name)
        name->is_followed = true;
    pthread_mutex_unlock(&lock);
    return name != NULL;
}

static void with_followed(const char *address, void (*act)(struct name *name))
{
    struct address_parts parts;
    if (!is_name(address, &parts))
        return;
    pthread_mutex_lock(&lock);
    struct name *name = find_followed(&parts);
    if (name)
        act(name);
    pthread_mutex_unlock(&lock);
}

static void abandon(struct name *name)
{
    name->is_abandoned = true;
    answer_all(name, -ECANCELED, &(struct error){"stopping"});
}

static void unfollow(struct name *name)
{
    name->is_followed = name->is_abandoned = name->has_current = false;
    name->kept_until_ns = 0;
}

void resolver_abandon(const char *address)
{
    with_followed(address, abandon);
}

void resolver_unfollow(const char *address)
{
    with_followed(address, unfollow);
}

void resolver_refresh(const char *address)
{
    with_followed(address, enqueue);
}

uint64_t resolver_moves(void)
{
    return moves;
}
