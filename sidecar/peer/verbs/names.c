/* From the words of --nics to open cards. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/log.h"
#include "base/text.h"
#include "base/units.h"
#include "sidecar/peer/verbs/nics.h"

static int add_port(struct nics *nics, struct ibv_device *device, uint8_t port, struct error *error)
{
    for (uint32_t i = 0; i < nics->count; i++) {
        if (nics->cards[i].context->device == device && nics->cards[i].port == port)
            return 0;
    }
    if (nics->count == MAX_CARDS)
        return FAIL(error, E2BIG, "%s:%u is beyond the %d cards that can be used", device->name,
                    port, MAX_CARDS);
    int code = card_open(&nics->cards[nics->count], device, port, &nics->fabric, error);
    nics->count += code == 0;
    if (code == -CARD_UNSUITED)
        nics->why_unsuited = *error;
    return code;
}

/* 1 where it cannot be asked: opening that port then says why. */
static unsigned count_ports(struct ibv_device *device)
{
    struct ibv_device_attr limits;
    struct ibv_context *context = ibv_open_device(device);
    unsigned count = context && ibv_query_device(context, &limits) == 0 ? limits.phys_port_cnt : 1;
    if (context)
        ibv_close_device(context);
    return count;
}

/* Every port that can be used. Fails only if there is none. */
static int add_device(struct nics *nics, struct ibv_device *device, struct error *error)
{
    int code = FAIL(error, ENXIO, "%s has no port", device->name);
    for (unsigned port = 1, count = count_ports(device); port <= count; port++) {
        int added = add_port(nics, device, (uint8_t)port, error);
        code = code == 0 ? 0 : added;
    }
    return code;
}

static int refuse_unknown(const char *name, struct ibv_device **devices, struct error *error)
{
    const char *nearest =
        text_distance(name, "auto") < text_distance(name, "none") ? "auto" : "none";
    if (!devices[0])
        return FAIL(error, ENODEV, "this host has no RDMA card; use auto or none");
    char all[256] = "";
    for (struct ibv_device **device = devices; *device; device++) {
        if (text_distance(name, (*device)->name) < text_distance(name, nearest))
            nearest = (*device)->name;
        size_t used = strlen(all);
        snprintf(all + used, sizeof all - used, "%s%s", used ? ", " : "", (*device)->name);
    }
    return FAIL(error, ENODEV, "there is no such card; did you mean %s? This host has %s", nearest,
                all);
}

static int add_named(struct nics *nics, const char *word, struct ibv_device **devices,
                     struct error *error)
{
    struct units_text name = units_trim(word);
    if (strcasecmp(name.text, "auto") == 0 || strcasecmp(name.text, "none") == 0)
        return FAIL(error, EINVAL, "it cannot be one of a list; give it alone, or only cards");
    char *colon = strchr(name.text, ':'), *end = NULL;
    unsigned long port = colon ? strtoul(colon + 1, &end, 10) : 0;
    if (colon && (*end || port == 0 || port > UINT8_MAX))
        return FAIL(error, EINVAL, "a port is a number from 1 to 255, as in %.*s:1",
                    (int)(colon - name.text), name.text);
    if (colon)
        *colon = '\0';
    for (struct ibv_device **device = devices; *device; device++) {
        if (strcmp((*device)->name, name.text) == 0)
            return colon ? add_port(nics, *device, (uint8_t)port, error)
                         : add_device(nics, *device, error);
    }
    return refuse_unknown(name.text, devices, error);
}

static int add_listed(struct nics *nics, const struct option_list *names,
                      struct ibv_device **devices, struct error *error)
{
    for (unsigned i = 0; i < names->count; i++) {
        struct error why;
        int code = add_named(nics, names->items[i], devices, &why);
        if (code != 0)
            return FAIL(error, -code, "--nics '%s': %s", names->items[i], why.text);
    }
    return 0;
}

/* A flag may leave a management card out. One that suits no card is a mistake. */
static int add_all(struct nics *nics, struct ibv_device **devices, struct error *error)
{
    error_set(&nics->why_none, "it has no RDMA card");
    for (struct ibv_device **device = devices; *device; device++) {
        struct error why;
        if (add_device(nics, *device, &why) != 0) {
            log_info("leaving out an RDMA card: %s", why.text);
            nics->why_none = why;
        }
    }
    if (nics->count == 0 && *nics->why_unsuited.text)
        return FAIL(error, CARD_UNSUITED, "%s", nics->why_unsuited.text);
    return 0;
}

static bool is_just(const struct option_list *names, const char *word)
{
    return names->count == 1 && strcasecmp(units_trim(names->items[0]).text, word) == 0;
}

int cards_open_named(struct nics *nics, const struct option_list *names, struct error *error)
{
    if (is_just(names, "none")) {
        error_set(&nics->why_none, "it runs with --nics none");
        return 0;
    }
    /* NULL where the kernel has no RDMA at all. */
    struct ibv_device **found = ibv_get_device_list(NULL), *no_device = NULL;
    struct ibv_device **devices = found ? found : &no_device;
    int code = names->count == 0 || is_just(names, "auto")
                   ? add_all(nics, devices, error)
                   : add_listed(nics, names, devices, error);
    if (found)
        ibv_free_device_list(found);
    return code;
}
