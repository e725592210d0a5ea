/* Finding and dialling the receivers of a drain, and taking turns with them. */
#include "sidecar/peer/handover.h"

#include <errno.h>
#include <sodium.h>
#include <stdlib.h>

#include "base/json.h"
#include "sidecar/peer/handover_state.h"

#define LISTING_NS (5 * SECOND)
#define LONGEST_DIAL_NS (4 * SECOND)

/* ---- Receivers ---- */

static void choose_hosts(struct handover *handover)
{
    for (uint32_t i = 0; i < handover->host_count && i < MAX_RECEIVERS; i++) {
        struct directory_host *hosts = handover->hosts;
        uint32_t other = handover->host_count > MAX_RECEIVERS
                             ? i + randombytes_uniform(handover->host_count - i)
                             : i;
        struct directory_host chosen = hosts[other];
        hosts[other] = hosts[i];
        hosts[i] = chosen;
        handover->receivers[handover->count++].address = chosen.address;
    }
}

static int find_receivers(struct handover *handover, const char *const *addresses, uint32_t count,
                          struct error *error)
{
    for (; handover->count < MIN(count, MAX_RECEIVERS); handover->count++) {
        struct address_parts parts;
        if (address_split(addresses[handover->count], &parts, error) != 0)
            return FAIL(error, EINVAL, "--to is ssd, peers or HOST:PORT,...; %s", error->text);
        handover->receivers[handover->count].address = address_join(&parts);
    }
    int code = cluster_list_hosts(handover->cluster, &handover->hosts, &handover->host_count,
                                  clock_now_ns() + LISTING_NS, error);
    if (code == -EOPNOTSUPP)
        return count ? 0 : FAIL(error, EOPNOTSUPP, "%s; or use --to HOST:PORT,...", error->text);
    if (code == 0 && handover->host_count == 0)
        return FAIL(error, ENOENT, "the directory lists no other host that could take the blocks");
    if (count == 0)
        choose_hosts(handover);
    return code;
}

int handover_open(struct handover **opened, struct cluster *cluster, const char *const *addresses,
                  uint32_t count, struct error *error)
{
    *opened = NULL;
    if (!cluster || !cluster->config.listen)
        return FAIL(error, EINVAL, "peers cannot fetch from this sidecar, as it has no %s",
                    cluster ? "--listen" : "--meta");
    struct handover *handover = calloc(1, sizeof *handover);
    if (!handover)
        return FAIL_MEMORY(error);
    handover->cluster = cluster;
    cluster->is_draining = true;
    int code = find_receivers(handover, addresses, count, error);
    if (code == 0)
        *opened = handover;
    else
        handover_close(handover);
    return code;
}

void handover_close(struct handover *handover)
{
    if (!handover)
        return;
    for (uint32_t r = 0; r < handover->dialled; r++)
        wire_close(&handover->receivers[r].wire, NULL);
    handover->cluster->is_draining = false;
    free(handover->hosts);
    free(handover->placements);
    free(handover->space_refusers);
    free(handover);
}

static bool is_listed(const struct handover *handover, const struct address *address)
{
    for (uint32_t i = 0; i < handover->host_count; i++) {
        if (strcmp(handover->hosts[i].address.text, address->text) == 0)
            return true;
    }
    return handover->host_count == 0; /* a directory of release 0.1 cannot say */
}

static int dial(struct handover *handover, struct receiver *receiver, struct error *error)
{
    struct cluster *cluster = handover->cluster;
    struct wire *wire = &receiver->wire;
    int64_t deadline_ns = clock_now_ns() + LONGEST_DIAL_NS;
    int code = handshake_dial(wire, receiver->address.text, SERVICE_PEER, &cluster->credentials,
                              deadline_ns, error);
    if (code != 0)
        return code;
    if (!(wire->agreement.features & CLUSTER_DRAIN))
        return FAIL(error, EOPNOTSUPP, "its release cannot take part in a drain; upgrade it");
    struct address name = membership_address(cluster->membership);
    struct reader body;
    protocol_write_drain(wire, &name);
    if ((code = wire_expect(wire, FRAME_DRAIN, &body, ADDRESS_BYTES, deadline_ns, error)) != 0 ||
        (code = protocol_read_drain(&body, &name, error)) != 0)
        return code;
    if (!is_listed(handover, &name))
        return FAIL(error, ENOENT, "this host's directory does not list it; compare their --meta");
    for (uint32_t r = 0; r < handover->dialled; r++) {
        if (handover->usable & bit_of(r) &&
            strcmp(handover->receivers[r].address.text, name.text) == 0)
            return FAIL(error, EEXIST, "it was named twice");
    }
    receiver->address = name;
    return 0;
}

