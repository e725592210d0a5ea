/* Each card reads from itself, by the code that links two hosts. */
#include <errno.h>
#include <infiniband/verbs.h>
#include <strings.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "base/mapping.h"
#include "base/thread.h"
#include "sidecar/doctor/checks.h"
#include "sidecar/peer/peer.h"

#define TIMEOUT_NS (10 * SECOND)

struct side {
    struct nics *nics;
    struct wire wire;
    struct link *link;
};

static void *accept_link(void *argument)
{
    struct side *side = argument;
    struct error ignored; /* the dialler is told */
    link_accept(&side->link, side->nics, &side->wire, clock_now_ns() + TIMEOUT_NS, &ignored);
    return NULL;
}

static int link_to_self(struct nics *nics, struct error *error)
{
    int fds[2];
    pthread_t thread;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds) != 0)
        return FAIL_ERRNO(error, "cannot make a socket");
    struct side owner = {nics, wire_open(fds[0])}, reader = {nics, wire_open(fds[1])};
    int code = thread_start(&thread, "owner", accept_link, &owner, error);
    if (code != 0)
        return code;
    code = link_dial(&reader.link, nics, &reader.wire, clock_now_ns() + TIMEOUT_NS, error);
    pthread_join(thread, NULL);
    if (code == 0) {
        error_set(error, "%s", link_note(reader.link));
        code = strcmp(link_transport(reader.link), "rdma") == 0 ? 0 : -EIO;
    }
    link_close(reader.link);
    link_close(owner.link);
    return code;
}

static void try_card(const char *name, struct nic_config config, const struct pool *pool,
                     enum verdict if_it_fails)
{
    struct nics *nics;
    struct error error;
    config.names = (struct option_list){{name}, 1};
    int code = nics_open(&nics, &config, &error);
    if (code == 0 && (code = nics_start(nics, pool, &error)) == 0)
        code = link_to_self(nics, &error);
    if (code == 0)
        doctor_note("RDMA", VERDICT_OK, NULL, "%s reads from itself: %s", name, error.text);
    else
        doctor_note("RDMA", if_it_fails,
                    "give kvringd /dev/infiniband, unlimited memlock and the host's network, and "
                    "bring the port up; or leave the card out of --nics",
                    "%s: %s", name, error.text);
    nics_close(nics);
}

void check_cards(const struct doctor_config *config)
{
    const struct option_list *names = &config->nics.names;
    bool are_named = names->count > 0 && strcasecmp(names->items[0], "auto") != 0;
    struct ibv_device **devices = are_named ? NULL : ibv_get_device_list(NULL);
    struct pool pool;
    struct error error;
    if (are_named ? strcasecmp(names->items[0], "none") == 0 : !devices || !*devices) {
        doctor_note("RDMA", VERDICT_SKIPPED, NULL, "%s, so peers are reached by TCP",
                    are_named ? "--nics is none" : "there is no card");
        return;
    }
    if (pool_open(&pool, &(struct pool_config){.bytes = HUGE_PAGE_BYTES}, &error) != 0) {
        doctor_note("RDMA", VERDICT_FAILED, NULL, "%s", error.text);
        return;
    }
    for (unsigned i = 0; are_named && i < names->count; i++)
        try_card(names->items[i], config->nics, &pool, VERDICT_FAILED);
    for (; devices && *devices; devices++)
        try_card((*devices)->name, config->nics, &pool, VERDICT_WARNING);
}
