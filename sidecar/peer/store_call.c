#include "sidecar/peer/store_call.h"

#include <semaphore.h>

#include "base/util.h"

struct store_call {
    struct event event;
    void (*function)(void *argument);
    void *argument;
    sem_t done;
};

static void deliver_call(struct event *event)
{
    struct store_call *call = CONTAINER_OF(event, struct store_call, event);
    call->function(call->argument);
    sem_post(&call->done);
}

/* While the control thread is stuck, so is the caller, whose peer then finds it silent. */
void call_on_store_thread(struct event_queue *store_events, void (*function)(void *argument),
                          void *argument)
{
    struct store_call call = {.function = function, .argument = argument};
    sem_init(&call.done, 0, 0);
    event_queue_post(store_events, &call.event, deliver_call);
    while (sem_wait(&call.done) != 0)
        continue;
    sem_destroy(&call.done);
}
