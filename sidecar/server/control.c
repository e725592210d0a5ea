#include "sidecar/server/control.h"

#include <errno.h>
#include <sys/epoll.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/thread.h"
#include "sidecar/server/op.h"
#include "sidecar/ssd/ssd.h"

#define POLLS_PER_CLOCK_READ 16
/* For an idle namespace to be removed, so that a new one fits. */
#define MAKE_ROOM_NS (5 * SECOND)
/* A client that has had no work for this long is no longer polled. */
#define IDLE_AFTER_NS MILLISECOND
/* Between looks at the idle clients' doorbells. One system call looks at them all. */
#define DOORBELL_PERIOD_NS (20 * MICROSECOND)

/* ---- Polled and idle clients. tests/model/wake_sidecar.pml checks these steps. ---- */

/* Edge-triggered, so the counter is never read: a client that shares it cannot make that block. */
static int watch_doorbell(struct control *control, int event_fd, struct client *client,
                          struct error *error)
{
    struct epoll_event event = {.events = EPOLLIN | EPOLLET, .data.ptr = client};
    if (epoll_ctl(control->epoll_fd, EPOLL_CTL_ADD, event_fd, &event) != 0)
        return FAIL_ERRNO(error, "cannot watch a doorbell");
    return 0;
}

void control_poll_client(struct client *client)
{
    struct control *control = client->control;
    if (client->is_polled)
        return;
    client->is_polled = true;
    client->worked_ns = control->now_ns;
    control->idle_clients--;
    TAILQ_INSERT_TAIL(&control->polled, client, link);
    doorbell_sidecar_sleeps(&client->channel->sidecar_sleeps, false);
}

static bool has_entry(const struct client *client)
{
    return !client->closing && ipc_ring_peek(&client->submissions) != IPC_RING_EMPTY;
}

/* To this client the sidecar is then asleep. It stays polled if an entry came before the flag. */
static void try_to_idle(struct control *control, struct client *client)
{
    doorbell_sidecar_sleeps(&client->channel->sidecar_sleeps, true);
    if (has_entry(client)) {
        doorbell_sidecar_sleeps(&client->channel->sidecar_sleeps, false);
        return;
    }
    client->is_polled = false;
    control->idle_clients++;
    TAILQ_REMOVE(&control->polled, client, link);
}

/* Reads the clock too. */
static void answer_doorbells(struct control *control, int timeout_ms)
{
    struct epoll_event events[64];
    int count = epoll_wait(control->epoll_fd, events, COUNT_OF(events), timeout_ms);
    control->now_ns = clock_now_ns();
    control->doorbells_due_ns = control->now_ns + DOORBELL_PERIOD_NS;
    for (int i = 0; i < count; i++) {
        if (events[i].data.ptr)
            control_poll_client(events[i].data.ptr);
    }
}

static void answer_doorbells_if_due(struct control *control, int64_t now_ns)
{
    if (control->idle_clients > 0 && now_ns >= control->doorbells_due_ns)
        answer_doorbells(control, 0);
}

/* ---- Joining and leaving ---- */

/*
 * This wait has no deadline of its own, because the control thread holds the client meanwhile. It
 * answers a join in its next steps, and a leave when the started copies have ended. If it stalls,
 * or they do, the health watch ends the process after --stuck-timeout.
 */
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
    code = watch_doorbell(control, client->doorbell_fd, client, error);
    if (code != 0) {
        store_leave(control->store, client->member);
        return code;
    }
    struct client **table = control->tenants[client->tenant].table;
    while (table[client->index])
        client->index++;
    table[client->index] = client;
    control->tenants[client->tenant].clients++;
    client->room_bytes = store_view_tenant(control->store, client->tenant).room_bytes;
    client->tapped = (struct tap_client){client->id, client->tenant, client->spec.shard};
    control->idle_clients++;
    control_poll_client(client);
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
    control_poll_client(client);
}

void control_leave(struct client *client)
{
    ask(client, deliver_leave);
}

static void dismiss(struct control *control, struct client *client)
{
    epoll_ctl(control->epoll_fd, EPOLL_CTL_DEL, client->doorbell_fd, NULL);
    store_leave(control->store, client->member);
    TAILQ_REMOVE(&control->polled, client, link);
    control->tenants[client->tenant].table[client->index] = NULL;
    control->tenants[client->tenant].clients--;
    sem_post(&client->answered);
}

