#include "sidecar/peer/store_call.h"

#include <semaphore.h>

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
void cluster_call_store(struct cluster *cluster, void (*function)(void *argument), void *argument)
{
    struct store_call call = {.function = function, .argument = argument};
    sem_init(&call.done, 0, 0);
    event_queue_post(cluster->store_events, &call.event, deliver_call);
    while (sem_wait(&call.done) != 0)
        continue;
    sem_destroy(&call.done);
}
