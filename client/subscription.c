/*
 * A subscription has a connection of its own and no thread: a read connects, asks and waits. Its
 * descriptors change only with the client's lock, so that a fork finds them as they are.
 */
#include "shmipc/subscription.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "base/fd.h"
#include "base/version.h"
#include "client/client.h"
#include "shmipc/endpoint.h"

#define RETRY_NS (20 * MILLISECOND)
#define REFUSED_RETRY_NS SECOND

_Static_assert((int)KVR_EVENT_RESET == EVENT_RESET && (int)KVR_EVENT_STORED == EVENT_STORED &&
                   (int)KVR_EVENT_REMOVED == EVENT_REMOVED &&
                   (int)KVR_EVENT_SYNCED == EVENT_SYNCED &&
                   KVR_BLOCK_ID_BYTES == sizeof(struct key),
               "kinds and ids are copied as they lie");

struct kvr_subscription {
    kvr_client *client;
    LIST_ENTRY(kvr_subscription) link;
    bool wants_annexes;
    int stop_fd;
    _Atomic bool is_stopped;

    /* The reading thread's own. */
    struct event_reader reader;
    int64_t retry_ns;
    bool owes_reset;
    bool is_reset; /* that was the last event, so another would say nothing */
};

/* ---- Beginning and ending ---- */

static void stop(kvr_subscription *subscription)
{
    if (!atomic_exchange(&subscription->is_stopped, true))
        eventfd_write(subscription->stop_fd, 1);
}

static void destroy(kvr_subscription *subscription)
{
    LIST_REMOVE(subscription, link);
    event_reader_close(&subscription->reader);
    fd_close(&subscription->stop_fd);
    free(subscription);
}

int kvr_subscribe(kvr_client *client, uint32_t flags, kvr_subscription **subscribed)
{
    if (!subscribed)
        return FAIL(api_error(), EINVAL, "kvr_subscribe() needs a place for the subscription");
    if (flags & ~KVR_WITH_ANNEXES)
        return FAIL(api_error(), EINVAL,
                    "flag %#x is unknown to libkvring " KVRING_VERSION "; upgrade it",
                    flags & ~KVR_WITH_ANNEXES);
    int code = client_enter(client);
    if (code != 0)
        return code;
    kvr_subscription *subscription = malloc(sizeof *subscription);
    int stop_fd = subscription ? eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK) : -1;
    if (stop_fd < 0) {
        code = FAIL_ERRNO(api_error(), "cannot set up a subscription");
        free(subscription);
        return client_leave(client, code);
    }
    *subscription = (kvr_subscription){.client = client,
                                       .wants_annexes = flags & KVR_WITH_ANNEXES,
                                       .stop_fd = stop_fd,
                                       .is_stopped = client->shutdown_began_ns != 0,
                                       .reader.socket_fd = -1,
                                       .owes_reset = true};
    LIST_INSERT_HEAD(&client->subscriptions, subscription, link);
    *subscribed = subscription;
    return client_leave(client, 0);
}

static int check(const kvr_subscription *subscription)
{
    if (!subscription)
        return FAIL(api_error(), EINVAL, "the subscription is NULL");
    if (subscription->client->forked)
        return FAIL(api_error(), ECHILD,
                    "a subscription does not survive fork(); attach again here");
    return 0;
}

int kvr_subscription_stop(kvr_subscription *subscription)
{
    int code = check(subscription);
    if (code == 0)
        stop(subscription);
    return code;
}

void kvr_unsubscribe(kvr_subscription *subscription)
{
    if (!subscription || subscription->client->forked)
        return;
    kvr_client *client = subscription->client;
    pthread_mutex_lock(&client->lock);
    destroy(subscription);
    pthread_mutex_unlock(&client->lock);
}

void subscriptions_stop(kvr_client *client)
{
    kvr_subscription *subscription;
    LIST_FOREACH (subscription, &client->subscriptions, link)
        stop(subscription);
}

void subscriptions_close_fds(kvr_client *client)
{
    kvr_subscription *subscription;
    LIST_FOREACH (subscription, &client->subscriptions, link) {
        fd_close(&subscription->reader.socket_fd);
        fd_close(&subscription->stop_fd);
    }
}

/* In a child, the message that a reader held may be half made. */
void subscriptions_free(kvr_client *client)
{
    for (kvr_subscription *subscription = LIST_FIRST(&client->subscriptions), *next; subscription;
         subscription = next) {
        next = LIST_NEXT(subscription, link);
        if (client->forked)
            subscription->reader = (struct event_reader){.socket_fd = -1};
        destroy(subscription);
    }
}