const struct client *control_find_client(const struct control *control, struct client_ref ref)
{
    const struct client *client = control->tenants[ref.tenant].table[ref.index];
    return client && client->id == ref.id ? client : NULL;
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

/* ---- The loop ---- */

static bool serve_clients(struct control *control)
{
    bool worked = false;
    for (struct client *client = TAILQ_FIRST(&control->polled), *next; client; client = next) {
        next = TAILQ_NEXT(client, link);
        if (ops_take_turn(client)) {
            client->worked_ns = control->now_ns;
            worked = true;
        }
        if (client->leaving && client->ops_in_flight == 0)
            dismiss(control, client);
        else if (control->now_ns - client->worked_ns > IDLE_AFTER_NS)
            try_to_idle(control, client);
    }
    return worked;
}

static bool has_work(struct control *control)
{
    const struct client *client;
    TAILQ_FOREACH (client, &control->polled, link) {
        if (has_entry(client))
            return true;
    }
    return !event_queue_is_empty(&control->events);
}

static bool poll_until(struct control *control, int64_t deadline_ns)
{
    for (;;) {
        for (unsigned i = 0; i < POLLS_PER_CLOCK_READ; i++, cpu_relax()) {
            if (has_work(control))
                return true;
        }
        int64_t now_ns = clock_now_ns();
        if (now_ns >= deadline_ns)
            return false;
        answer_doorbells_if_due(control, now_ns);
    }
}

/* No client has a runnable operation. Afterwards only those that rang are polled. */
static void sleep_until(struct control *control, int64_t wake_ns)
{
    for (struct client *client = TAILQ_FIRST(&control->polled), *next; client; client = next) {
        next = TAILQ_NEXT(client, link);
        try_to_idle(control, client);
    }
    doorbell_sidecar_sleeps(&control->events.reader_sleeps, true);
    bool may_sleep = TAILQ_EMPTY(&control->polled) && event_queue_is_empty(&control->events);
    answer_doorbells(control, may_sleep ? clock_poll_ms(wake_ns) : 0);
    doorbell_sidecar_sleeps(&control->events.reader_sleeps, false);
}

/* The date is read at most once a millisecond. */
static int64_t tick(struct control *control)
{
    if (control->now_ns >= control->date_due_ns) {
        store_set_date(control->store, clock_date_ms());
        control->date_due_ns = control->now_ns + MILLISECOND;
    }
    return store_tick(control->store, control->now_ns);
}

static void wait_for_work(struct control *control, int64_t now_ns, int64_t wake_ns)
{
    /* Polling between the events of a peer's read takes a core from the threads that move it. */
    bool polls = !TAILQ_EMPTY(&control->polled) || !store_has_remote_reads(control->store);
    if (polls && poll_until(control, MIN(now_ns + control->poll_window.poll_ns, wake_ns)))
        return;
    sleep_until(control, wake_ns);
    if (polls)
        poll_window_learn(&control->poll_window, control->now_ns - now_ns);
    tick(control);
}

static void *control_loop(void *argument)
{
    struct control *control = argument;
    generations_register_thread(); /* the store looks into the SSD tier */
    while (!control->stopping) {
        bool worked = event_queue_deliver(&control->events);
        worked |= serve_clients(control);
        int64_t now_ns = control->now_ns = clock_now_ns();
        answer_doorbells_if_due(control, now_ns);
        int64_t wake_ns = tick(control);
        worked |= ops_resume_waiting(control);
        if (!worked && wake_ns > now_ns && !control->stopping)
            wait_for_work(control, now_ns, MIN(wake_ns, control->waiting_until_ns));
    }
    generations_unregister_thread();
    return NULL;
}

int control_start(struct control *control, struct store *store, struct estimator *estimator,
                  int64_t poll_ns, struct error *error)
{
    *control = (struct control){
        .store = store,
        .epoll_fd = epoll_create1(EPOLL_CLOEXEC),
        .poll_window = {poll_ns, poll_ns},
        .tap = {.estimator = estimator},
    };
    TAILQ_INIT(&control->polled);
    TAILQ_INIT(&control->waiting);
    int code = event_queue_open(&control->events, error);
    if (code == 0)
        code = watch_doorbell(control, control->events.event_fd, NULL, error);
    if (code == 0)
        code = thread_start(&control->thread, "control", control_loop, control, error);
    control->running = code == 0;
    return code;
}

static void deliver_stop(struct event *event)
{
    CONTAINER_OF(event, struct control, stop_event)->stopping = true;
}

bool control_stop(struct control *control, int64_t timeout_ns)
{
    if (control->running) {
        event_queue_post(&control->events, &control->stop_event, deliver_stop);
        if (!thread_join_within(control->thread, timeout_ns))
            return false;
    }
    journal_free(&control->journal);
    fd_close(&control->epoll_fd);
    event_queue_close(&control->events);
    return true;
}
