#include "tests/unit/link_rig.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include "base/fd.h"
#include "base/json.h"
#include "base/net/address.h"

struct rig_cards rig_cards = {"none", "none", "none", "tcp"};

/* ---- Hosts ---- */

void host_open_pool(struct host *host, uint32_t pages, uint64_t seed)
{
    struct error error;
    ck_assert_ok(
        pool_open(&host->pool, &(struct pool_config){.bytes = pages * PAGE_BYTES}, &error));
    uint64_t *words = (uint64_t *)host->pool.pages;
    for (uint64_t i = 0, first = mix64(seed); i < pages * PAGE_BYTES / sizeof *words; i++)
        words[i] = first + i * UINT64_C(0x9e3779b97f4a7c15);
}

int host_open_nics(struct host *host, const char *names, uint64_t region_bytes, struct error *error)
{
    struct nic_config config = {.region_bytes = region_bytes};
    char words[256], *rest = words;
    text_copy(words, sizeof words, names);
    while (rest)
        config.names.items[config.names.count++] = strsep(&rest, ",");
    return nics_open(&host->nics, &config, error);
}

void host_start(struct host *host, const char *names, uint64_t region_bytes, uint64_t seed)
{
    struct error error;
    host_open_pool(host, RIG_PAGES, seed);
    ck_assert_ok(host_open_nics(host, names, region_bytes, &error));
    ck_assert_ok(nics_start(host->nics, &host->pool, &error));
}

void host_close(struct host *host)
{
    nics_close(host->nics);
    pool_close(&host->pool);
}

uint64_t host_count(struct host *host, size_t card, const char *name)
{
    json_t *report = nics_report(host->nics);
    json_t *field = json_object_get(json_array_get(report, card), name);
    ck_assert(json_is_integer(field));
    uint64_t count = (uint64_t)json_integer_value(field);
    json_decref(report);
    return count;
}

/* ---- Connections ---- */

void rig_sockets(int fds[static 2])
{
    struct error error;
    int listener = address_listen(&(struct address_parts){"127.0.0.1", 0}, &error);
    ck_assert_msg(listener >= 0, "%s", error.text);
    struct address_parts bound = address_of_socket(listener, OUR_END);
    fds[0] = address_connect(address_join(&bound).text, SOON, &error);
    ck_assert_msg(fds[0] >= 0, "%s", error.text);
    ck_assert_int_eq(poll(&(struct pollfd){listener, POLLIN}, 1, 20000), 1);
    fds[1] = accept4(listener, NULL, NULL, SOCK_NONBLOCK);
    ck_assert_int_ge(fds[1], 0);
    close(listener);
}

/* One direction of a connection that is damaged. */
struct relay {
    int from, to;
    struct damage damage;
    pthread_t thread;
};

static bool relay_frame(struct relay *relay)
{
    static const size_t max_bytes = 2 * MIB;
    uint32_t header[2];
    if (recv(relay->from, header, sizeof header, MSG_WAITALL) != sizeof header)
        return false;
    char *body = calloc(1, max_bytes);
    size_t bytes = (size_t)recv(relay->from, body, header[1], MSG_WAITALL);
    if (header[0] == FRAME_BYTES) {
        size_t more = *(uint64_t *)body * PAGE_BYTES + sizeof(uint64_t);
        ck_assert_uint_le(bytes + more, max_bytes);
        bytes += (size_t)recv(relay->from, body + bytes, more, MSG_WAITALL);
    }
    struct damage *damage = &relay->damage;
    if (header[0] == damage->type && damage->times > 0) {
        uint32_t word;
        memcpy(&word, body + damage->offset, sizeof word);
        word = damage->set ? damage->value : word ^ damage->flip;
        memcpy(body + damage->offset, &word, sizeof word);
        damage->times--;
    }
    bool sent = send(relay->to, header, sizeof header, MSG_NOSIGNAL | MSG_MORE) > 0 &&
                send(relay->to, body, bytes, MSG_NOSIGNAL) > 0;
    free(body);
    return sent;
}

static void *run_relay(void *argument)
{
    struct relay *relay = argument;
    while (relay_frame(relay))
        continue;
    shutdown(relay->to, SHUT_WR);
    return NULL;
}

/* Takes the owner's end of a connection, and returns another in its place. */
static int insert_relays(struct connection *connection, int towards_requester)
{
    int fds[2];
    rig_sockets(fds);
    fcntl(towards_requester, F_SETFL, 0);
    fcntl(fds[0], F_SETFL, 0);
    struct relay *relays = connection->relays = calloc(2, sizeof *relays);
    relays[0] = (struct relay){fds[0], towards_requester};
    relays[1] = (struct relay){towards_requester, fds[0]};
    relays[connection->damage.to_owner].damage = connection->damage;
    for (int i = 0; i < 2; i++)
        ck_assert_int_eq(pthread_create(&relays[i].thread, NULL, run_relay, &relays[i]), 0);
    return fds[1];
}

static void *accept_link(void *argument)
{
    struct connection *connection = argument;
    struct side *side = &connection->owner;
    int64_t timeout_ns = connection->owner_timeout_ns;
    side->code = link_accept(&side->link, side->host->nics, &side->wire,
                             timeout_ns ? clock_now_ns() + timeout_ns : SOON, &side->error);
    if (side->code != 0)
        wire_close(&side->wire, side->error.text);
    return NULL;
}