/* What it has taken may be lost with it. */
static void give_up_on(struct handover *handover, uint32_t r, const struct error *error)
{
    struct receiver *receiver = &handover->receivers[r];
    wire_close(&receiver->wire, NULL);
    receiver->problem = *error;
    receiver->list_count = 0;
    receiver->moved_blocks = receiver->held_blocks = 0;
    handover->usable &= ~bit_of(r);
    for (uint32_t at = 0; at < handover->inventory->count; at++) {
        enum item_state state = handover->inventory->items[at].state;
        if ((state == ITEM_UNDER_WAY || state == ITEM_MOVED || state == ITEM_PRESENT) &&
            handover->placements[at].receiver == r)
            set_pending(handover, at);
    }
}

/* ---- The whole ---- */

static void listen_to_all(struct handover *handover, int64_t wake_ns)
{
    struct pollfd watches[MAX_RECEIVERS];
    bool has_news = false;
    for (uint32_t r = 0; r < handover->count; r++) {
        struct receiver *receiver = &handover->receivers[r];
        struct error error;
        int code = handover->usable & bit_of(r) ? handover_take_frames(handover, r, &error) : 0;
        if (code < 0)
            give_up_on(handover, r, &error);
        has_news |= code != 0;
        watches[r] = (struct pollfd){receiver->wire.fd, wire_poll_events(&receiver->wire)};
        if (receiver->resume_ns > clock_now_ns())
            wake_ns = MIN(wake_ns, receiver->resume_ns);
    }
    if (!has_news)
        poll(watches, handover->count, clock_poll_ms(wake_ns));
}

static void dial_next(struct handover *handover)
{
    struct receiver *receiver = &handover->receivers[handover->dialled];
    struct error error;
    int code = dial(handover, receiver, &error);
    if (code == 0 && (!handover->placements || !handover->space_refusers))
        code = FAIL_MEMORY(&error);
    if (code == 0) {
        handover->usable |= bit_of(handover->dialled);
    } else {
        wire_close(&receiver->wire, NULL);
        receiver->problem = error;
    }
    handover->dialled++;
}

bool handover_advance(struct handover *handover, struct inventory *inventory, int64_t wake_ns)
{
    if (!handover->inventory) {
        handover->inventory = inventory;
        handover->placements = calloc(inventory->count + 1, sizeof *handover->placements);
        handover->space_refusers = calloc(inventory->space_count + 1, sizeof(uint64_t));
    }
    if (handover->dialled < handover->count) {
        dial_next(handover);
        return true;
    }
    if (!handover->placements || !handover->space_refusers) {
        for (uint32_t at = 0; at < inventory->count; at++)
            inventory_set_state(inventory, at, ITEM_FAILED);
        return false;
    }
    bool is_showing = false;
    for (uint32_t r = 0; r < handover->count; r++)
        is_showing |= handover->usable & bit_of(r) && handover_show_items(handover, r);
    if (!is_showing)
        handover_give_items(handover);
    if (handover->next == inventory->count && inventory->blocks[ITEM_UNDER_WAY] == 0 &&
        !handover_ask_to_finish(handover))
        return false;
    listen_to_all(handover, wake_ns);
    return true;
}

json_t *handover_report(const struct handover *handover)
{
    json_t *peers = json_array();
    for (uint32_t r = 0; r < handover->count; r++) {
        const struct receiver *receiver = &handover->receivers[r];
        json_t *peer = json_object();
        json_put_text(peer, "address", receiver->address.text);
        json_put_count(peer, "moved_blocks", receiver->moved_blocks);
        json_put_count(peer, "present_blocks", receiver->held_blocks);
        json_put_text(peer, "problem", *receiver->problem.text ? receiver->problem.text : NULL);
        json_array_append_new(peers, peer);
    }
    return peers;
}
