#include "meta/valkey/topology.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

struct topology {
    pthread_mutex_t lock;
    struct known_nodes nodes;
    struct sentinel_word word;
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
    if (topology)
        copy(topology, &topology->nodes, nodes, sizeof *nodes);
}

void topology_get_nodes(struct topology *topology, struct known_nodes *nodes)
{
    nodes->count = 0;
    if (topology)
        copy(topology, nodes, &topology->nodes, sizeof *nodes);
}

void topology_set_word(struct topology *topology, const struct sentinel_word *word)
{
    if (topology)
        copy(topology, &topology->word, word, sizeof *word);
}

struct sentinel_word topology_get_word(struct topology *topology)
{
    struct sentinel_word word = {0};
    if (topology)
        copy(topology, &word, &topology->word, sizeof word);
    return word;
}

bool topology_take_warning(struct topology *topology)
{
    return topology && !atomic_exchange(&topology->has_warned, true);
}
