#include "meta/topology.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/net/resolver.h"

struct topology {
    pthread_mutex_t lock;
    struct known_nodes nodes;
    _Atomic uint64_t name_moves; /* when they were learned */
    struct address master;
    _Atomic uint32_t first_seed, moves;
    atomic_bool has_warned;
};

struct topology *topology_create(void)
{
    struct topology *topology = calloc(1, sizeof *topology);
    if (topology)
        pthread_mutex_init(&topology->lock, NULL);
    return topology;
}

void topology_free(struct topology *topology)
{
    free(topology);
}

static void copy(struct topology *topology, void *to, const void *from, size_t bytes)
{
    pthread_mutex_lock(&topology->lock);
    memcpy(to, from, bytes);
    pthread_mutex_unlock(&topology->lock);
}

void topology_set_nodes(struct topology *topology, const struct known_nodes *nodes)
{
    if (!topology)
        return;
    copy(topology, &topology->nodes, nodes, sizeof *nodes);
    topology->name_moves = resolver_moves();
}

void topology_get_nodes(struct topology *topology, struct known_nodes *nodes)
{
    nodes->count = 0;
    if (topology && topology->name_moves == resolver_moves())
        copy(topology, nodes, &topology->nodes, sizeof *nodes);
}

uint32_t topology_first_seed(struct topology *topology)
{
    return topology ? topology->first_seed : 0;
}

void topology_set_first_seed(struct topology *topology, uint32_t seed)
{
    if (topology)
        topology->first_seed = seed;
}

uint32_t topology_moves(struct topology *topology)
{
    return topology ? topology->moves : 0;
}

void topology_note_move(struct topology *topology)
{
    if (topology)
        topology->moves++;
}

uint32_t topology_set_master(struct topology *topology, const struct address *master)
{
    if (!topology)
        return 0;
    pthread_mutex_lock(&topology->lock);
    if (strcmp(topology->master.text, master->text) != 0)
        topology->moves++;
    uint32_t moves = topology->moves;
    topology->master = *master;
    pthread_mutex_unlock(&topology->lock);
    return moves;
}

bool topology_take_warning(struct topology *topology)
{
    return topology && !atomic_exchange(&topology->has_warned, true);
}
