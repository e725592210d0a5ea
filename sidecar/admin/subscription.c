#include "sidecar/admin/subscription.h"

#include <errno.h>
#include <sodium.h>
#include <unistd.h>

#include "base/background.h"
#include "base/json.h"
#include "sidecar/admin/naming.h"

#define MESSAGE_NS (5 * SECOND)
/* Nothing wakes this thread, so that a change costs no system call. */
#define IDLE_NS (10 * MILLISECOND)
#define DISK_NS (100 * MICROSECOND)
#define SNAPSHOT_PAUSE_NS (300 * MICROSECOND)
#define MAX_WANTED 2048U
#define NICENESS 5

struct subscription {
    struct admin *admin;
    uint32_t viewer;
    int socket_fd;
    const char *subject;
    struct feed_config config;
    struct feed *feed;
    struct writer events;
    size_t sent_bytes;     /* of those */
    uint32_t gathered_era; /* the erasures that the first of them had seen */
    bool is_named;         /* the namespace is known */

    /* Of the call that the control thread is working on. */
    struct event event;
    control_step *step;
    void *argument;
    sem_t ended;
};

/* ---- The control thread's part ---- */

/* It serves its clients between two steps. */
static void take_step(struct event *event)
{
    struct subscription *subscription = CONTAINER_OF(event, struct subscription, event);
    if (subscription->step(subscription->argument))
        event_queue_post(&subscription->admin->server->control.events, event, take_step);
    else
        sem_post(&subscription->ended);
}

/* It has no deadline, since the control thread uses this thread's memory meanwhile. */
static void call_control(void *context, control_step *step, void *argument)
{
    struct subscription *subscription = context;
    subscription->step = step;
    subscription->argument = argument;
    event_queue_post(&subscription->admin->server->control.events, &subscription->event, take_step);
    while (sem_wait(&subscription->ended) != 0)
        continue;
}

static bool name_instance(void *argument)
{
    struct subscription *subscription = argument;
    const struct namespace_id *id = store_instance_namespace(
        subscription->admin->store, subscription->viewer, subscription->subject);
    if (id)
        subscription->config.id = *id;
    subscription->is_named = id != NULL;
    return false;
}

/* ---- The conversation ---- */

/* -ECONNRESET once the reader has hung up, or the sidecar stops. */
static int rest(const struct subscription *subscription, int64_t duration_ns, struct error *error)
{
    struct pollfd watch = {subscription->socket_fd, POLLRDHUP};
    struct timespec timeout = clock_timespec(duration_ns);
    return ppoll(&watch, 1, &timeout, NULL) > 0 ? FAIL(error, ECONNRESET, "the reader hung up") : 0;
}

static void forget_events(struct subscription *subscription)
{
    if (subscription->events.bytes)
        explicit_bzero(subscription->events.data, subscription->events.bytes);
    subscription->events.bytes = subscription->sent_bytes = 0;
}

/* Unsent annexes must not outlast an erasure, however long the reader stays away. */
static void guard_unsent(struct subscription *subscription)
{
    struct pollfd watch = {subscription->socket_fd, POLLIN};
    for (bool is_asked = false;
         subscription->config.wants_annexes && subscription->events.bytes && !is_asked;) {
        is_asked = poll(&watch, 1, IDLE_NS / MILLISECOND) > 0;
        if (store_swept_era(subscription->admin->store) != subscription->gathered_era) {
            forget_events(subscription);
            feed_note_loss(subscription->feed);
        }
    }
}

static int await_request(struct subscription *subscription, uint32_t *wanted, struct error *error)
{
    guard_unsent(subscription);
    struct message request;
    int code = message_expect(subscription->socket_fd, MESSAGE_MORE, &request, NEVER, error);
    if (code != 0)
        return code;
    struct reader reader = {request.payload, request.bytes};
    *wanted = read_u32(&reader);
    *wanted = MIN(MAX(*wanted, 1), MAX_WANTED);
    message_free(&request);
    return 0;
}

/*
 * A snapshot at full speed keeps this thread and the control thread running, and where cores are
 * few a client then waits for a whole time slice. So it pauses after each batch.
 */
static enum feed_state advance_gently(struct subscription *subscription, uint32_t wanted)
{
    enum feed_state state = feed_advance(subscription->feed, &subscription->events, wanted);
    if (state == FEED_BUSY && feed_is_listing(subscription->feed))
        clock_sleep(SNAPSHOT_PAUSE_NS);
    return state;
}

/* Returns once there are some: as many as are wanted, or all that can be had without waiting. */
static int gather(struct subscription *subscription, uint32_t wanted, struct error *error)
{
    const struct writer *events = &subscription->events;
    int code = 0;
    for (int64_t disk_ns = DISK_NS; code == 0;) {
        if (events->bytes == 0)
            subscription->gathered_era = store_swept_era(subscription->admin->store);
        enum feed_state state = advance_gently(subscription, wanted);
        if (state == FEED_FAILED)
            return FAIL(error, ENOMEM, "there is no memory for this subscription");
        if (events->bytes > 0 &&
            (state != FEED_BUSY ||
             events->bytes >= MIN(wanted * sizeof(struct block_event), EVENTS_MESSAGE_BYTES)))
            break;
        disk_ns = state == FEED_AWAITS_DISK ? MIN(disk_ns + disk_ns / 4, IDLE_NS) : DISK_NS;
        code = rest(subscription,
                    state == FEED_BUSY   ? 0
                    : state == FEED_IDLE ? IDLE_NS
                                         : disk_ns,
                    error);
    }
    return code;
}