void connection_try(struct connection *connection, struct host *owner, struct host *requester)
{
    int fds[2];
    rig_sockets(fds);
    if (connection->damage.times > 0)
        fds[1] = insert_relays(connection, fds[1]);
    connection->requester = (struct side){requester, wire_open(fds[0])};
    connection->owner = (struct side){owner, wire_open(fds[1])};
    pthread_t thread;
    ck_assert_int_eq(pthread_create(&thread, NULL, accept_link, connection), 0);
    struct side *side = &connection->requester;
    side->code = link_dial(&side->link, requester->nics, &side->wire, SOON, &side->error);
    if (side->code != 0)
        wire_close(&side->wire, side->error.text);
    pthread_join(thread, NULL);
}

void connection_open(struct connection *connection, struct host *owner, struct host *requester,
                     const char *transport)
{
    connection_try(connection, owner, requester);
    const struct side *sides[] = {&connection->requester, &connection->owner};
    for (size_t i = 0; i < COUNT_OF(sides); i++) {
        ck_assert_msg(sides[i]->code == 0, "%s", sides[i]->error.text);
        ck_assert_msg(strcmp(link_transport(sides[i]->link), transport) == 0, "it is not %s: %s",
                      transport, link_note(sides[i]->link));
    }
}

void connection_close(struct connection *connection)
{
    link_close(connection->requester.link);
    link_close(connection->owner.link);
    wire_close(&connection->requester.wire, NULL);
    wire_close(&connection->owner.wire, NULL);
    for (int i = 0; connection->relays && i < 2; i++)
        pthread_join(connection->relays[i].thread, NULL);
    for (int i = 0; connection->relays && i < 2; i++)
        close(connection->relays[i].from);
    free(connection->relays);
}

/* ---- Transfers ---- */

static struct extent *cut(uint32_t page, uint32_t pages, uint32_t longest, uint64_t *seed,
                          uint32_t *count)
{
    struct extent *extents = calloc(pages + 1, sizeof *extents);
    *count = 0;
    for (uint32_t end = page + pages; page < end;) {
        uint32_t length = 1 + random_below(seed, longest), other = random_below(seed, *count + 1);
        length = MIN(MIN(length, end - page), SLAB_PAGES - page % SLAB_PAGES);
        extents[(*count)++] = extents[other];
        extents[other] = (struct extent){page, length};
        page += length;
    }
    return extents;
}

struct transfer_case transfer_cut(uint32_t from_page, uint32_t to_page, uint32_t pages,
                                  uint32_t longest, uint64_t *seed)
{
    struct transfer_case transfer = {0};
    transfer.from = cut(from_page, pages, longest, seed, &transfer.from_count);
    transfer.pull.extents = transfer.to =
        cut(to_page, pages, longest, seed, &transfer.pull.extent_count);
    return transfer;
}

void transfer_assert_arrived(const struct transfer_case *transfer,
                             const struct connection *connection)
{
    ck_assert(transfer->pull.arrived);
    const struct extent *from = transfer->from;
    uint32_t done = 0;
    for (const struct extent *to = transfer->to; to < transfer->to + transfer->pull.extent_count;
         to++) {
        for (uint32_t page = to->page; page < to->page + to->count; page++) {
            if (memcmp(connection->requester.host->pool.pages + page * PAGE_BYTES,
                       connection->owner.host->pool.pages + (from->page + done) * PAGE_BYTES,
                       PAGE_BYTES) != 0)
                ck_abort_msg("page %u is not the owner's page %u", page, from->page + done);
            if (++done == from->count) {
                from++;
                done = 0;
            }
        }
    }
}

void transfer_case_free(struct transfer_case *transfer)
{
    free(transfer->from);
    free(transfer->to);
}

int pull_finish(struct link *link, const struct pull *pull, struct error *error)
{
    int code;
    while ((code = link_advance(link, error)) >= 0 && !pull->arrived) {
        if (poll(&(struct pollfd){link_fd(link), POLLIN}, 1, 30000) != 1)
            return FAIL(error, ETIMEDOUT, "link_fd() never became readable");
    }
    return MIN(code, 0);
}

struct sending {
    struct side *side;
    const struct transfer_case *transfers;
    uint32_t count;
};

static void *send_all(void *argument)
{
    struct sending *sending = argument;
    struct side *side = sending->side;
    for (uint32_t i = 0; side->code == 0 && i < sending->count; i++)
        side->code = link_send(side->link, sending->transfers[i].from,
                               sending->transfers[i].from_count, SOON, &side->error);
    if (side->code != 0)
        wire_close(&side->wire, side->error.text);
    return NULL;
}

int transfers_move(struct connection *connection, struct transfer_case *transfers, uint32_t count)
{
    pthread_t thread;
    struct sending sending = {&connection->owner, transfers, count};
    ck_assert_int_eq(pthread_create(&thread, NULL, send_all, &sending), 0);
    struct side *side = &connection->requester;
    for (uint32_t i = 0; side->code == 0 && i < count; i++)
        side->code = link_pull(side->link, &transfers[i].pull, SOON, &side->error);
    for (uint32_t i = 0; side->code == 0 && i < count; i++)
        side->code = pull_finish(side->link, &transfers[i].pull, &side->error);
    pthread_join(thread, NULL);
    return side->code;
}

void connection_assert_works(struct connection *connection, uint32_t page, uint32_t pages)
{
    struct transfer_case transfer = transfer_cut(page, page, pages, 100, &(uint64_t){page});
    ck_assert_msg(transfers_move(connection, &transfer, 1) == 0, "%s",
                  connection->requester.error.text);
    transfer_assert_arrived(&transfer, connection);
    transfer_case_free(&transfer);
}
