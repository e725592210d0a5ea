/*
 * Sends operations on once the GPU has passed their fences. It polls, because waiting on one event
 * would hold up operations whose own streams are further ahead.
 */
#include <errno.h>

#include "base/clock.h"
#include "client/client.h"

#define FIRST_PAUSE_NS (20 * MICROSECOND)
#define LONGEST_PAUSE_NS (200 * MICROSECOND)
#define PER_THREAD_STREAM ((void *)2) /* CUDA's name for a different stream on each thread */

struct fence {
    kvr_op id;
    const void *stream;
    int reached;
};

static uint32_t list_fences(kvr_client *client, struct fence *fences)
{
    uint32_t count = 0;
    const struct op *op;
    TAILQ_FOREACH (op, &client->ops.active, by_state) {
        if (op->place == PLACE_BEHIND_GPU)
            fences[count++] = (struct fence){op->entry.id, op->stream};
    }
    return count;
}

/* Without the lock. A stream runs in order, so no fence behind an unreached one is asked. */
static void ask_device(struct device *device, struct fence *fences, uint32_t count)
{
    const struct fence *behind = NULL;
    for (struct fence *fence = fences; fence < fences + count; fence++) {
        if (behind && behind->stream == fence->stream && fence->stream != PER_THREAD_STREAM)
            continue;
        fence->reached = device_fence_reached(device, (uint32_t)(fence->id % IPC_RING_SLOTS));
        behind = fence->reached ? behind : fence;
    }
}

static bool pass_on(kvr_client *client, const struct fence *fences, uint32_t count)
{
    bool any = false;
    for (const struct fence *fence = fences; fence < fences + count; fence++) {
        struct op *op = ops_slot(&client->ops, fence->id);
        if (!fence->reached || op->entry.id != fence->id || op->place != PLACE_BEHIND_GPU)
            continue;
        if (fence->reached < 0)
            op_return(client, op, -EIO, 0, "the GPU failed before it reached the fence");
        else
            op_pass_fence(client, op);
        any = true;
    }
    return any;
}

void *fence_poller_main(void *argument)
{
    kvr_client *client = argument;
    struct fence fences[IPC_RING_SLOTS];
    int64_t pause_ns = 0;
    pthread_mutex_lock(&client->lock);
    while (!client->closing) {
        uint32_t count = list_fences(client, fences);
        if (count == 0) {
            pause_ns = 0;
            pthread_cond_wait(&client->changed, &client->lock);
            continue;
        }
        pthread_mutex_unlock(&client->lock);
        if (pause_ns)
            clock_sleep(pause_ns);
        ask_device(client->attach.device, fences, count);
        pthread_mutex_lock(&client->lock);
        bool passed = pass_on(client, fences, count);
        pause_ns = passed ? 0 : MIN(pause_ns + FIRST_PAUSE_NS, LONGEST_PAUSE_NS);
    }
    return client_thread_ends(client);
}
