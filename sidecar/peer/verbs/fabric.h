/* What the operator has said of the fabric, and the paths that follow from it. Pure functions. */
#pragma once

#include "base/error.h"
#include "sidecar/peer/verbs/choice.h"

#define FULL_MEMBER 0x8000U /* the top bit of a partition key */

struct nic_config;

struct fabric {
    uint8_t traffic_class, service_level;
    int gid_index;      /* ANY_GID leaves it to the card's table */
    uint16_t partition; /* without FULL_MEMBER; 0 takes the port's first key */
};

/* An error names the flag. Whether a card has what was asked for is seen when it is opened. */
int fabric_read(struct fabric *fabric, const struct nic_config *config, struct error *error);

/* `by_lid` leaves out the global header, which InfiniBand needs only on some ports. */
struct ibv_ah_attr fabric_path(const struct fabric *fabric, uint8_t port, bool by_lid,
                               const struct offer *ours, const struct offer *theirs);
