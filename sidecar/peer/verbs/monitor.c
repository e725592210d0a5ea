/* The cards' own thread: it registers the pool as that becomes ready, and logs their events. */
#include <errno.h>
#include <poll.h>

#include "base/log.h"
#include "base/units.h"
#include "sidecar/peer/verbs/nics.h"

/* Also lets a link that needs a region now take its turn at the card. */
#define PAUSE_MS 10

static enum log_level level_of(enum ibv_event_type event)
{
    switch (event) {
    case IBV_EVENT_DEVICE_FATAL:
        return LOG_ERROR;
    case IBV_EVENT_PORT_ACTIVE:
    case IBV_EVENT_GID_CHANGE:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_PKEY_CHANGE:
    case IBV_EVENT_SM_CHANGE:
    case IBV_EVENT_CLIENT_REREGISTER:
        return LOG_INFO;
    case IBV_EVENT_COMM_EST:
    case IBV_EVENT_QP_LAST_WQE_REACHED:
        return LOG_DEBUG;
    default:
        return LOG_WARNING;
    }
}

/*
 * Nothing needs repair here: a link that an event breaks fails its reads, and the next link reads
 * the port's state afresh. False once the card is gone.
 */
static bool take_event(struct card *card)
{
    struct ibv_async_event event;
    if (ibv_get_async_event(card->context, &event) != 0) {
        if (errno == EAGAIN || errno == EINTR)
            return true;
        log_error("the RDMA card %s is gone: %m; restart kvringd once it is back", card->name);
        return false;
    }
    log_write(level_of(event.event_type), NULL, "the RDMA card %s reports: %s",
              card->context->device->name, ibv_event_type_str(event.event_type));
    card->events++;
    ibv_ack_async_event(&event);
    return true;
}

/* False when there is no more to register. */
static bool register_next(struct nics *nics, uint32_t *slab)
{
    if (nics->failed)
        return false;
    if (*slab * SLAB_BYTES >= pool_bytes(nics->pool)) {
        log_info("pool registered with %u RDMA card(s), in regions of %s", nics->count,
                 units_format_size(nics->region_pages * PAGE_BYTES).text);
        return false;
    }
    /* Only once it is prefaulted: pinned pages cannot be made huge. */
    return nics->pool->ready_bytes <= *slab * SLAB_BYTES || regions_register_slab(nics, (*slab)++);
}

void *nics_monitor(void *argument)
{
    struct nics *nics = argument;
    struct pollfd fds[MAX_CARDS + 1];
    uint32_t count = nics->count, slab = 1;
    for (uint32_t i = 0; i < count; i++)
        fds[i] = (struct pollfd){.fd = nics->cards[i].context->async_fd, .events = POLLIN};
    fds[count] = (struct pollfd){.fd = nics->stop_fd, .events = POLLIN};
    for (bool registering = true; !nics->stopping;) {
        registering = registering && register_next(nics, &slab);
        if (poll(fds, count + 1, registering ? PAUSE_MS : -1) <= 0)
            continue;
        for (uint32_t i = 0; i < count; i++) {
            if (fds[i].revents && !take_event(&nics->cards[i]))
                fds[i].fd = -1;
        }
    }
    return NULL;
}
