/*
 * What the connections to one location have learned about its servers, kept for later connections.
 * Any thread may call it, and the location frees it. A NULL topology learns nothing.
 */
#pragma once

#include "base/net/address.h"

#define MAX_KNOWN_NODES 16

struct topology;

struct topology *topology_create(void); /* NULL without memory */
void topology_free(struct topology *topology);

/* Some of a cluster's nodes, to turn to when no seed answers. */
struct known_nodes {
    struct address at[MAX_KNOWN_NODES];
    uint32_t count;
};

void topology_set_nodes(struct topology *topology, const struct known_nodes *nodes);
void topology_get_nodes(struct topology *topology, struct known_nodes *nodes);

/* All connections go by one Sentinel, so that two which disagree do not toss them to and fro. */
struct sentinel_word {
    uint32_t seed;         /* the Sentinel to ask first */
    struct address master; /* the last that was named, or empty */
};

void topology_set_word(struct topology *topology, const struct sentinel_word *word);
struct sentinel_word topology_get_word(struct topology *topology);

/* True for one caller only, which warns of a password in the clear. */
bool topology_take_warning(struct topology *topology);