static int send_some(struct subscription *subscription, struct error *error)
{
    char *start = subscription->events.data + subscription->sent_bytes;
    struct reader unsent = {start, subscription->events.bytes - subscription->sent_bytes};
    struct block_event event;
    const char *annex;
    while ((size_t)(unsent.at - start) < EVENTS_MESSAGE_BYTES &&
           block_event_read(&unsent, &event, &annex))
        continue;
    struct message message = {MESSAGE_EVENTS, (uint32_t)(unsent.at - start), .payload = start};
    int code = message_send(subscription->socket_fd, &message, clock_now_ns() + MESSAGE_NS, error);
    subscription->sent_bytes += message.bytes;
    if (unsent.left == 0)
        forget_events(subscription);
    return code;
}

static int converse(struct subscription *subscription, struct error *error)
{
    uint32_t wanted;
    int code;
    while ((code = await_request(subscription, &wanted, error)) == 0) {
        if (feed_will_reset(subscription->feed))
            forget_events(subscription);
        if ((subscription->events.bytes == 0 &&
             (code = gather(subscription, wanted, error)) != 0) ||
            (code = send_some(subscription, error)) != 0)
            break;
    }
    return code;
}

static int follow(struct subscription *subscription, struct error *error)
{
    for (int code; !subscription->is_named;) {
        call_control(subscription, name_instance, subscription);
        if (!subscription->is_named && (code = rest(subscription, IDLE_NS, error)) != 0)
            return code;
    }
    if (!(subscription->feed = feed_open(&subscription->config)))
        return FAIL_MEMORY(error);
    generations_register_thread();
    int code = converse(subscription, error);
    feed_close(subscription->feed);
    generations_unregister_thread();
    forget_events(subscription);
    free(subscription->events.data);
    return code;
}

static int serve(struct subscription *subscription, struct error *error)
{
    _Atomic uint32_t *count = &subscription->admin->subscriptions[subscription->viewer];
    background_give_way(NICENESS);
    sem_init(&subscription->ended, 0, 0);
    int code = ++*count <= MAX_SUBSCRIPTIONS
                   ? follow(subscription, error)
                   : FAIL(error, EUSERS, "this socket already has its limit of %d subscriptions",
                          MAX_SUBSCRIPTIONS);
    --*count;
    sem_destroy(&subscription->ended);
    return code == -ECONNRESET ? 0 : code;
}

/* ---- What is asked for ---- */

static int prepare(struct subscription *subscription, struct admin *admin,
                   const struct question *question, int socket_fd, struct error *error)
{
    const char *text = question->argument;
    bool wants_annexes = strncmp(text, WITH_ANNEXES, strlen(WITH_ANNEXES)) == 0;
    if (!wants_annexes && strncmp(text, WITHOUT_ANNEXES, strlen(WITHOUT_ANNEXES)) != 0)
        return FAIL(error, EINVAL, "this sidecar has no subscription '%.64s'; upgrade kvringd",
                    text);
    *subscription =
        (struct subscription){admin,
                              question->viewer,
                              socket_fd,
                              strchr(text, ':') + 1,
                              {admin->feeds, admin->store, admin->ssd, call_control, subscription,
                               .wants_annexes = wants_annexes, .max_marks = MAX_MARKS}};
    randombytes_buf(&subscription->config.seed, sizeof subscription->config.seed);
    return 0;
}

int subscription_serve_instance(struct admin *admin, const struct question *question, int socket_fd,
                                struct error *error)
{
    struct subscription subscription;
    if (question->viewer == ADMIN)
        return FAIL(error, EINVAL, "an engine subscribes on a tenant's socket, not on the admin's");
    int code = prepare(&subscription, admin, question, socket_fd, error);
    if (code != 0)
        return code;
    subscription.config.tenant = admin->server->tenants->all[question->viewer].name;
    return serve(&subscription, error);
}

int subscription_serve_namespace(struct admin *admin, const struct question *question,
                                 const json_t *namespaces, int socket_fd, struct error *error)
{
    struct subscription subscription;
    int code = prepare(&subscription, admin, question, socket_fd, error);
    if (code != 0 || (code = namespace_id_read(subscription.subject, namespaces,
                                               &subscription.config.id, error)) != 0)
        return code;
    struct namespace_text id = namespace_id_text(&subscription.config.id);
    for (size_t i = 0; i < json_array_size(namespaces); i++) {
        const json_t *listed = json_array_get(namespaces, i);
        if (strcmp(json_text(listed, "namespace"), id.text) != 0)
            continue;
        const char *tenant = json_text(listed, "tenant");
        subscription.config.tenant = *tenant ? tenant : NULL;
        subscription.is_named = true;
        return serve(&subscription, error);
    }
    return FAIL(error, ENOENT, "there is no namespace %s; see `ipcctl namespaces`", id.text);
}
