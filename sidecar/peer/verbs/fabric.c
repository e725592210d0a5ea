#include "sidecar/peer/verbs/fabric.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <strings.h>

#include "base/units.h"
#include "sidecar/peer/link.h"

#define HOP_LIMIT 64

/* Decimal, or hexadecimal after 0x; never octal. -1 unless it is a number up to `most`. */
static int read_number(const char *typed, int most)
{
    struct units_text word = units_trim(typed);
    char *end;
    long number = strtol(word.text, &end, strncasecmp(word.text, "0x", 2) == 0 ? 16 : 10);
    return isdigit((unsigned char)*word.text) && !*end && number <= most ? (int)number : -1;
}

int fabric_read(struct fabric *fabric, const struct nic_config *config, struct error *error)
{
    *fabric =
        (struct fabric){(uint8_t)config->traffic_class, (uint8_t)config->service_level, ANY_GID};
    if (config->gid_index && (fabric->gid_index = read_number(config->gid_index, UINT8_MAX)) < 0)
        return FAIL(error, EINVAL,
                    "--nic-gid-index '%.60s' is not a number from 0 to 255; `ibv_devinfo -v` lists "
                    "each card's entries",
                    config->gid_index);
    if (!config->partition_key)
        return 0;
    int key = read_number(config->partition_key, UINT16_MAX);
    fabric->partition = (uint16_t)((unsigned)key & ~FULL_MEMBER);
    if (key < 0 || fabric->partition == 0)
        return FAIL(error, EINVAL,
                    "--nic-partition-key '%.60s' is not a partition key; write it like 0x8001, "
                    "from 0x0001 to 0xffff and not 0x8000",
                    config->partition_key);
    return 0;
}

struct ibv_ah_attr fabric_path(const struct fabric *fabric, uint8_t port, bool by_lid,
                               const struct offer *ours, const struct offer *theirs)
{
    struct ibv_ah_attr path = {
        .dlid = (uint16_t)theirs->lid,
        .sl = fabric->service_level,
        .port_num = port,
        .is_global = !by_lid,
        .grh = {.sgid_index = (uint8_t)ours->gid_index,
                .hop_limit = HOP_LIMIT,
                .traffic_class = fabric->traffic_class},
    };
    memcpy(path.grh.dgid.raw, theirs->gid, sizeof theirs->gid);
    return path;
}
