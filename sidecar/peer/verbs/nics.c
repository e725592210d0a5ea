#include "sidecar/peer/verbs/nics.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>
#include <sys/eventfd.h>

#include "base/fd.h"
#include "base/json.h"
#include "base/thread.h"
#include "base/units.h"

static uint32_t choose_region_pages(const struct nics *nics, uint64_t max_bytes)
{
    for (uint32_t i = 0; i < nics->count; i++)
        max_bytes = MIN(max_bytes, nics->cards[i].limits.max_mr_size);
    uint32_t pages = SLAB_PAGES;
    while (pages * PAGE_BYTES > max_bytes)
        pages /= 2;
    return pages;
}

int nics_open(struct nics **opened, const struct nic_config *config, struct error *error)
{
    *opened = NULL;
    if (config->region_bytes > 0 && config->region_bytes < PAGE_BYTES)
        return FAIL(error, EINVAL, "--nic-region-size %s is less than a page; the least is 4KiB",
                    units_format_size(config->region_bytes).text);
    struct nics *nics = calloc(1, sizeof *nics);
    if (!nics)
        return FAIL_MEMORY(error);
    pthread_mutex_init(&nics->failing, NULL);
    nics->stop_fd = -1;
    int code = fabric_read(&nics->fabric, config, error);
    if (code != 0 || (code = cards_open_named(nics, &config->names, error)) != 0) {
        nics_close(nics);
        return code;
    }
    nics->region_pages =
        choose_region_pages(nics, config->region_bytes ? config->region_bytes : SLAB_BYTES);
    *opened = nics;
    return 0;
}

int nics_start(struct nics *nics, const struct pool *pool, struct error *error)
{
    nics->pool = pool;
    if (nics->count == 0)
        return 0;
    int code = regions_open(nics, error);
    if (code != 0)
        return code;
    /* The first slab now, so that a low memlock limit is known before any link counts on a card. */
    regions_register_slab(nics, 0);
    if ((nics->stop_fd = eventfd(0, EFD_CLOEXEC)) < 0)
        return FAIL_ERRNO(error, "cannot make an eventfd for the RDMA cards");
    if ((code = thread_start(&nics->monitor, "nics", nics_monitor, nics, error)) != 0)
        fd_close(&nics->stop_fd);
    return code;
}

void nics_close(struct nics *nics)
{
    if (!nics)
        return;
    if (nics->stop_fd >= 0) {
        nics->stopping = true;
        eventfd_write(nics->stop_fd, 1);
        pthread_join(nics->monitor, NULL);
        fd_close(&nics->stop_fd);
    }
    regions_close(nics);
    for (uint32_t i = 0; i < nics->count; i++)
        card_close(&nics->cards[i]);
    free(nics);
}

uint32_t nics_count(const struct nics *nics)
{
    return nics->count;
}

const struct pool *nics_pool(const struct nics *nics)
{
    return nics->pool;
}

static void report_fabric(const struct card *card, json_t *report)
{
    struct error ignored; /* the card's problem says it */
    uint16_t key;
    char text[sizeof "0xffff"];
    bool has_key = card_partition(card, &key, &ignored) >= 0 && key != 0;
    snprintf(text, sizeof text, "0x%04x", key);
    json_put_text(report, "partition_key", has_key ? text : NULL);
    json_put_count(report, "traffic_class", card->fabric.traffic_class);
    json_put_count(report, "service_level", card->fabric.service_level);
}

static json_t *report_card(const struct nics *nics, const struct card *card)
{
    struct offer offers[MAX_CARD_OFFERS];
    struct error error;
    char gid[INET6_ADDRSTRLEN];
    bool up = card_offers(card, offers, &error) > 0;
    const char *problem = up ? NULL : error.text;
    json_t *report = json_object();
    json_put_text(report, "name", card->name);
    json_put_text(report, "kind", up ? rank_name(offers[0].rank) : NULL);
    json_put_text(report, "gid", up ? inet_ntop(AF_INET6, offers[0].gid, gid, sizeof gid) : NULL);
    json_object_set_new(report, "gid_index", up ? json_integer(offers[0].gid_index) : json_null());
    report_fabric(card, report);
    json_object_set_new(report, "node", card->node < 0 ? json_null() : json_integer(card->node));
    json_put_count(report, "region_bytes", nics->region_pages * PAGE_BYTES);
    json_put_count(report, "registered_bytes", card->registered_bytes);
    json_put_count(report, "read_bytes", card->read_bytes);
    json_put_count(report, "events", card->events);
    json_put_text(report, "problem", nics->failed ? nics->failure.text : problem);
    return report;
}

json_t *nics_report(struct nics *nics)
{
    json_t *cards = json_array();
    for (uint32_t i = 0; i < nics->count; i++)
        json_array_append_new(cards, report_card(nics, &nics->cards[i]));
    return cards;
}
