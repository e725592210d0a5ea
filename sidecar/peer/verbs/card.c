/* Opening one port, and reading its addresses. */
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/sysfs.h"
#include "sidecar/peer/verbs/nics.h"

#define MAX_ROCE_SERVICE_LEVEL 7 /* a VLAN priority; drivers drop the bit above it */

static uint32_t reads_at_once(const struct card *card)
{
    int most = MIN(card->limits.max_qp_rd_atom, card->limits.max_qp_init_rd_atom);
    return (uint32_t)MIN(most, UINT8_MAX);
}

static int prepare(struct card *card, struct ibv_device *device, struct error *error)
{
    /* iWARP connects only through its own manager, and needs targets that are remotely writable. */
    if (device->transport_type != IBV_TRANSPORT_IB)
        return FAIL(error, ENOTSUP, "%s is neither InfiniBand nor RoCE", card->name);
    if (!(card->context = ibv_open_device(device)))
        return FAIL_ERRNO(error, "cannot open %s, which needs access to /dev/infiniband/%s",
                          card->name, device->dev_name);
    if ((errno = ibv_query_device(card->context, &card->limits)) != 0 ||
        fcntl(card->context->async_fd, F_SETFL, O_NONBLOCK) != 0 ||
        !(card->domain = ibv_alloc_pd(card->context)))
        return FAIL_ERRNO(error, "cannot set up %s", card->name);
    if (card->port > card->limits.phys_port_cnt)
        return FAIL(error, ENXIO, "%s has no port %u; its last is %u", device->name, card->port,
                    card->limits.phys_port_cnt);
    if (reads_at_once(card) == 0 || card->limits.max_mr_size < PAGE_BYTES)
        return FAIL(error, ENOTSUP, "%s cannot do RDMA reads", card->name);
    struct offer offers[MAX_CARD_OFFERS];
    int count = card_offers(card, offers, error);
    if (count > 0 && offers[0].rank != RANK_INFINIBAND &&
        card->fabric.service_level > MAX_ROCE_SERVICE_LEVEL)
        return FAIL(error, CARD_UNSUITED,
                    "--nic-service-level %u is too high for %s; RoCE has levels 0 to %d",
                    card->fabric.service_level, card->name, MAX_ROCE_SERVICE_LEVEL);
    return MIN(count, 0);
}

int card_open(struct card *card, struct ibv_device *device, uint8_t port,
              const struct fabric *fabric, struct error *error)
{
    *card = (struct card){
        .port = port,
        .node = (int)sysfs_number(-1, "%s/device/numa_node", device->ibdev_path),
        .fabric = *fabric,
        .registering = PTHREAD_MUTEX_INITIALIZER,
    };
    snprintf(card->name, sizeof card->name, "%s:%u", device->name, port);
    int code = prepare(card, device, error);
    if (code != 0)
        card_close(card);
    return code;
}

void card_close(struct card *card)
{
    if (card->domain)
        ibv_dealloc_pd(card->domain);
    if (card->context)
        ibv_close_device(card->context);
    card->domain = NULL;
    card->context = NULL;
}

/* The table is the whole device's, and it must fit. */
static size_t gid_table_size(const struct card *card)
{
    size_t size = 0;
    for (unsigned number = 1; number <= card->limits.phys_port_cnt; number++) {
        struct ibv_port_attr port;
        if (ibv_query_port(card->context, (uint8_t)number, &port) == 0)
            size += (size_t)port.gid_tbl_len;
    }
    return MAX(size, 1);
}

static int read_gids(const struct card *card, struct ibv_gid_entry gids[static MAX_CARD_OFFERS],
                     struct error *error)
{
    size_t size = gid_table_size(card);
    struct ibv_gid_entry *table = calloc(size, sizeof *table);
    if (!table)
        return FAIL_MEMORY(error);
    ssize_t filled = ibv_query_gid_table(card->context, table, size, 0);
    size_t entries = (size_t)MAX(filled, 0);
    int index = card->fabric.gid_index;
    bool has_any = choose_gids(table, entries, card->port, ANY_GID, gids) > 0;
    uint32_t best = has_any ? gids[0].gid_index : 0;
    uint32_t count = choose_gids(table, entries, card->port, index, gids);
    free(table);
    if (filled < 0) {
        errno = (int)-filled;
        return FAIL_ERRNO(error, "cannot read the GID table of %s", card->name);
    }
    if (!has_any)
        return FAIL(error, EADDRNOTAVAIL, "%s has no GID; give its interface an IP address",
                    card->name);
    if (count == 0)
        return FAIL(error, CARD_UNSUITED,
                    "--nic-gid-index %d names no GID of %s; its best is at %u, and `ibv_devinfo "
                    "-v` lists them all",
                    index, card->name, best);
    return (int)count;
}

/* As a full member if the port is one, since two limited members cannot talk to each other. */
int card_partition(const struct card *card, uint16_t *key, struct error *error)
{
    uint16_t partition = card->fabric.partition;
    if (partition == 0) {
        __be16 first;
        *key = ibv_query_pkey(card->context, card->port, 0, &first) == 0 ? be16toh(first) : 0;
        return 0;
    }
    const uint16_t keys[] = {(uint16_t)(partition | FULL_MEMBER), partition};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        int index = ibv_get_pkey_index(card->context, card->port, htobe16(*key = keys[i]));
        if (index >= 0)
            return index;
    }
    return FAIL(error, CARD_UNSUITED,
                "--nic-partition-key: %s has neither 0x%04x nor 0x%04x; have the subnet manager "
                "add the port to that partition",
                card->name, keys[0], keys[1]);
}

int card_offers(const struct card *card, struct offer offers[static MAX_CARD_OFFERS],
                struct error *error)
{
    struct ibv_port_attr port;
    if ((errno = ibv_query_port(card->context, card->port, &port)) != 0)
        return FAIL_ERRNO(error, "cannot query %s", card->name);
    if (port.state != IBV_PORT_ACTIVE)
        return FAIL(error, ENETDOWN, "%s is not active (%s); check its cable and `rdma link`",
                    card->name, ibv_port_state_str(port.state));
    if (port.max_msg_sz < PAGE_BYTES)
        return FAIL(error, ENOTSUP, "%s cannot read a page at once", card->name);
    uint16_t key;
    int partition = card->fabric.partition ? card_partition(card, &key, error) : 0;
    if (partition < 0)
        return partition;
    struct ibv_gid_entry gids[MAX_CARD_OFFERS];
    int count = read_gids(card, gids, error);
    for (int i = 0; i < count; i++) {
        offers[i] = (struct offer){
            .rank = rank_gid(&gids[i]),
            .gid_index = gids[i].gid_index,
            .lid = port.lid,
            .mtu = port.active_mtu,
            .reads_at_once = reads_at_once(card),
            .read_pages = (uint32_t)MIN(port.max_msg_sz / PAGE_BYTES, MAX_READ_PAGES),
        };
        memcpy(offers[i].name, card->name, sizeof card->name);
        memcpy(offers[i].gid, gids[i].gid.raw, sizeof offers[i].gid);
    }
    return count;
}