/* ---- Reading ---- */

static void disconnect(kvr_subscription *subscription, int code)
{
    pthread_mutex_lock(&subscription->client->lock);
    event_reader_close(&subscription->reader);
    pthread_mutex_unlock(&subscription->client->lock);
    bool has_gone = code == -ECONNRESET || code == -ESHUTDOWN;
    subscription->retry_ns = clock_now_ns() + (has_gone ? RETRY_NS : REFUSED_RETRY_NS);
    subscription->owes_reset = !subscription->is_reset;
}

/* Only once the client is attached, since the sidecar finds the namespace by its instance. */
static int try_to_connect(kvr_subscription *subscription, struct error *error)
{
    kvr_client *client = subscription->client;
    subscription->retry_ns = clock_now_ns() + RETRY_NS;
    pthread_mutex_lock(&client->lock);
    if (client->connected && !(client->agreement.features & FEATURE_SUBSCRIBE)) {
        subscription->retry_ns = 0;
        return client_leave(
            client, FAIL(error, EOPNOTSUPP, "the sidecar has no subscriptions; upgrade kvringd"));
    }
    int socket_fd = client->connected ? endpoint_connect(client->socket_path, error) : -1;
    if (socket_fd >= 0 &&
        event_reader_open(&subscription->reader, socket_fd, SUBSCRIBE_TO_INSTANCE,
                          client->attach.instance, subscription->wants_annexes, error) != 0)
        event_reader_close(&subscription->reader);
    return client_leave(client, 0);
}

static int take_events(kvr_subscription *subscription, struct kvr_event *events, uint32_t capacity)
{
    struct block_event event;
    const char *annex;
    uint32_t count = 0;
    while (count < capacity && block_event_read(&subscription->reader.events, &event, &annex)) {
        if (event.kind == EVENT_RESET && subscription->is_reset)
            continue;
        subscription->is_reset = event.kind == EVENT_RESET;
        struct kvr_event *taken = &events[count++];
        *taken = (struct kvr_event){
            .kind = event.kind,
            .tier = event.tier == ON_SSD ? KVR_SOURCE_SSD : KVR_SOURCE_RAM,
            .group = event.group,
            .has_parent = !key_is_none(event.parent),
            .annex = event.annex_bytes ? annex : NULL,
            .annex_bytes = event.annex_bytes,
        };
        memcpy(taken->id, &event.key, sizeof taken->id);
        memcpy(taken->parent, &event.parent, sizeof taken->parent);
    }
    return (int)count;
}

/* One wait, which may end early with nothing. */
static int read_once(kvr_subscription *subscription, struct kvr_event *events, uint32_t capacity,
                     int64_t deadline_ns)
{
    struct event_reader *reader = &subscription->reader;
    int code = reader->socket_fd < 0 && clock_now_ns() >= subscription->retry_ns
                   ? try_to_connect(subscription, api_error())
                   : 0;
    if (code != 0)
        return code;
    if (reader->socket_fd < 0) {
        poll(&(struct pollfd){subscription->stop_fd, POLLIN}, 1,
             clock_poll_ms(MIN(deadline_ns, subscription->retry_ns)));
        return 0;
    }
    code = event_reader_await(reader, capacity, subscription->stop_fd, deadline_ns, api_error());
    if (code >= 0)
        return take_events(subscription, events, capacity);
    disconnect(subscription, code);
    return code == -EUSERS ? code : 0;
}

int kvr_subscription_read(kvr_subscription *subscription, struct kvr_event *events,
                          uint32_t capacity, int64_t timeout_ns)
{
    int code = check(subscription);
    if (code != 0)
        return code;
    if (!events || capacity == 0)
        return FAIL(api_error(), EINVAL, "a read needs room for at least one event");
    int64_t deadline_ns = clock_after(clock_now_ns(), timeout_ns);
    for (bool is_first = true; code == 0; is_first = false) {
        if (subscription->is_stopped)
            return FAIL(api_error(), ESHUTDOWN, "the subscription has been stopped");
        if (subscription->owes_reset) {
            subscription->owes_reset = false;
            subscription->is_reset = true;
            *events = (struct kvr_event){KVR_EVENT_RESET};
            return 1;
        }
        if (!is_first && clock_now_ns() >= deadline_ns)
            break;
        code = read_once(subscription, events, capacity, deadline_ns);
    }
    return code;
}
