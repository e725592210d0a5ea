/* The cards behind `struct nics`, and the pool's regions on them. Any thread, unless it says so. */
#pragma once

#include "sidecar/peer/transport.h"
#include "sidecar/peer/verbs/fabric.h"

/* Long enough to fill a card, and short enough that one block is spread over several. */
#define MAX_READ_PAGES 64U

/* One port of one device. */
struct card {
    char name[CARD_NAME_BYTES]; /* DEVICE:PORT */
    struct ibv_context *context;
    struct ibv_pd *domain;
    struct ibv_device_attr limits;
    uint8_t port;
    int node; /* -1 if unknown */
    struct fabric fabric;

    pthread_mutex_t registering;
    struct ibv_mr *_Atomic *regions; /* each NULL until it is registered */
    _Atomic uint64_t registered_bytes, read_bytes, events;
};

struct nics {
    struct card cards[MAX_CARDS];
    uint32_t count;
    struct error why_none;
    struct fabric fabric;
    struct error why_unsuited; /* the last port that gave -CARD_UNSUITED */

    const struct pool *pool;
    uint32_t region_pages; /* a power of two, so that regions tile a slab; the same on each card */
    uint32_t region_count;
    pthread_mutex_t failing;
    _Atomic bool failed; /* a region could not be registered, and `failure` says why */
    struct error failure;

    pthread_t monitor;
    int stop_fd; /* -1 unless the monitor thread runs */
    _Atomic bool stopping;
};

/* ---- card.c ---- */

#define CARD_UNSUITED EDOM /* it works, and lacks what a flag asks of the fabric */

/* The main thread. A card that fails to open is left closed. */
int card_open(struct card *card, struct ibv_device *device, uint8_t port,
              const struct fabric *fabric, struct error *error);
void card_close(struct card *card);

/* The card's addresses as they are now, best first. Returns their number, which is not 0. */
int card_offers(const struct card *card, struct offer offers[static MAX_CARD_OFFERS],
                struct error *error);

/* Returns the place of the fabric's partition in the port's table as it is now, and its key. */
int card_partition(const struct card *card, uint16_t *key, struct error *error);

/* ---- names.c ---- */

/* The main thread. After a failure too, the first `count` cards are open. */
int cards_open_named(struct nics *nics, const struct option_list *names, struct error *error);

/* ---- regions.c ---- */

/* The main thread. After a failure too, call regions_close(). */
int regions_open(struct nics *nics, struct error *error);
void regions_close(struct nics *nics);

/* Registers it now if it is not yet, which can take a good part of a second. NULL on failure. */
const struct ibv_mr *region_of_page(struct nics *nics, struct card *card, uint32_t page,
                                    struct error *error);

/* On every card. False on failure, or when the cards are closing. */
bool regions_register_slab(struct nics *nics, uint32_t slab);

static inline uint32_t region_pages_from(const struct nics *nics, uint32_t page)
{
    return nics->region_pages - page % nics->region_pages;
}

/* ---- monitor.c ---- */

/* The thread that registers slabs from the second on, and takes the cards' events. */
void *nics_monitor(void *argument);
