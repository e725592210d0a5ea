#include "sidecar/server/control.h"

#include <errno.h>
#include <sys/epoll.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/thread.h"
#include "sidecar/server/op.h"
#include "sidecar/ssd/ssd.h"

#define POLLS_PER_CLOCK_READ 16
#define MAKE_ROOM_NS (5 * SECOND) /* for an idle namespace to be removed, so that a new one fits   \
                                   */

/* Edge-triggered, so the counter is never read: a client that shares it cannot make that block. */
static int watch_doorbell(struct control *control, int event_fd, struct error *error)
{
    struct epoll_event event = {.events = EPOLLIN | EPOLLET};
    if (epoll_ctl(control->epoll_fd, EPOLL_CTL_ADD, event_fd, &event) != 0)
        return FAIL_ERRNO(error, "cannot watch a doorbell");
    return 0;
}

static void ask(struct client *client, void (*deliver)(struct event *))
{
    event_queue_post(&client->control->events, &client->event, deliver);
    while (sem_wait(&client->answered) != 0)
        continue;
}

static int admit(struct control *control, struct client *client, struct error *error)
{
    if (control->tenants[client->tenant].clients == MAX_CLIENTS)
        return FAIL(error, EUSERS, "this socket already has its limit of %d clients", MAX_CLIENTS);
    int code = store_join(control->store, client->tenant, &client->spec, &client->member, error);
    if (code != 0)
        return code;
    code = watch_doorbell(control, client->doorbell_fd, error);
    if (code != 0) {
        store_leave(control->store, client->member);
        return code;
    }
    TAILQ_INSERT_TAIL(&control->clients, client, link);
    control->tenants[client->tenant].clients++;
    advice_join(control, client);
    return 0;
}

static void deliver_join(struct event *event)
{
    struct client *client = CONTAINER_OF(event, struct client, event);
    client->code = admit(client->control, client, &client->reason);
    client->refused = client->code != 0;
    sem_post(&client->answered);
}

int control_join(struct control *control, struct client *client)
{
    client->control = control;
    ask(client, deliver_join);
    for (int64_t deadline_ns = clock_now_ns() + MAKE_ROOM_NS;
         client->refused && client->code == -EAGAIN && clock_now_ns() < deadline_ns;
         ask(client, deliver_join))
        clock_sleep(MILLISECOND);
    return client->refused ? client->code : 0;
}

static void deliver_leave(struct event *event)
{
    struct client *client = CONTAINER_OF(event, struct client, event);
    client->closing = client->leaving = true;
    client->control->waiting_until_ns = 0; /* its lookups need wait no longer */
}

void control_leave(struct client *client)
{
    ask(client, deliver_leave);
}

static void dismiss(struct control *control, struct client *client)
{
    epoll_ctl(control->epoll_fd, EPOLL_CTL_DEL, client->doorbell_fd, NULL);
    store_leave(control->store, client->member);
    advice_leave(control, client);
    TAILQ_REMOVE(&control->clients, client, link);
    control->tenants[client->tenant].clients--;
    sem_post(&client->answered);
}

void control_expel(struct client *client, int code, const struct error *reason)
{
    if (client->closing)
        return;
    client->closing = true;
    client->code = code;
    client->reason = *reason;
    client->control->violations += code == -EPROTO;
    shutdown(client->socket_fd, SHUT_RD); /* wakes the connection's thread */
}

static bool serve_clients(struct control *control)
{
    bool worked = false;
    for (struct client *client = TAILQ_FIRST(&control->clients), *next; client; client = next) {
        next = TAILQ_NEXT(client, link);
        worked |= ops_take_turn(client);
        if (client->leaving && client->ops_in_flight == 0)
            dismiss(control, client);
    }
    return worked;
}

static bool has_work(struct control *control)
{
    const struct client *client;
    TAILQ_FOREACH (client, &control->clients, link) {
        if (!client->closing && ring_peek(&client->submissions) != RING_EMPTY)
            return true;
    }
    return !event_queue_is_empty(&control->events);
}

static bool poll_until(struct control *control, int64_t deadline_ns)
{
    do {
        for (unsigned i = 0; i < POLLS_PER_CLOCK_READ; i++, cpu_relax()) {
            if (has_work(control))
                return true;
        }
    } while (clock_now_ns() < deadline_ns);
    return false;
}

static void announce_sleep(struct control *control, bool sleeps)
{
    const struct client *client;
    TAILQ_FOREACH (client, &control->clients, link)
        doorbell_sidecar_sleeps(&client->channel->sidecar_sleeps, sleeps);
    doorbell_sidecar_sleeps(&control->events.reader_sleeps, sleeps);
}

static void wait_for_work(struct control *control, int64_t now_ns, int64_t wake_ns)
{
    if (poll_until(control, MIN(now_ns + control->poll_window.poll_ns, wake_ns)))
        return;
    struct epoll_event events[64];
    announce_sleep(control, true);
    if (!has_work(control))
        epoll_wait(control->epoll_fd, events, COUNT_OF(events), clock_poll_ms(wake_ns));
    announce_sleep(control, false);
    control->now_ns = clock_now_ns();
    poll_window_learn(&control->poll_window, control->now_ns - now_ns);
    store_tick(control->store, control->now_ns);
}

static void *run(void *argument)
{
    struct control *control = argument;
    generations_register_thread(); /* the store looks into the SSD tier */
    while (!control->stopping) {
        bool worked = event_queue_deliver(&control->events);
        worked |= serve_clients(control);
        int64_t now_ns = control->now_ns = clock_now_ns();
        int64_t wake_ns = store_tick(control->store, now_ns);
        worked |= ops_resume_waiting(control);
        if (!worked && wake_ns > now_ns && !control->stopping)
            wait_for_work(control, now_ns, MIN(wake_ns, control->waiting_until_ns));
    }
    generations_unregister_thread();
    return NULL;
}

int control_start(struct control *control, struct store *store, int64_t poll_ns,
                  struct error *error)
{
    *control = (struct control){
        .store = store,
        .epoll_fd = epoll_create1(EPOLL_CLOEXEC),
        .poll_window = {poll_ns, poll_ns},
    };
    TAILQ_INIT(&control->clients);
    TAILQ_INIT(&control->waiting);
    int code = event_queue_open(&control->events, error);
    if (code == 0)
        code = watch_doorbell(control, control->events.event_fd, error);
    if (code == 0)
        code = thread_start(&control->thread, "control", run, control, error);
    control->running = code == 0;
    return code;
}

static void deliver_stop(struct event *event)
{
    CONTAINER_OF(event, struct control, stop_event)->stopping = true;
}

void control_stop(struct control *control)
{
    if (control->running) {
        event_queue_post(&control->events, &control->stop_event, deliver_stop);
        pthread_join(control->thread, NULL);
    }
    journal_free(&control->journal);
    fd_close(&control->epoll_fd);
    event_queue_close(&control->events);
}
