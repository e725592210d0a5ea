/*
 * What the connections to one Valkey or Redis have learned about its servers, kept for later
 * connections. Any thread may call it, and the location frees it. A NULL topology learns nothing.
 */
#pragma once

#include "base/net/address.h"

#define MAX_KNOWN_NODES 16

struct topology;

struct topology *topology_create(void); /* NULL without memory */
void topology_free(struct topology *topology);

/* Some of a cluster's nodes, to turn to when no seed answers. A seed's name that moves voids them.
 */
struct known_nodes {
    struct address at[MAX_KNOWN_NODES];
    uint32_t count;
};

void topology_set_nodes(struct topology *topology, const struct known_nodes *nodes);
void topology_get_nodes(struct topology *topology, struct known_nodes *nodes);

/* All connections ask the same Sentinel, so that two which disagree do not toss them to and fro. */
uint32_t topology_first_seed(struct topology *topology);
void topology_set_first_seed(struct topology *topology, uint32_t seed);

/* How often the master was found to be another server. A connection from before is stale. */
uint32_t topology_moves(struct topology *topology);
void topology_note_move(struct topology *topology);

/* Notes a move if the master was last set to another. Returns the count of moves. */
uint32_t topology_set_master(struct topology *topology, const struct address *master);

/* True for one caller only, which warns of a password in the clear. */
bool topology_take_warning(struct topology *topology);
