#include "bench/subscriber.h"

#include <errno.h>

#define TIMEOUT_NS (60 * SECOND)

struct subscriber subscriber_open(const struct engine *engine)
{
    struct subscriber subscriber = {0};
    if (kvr_subscribe(engine->client, KVR_WITH_ANNEXES, &subscriber.subscription) != 0)
        die("%s", kvr_last_error());
    return subscriber;
}

bool subscriber_read(struct subscriber *subscriber)
{
    struct kvr_event events[1024];
    int count =
        kvr_subscription_read(subscriber->subscription, events, COUNT_OF(events), TIMEOUT_NS);
    if (count == -ESHUTDOWN)
        return false;
    if (count <= 0)
        die("%s", count ? kvr_last_error() : "the subscription has had no event for a minute");
    subscriber->events += (uint64_t)count;
    for (const struct kvr_event *event = events; event < events + count; event++) {
        if (event->kind == KVR_EVENT_RESET) {
            subscriber->blocks = 0;
            subscriber->resets += subscriber->is_synced;
            subscriber->is_synced = false;
        }
        subscriber->is_synced |= event->kind == KVR_EVENT_SYNCED;
        subscriber->blocks += event->kind == KVR_EVENT_STORED;
        subscriber->blocks -= event->kind == KVR_EVENT_REMOVED;
    }
    return true;
}

void subscriber_sync(struct subscriber *subscriber)
{
    while (!subscriber->is_synced && subscriber_read(subscriber))
        continue;
}

void subscriber_close(struct subscriber *subscriber)
{
    kvr_unsubscribe(subscriber->subscription);
}
