/*
 * The version and the features of everything that sidecars and kvring-meta say to each other. A new
 * frame or flag needs a feature, and is sent only if the wire's agreement has it.
 */
#pragma once

#define MIN_CLUSTER_VERSION 1
#define MAX_CLUSTER_VERSION 1

#define CLUSTER_STAMPS 1U    /* a grant carries each block's tag, age and time to live */
#define CLUSTER_DRAIN 2U     /* a sidecar takes over the blocks of one that drains */
#define CLUSTER_ERASURES 4U  /* the directory lists hosts, and carries erasures to them */
#define CLUSTER_STREAMS 32U  /* a peer's bytes travel on connections of their own */
#define CLUSTER_CLAIMS 64U   /* an epoch begins only if no other host has the address */
#define CLUSTER_CHOICES 128U /* a plan names each owner of a block, for the requester to choose */
#define CLUSTER_FEATURES                                                                           \
    (CLUSTER_STAMPS | CLUSTER_DRAIN | CLUSTER_ERASURES | CLUSTER_STREAMS | CLUSTER_CLAIMS |        \
     CLUSTER_CHOICES)

/* A side offers these if its credentials allow. */
#define CLUSTER_TLS_BY_SECRET 8U
#define CLUSTER_TLS_BY_CERTIFICATE 16U
