#include "sidecar/peer/verbs/choice.h"

#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>

uint32_t rank_gid(const struct ibv_gid_entry *entry)
{
    if (entry->gid_type == IBV_GID_TYPE_IB)
        return RANK_INFINIBAND;
    struct in6_addr address;
    memcpy(&address, entry->gid.raw, sizeof address);
    const uint8_t *ipv4 = IN6_IS_ADDR_V4MAPPED(&address) ? entry->gid.raw + 12 : NULL;
    bool local = ipv4 ? (ipv4[0] == 169 && ipv4[1] == 254) || ipv4[0] == 127
                      : IN6_IS_ADDR_LINKLOCAL(&address) || IN6_IS_ADDR_LOOPBACK(&address);
    return (entry->gid_type == IBV_GID_TYPE_ROCE_V2 ? RANK_ROCE_V2 : 0U) |
           (local ? 0U : RANK_ROUTABLE) | (ipv4 ? RANK_IPV4 : 0U);
}

const char *rank_name(uint32_t rank)
{
    if (rank == RANK_INFINIBAND)
        return "InfiniBand";
    return rank & RANK_ROCE_V2 ? "RoCE v2" : "RoCE v1";
}

uint32_t choose_gids(const struct ibv_gid_entry *table, size_t count, uint32_t port, int index,
                     struct ibv_gid_entry chosen[static MAX_CARD_OFFERS])
{
    static const union ibv_gid unset;
    const struct ibv_gid_entry *first[RANK_INFINIBAND + 1] = {NULL};
    for (const struct ibv_gid_entry *entry = table; entry < table + count; entry++) {
        if (entry->port_num == port && memcmp(entry->gid.raw, unset.raw, sizeof unset.raw) != 0 &&
            (index == ANY_GID || entry->gid_index == (uint32_t)index) && !first[rank_gid(entry)])
            first[rank_gid(entry)] = entry;
    }
    uint32_t found = 0;
    for (int rank = RANK_INFINIBAND; rank >= 0 && found < MAX_CARD_OFFERS; rank--) {
        if (first[rank])
            chosen[found++] = *first[rank];
    }
    return found;
}

/*
 * On a rail network a card reaches only its like on the other host, or reaches it by the shortest
 * way. A GID carries no netmask, so the usual ones stand in: /24 and /64.
 */
static uint32_t likeness(const struct offer *one, const struct offer *other)
{
    bool same_subnet = memcmp(one->gid, other->gid, one->rank & RANK_IPV4 ? 15 : 8) == 0;
    bool same_name = strcmp(one->name, other->name) == 0;
    uint32_t nearness = MAX_CARDS - (uint32_t)abs((int)one->card - (int)other->card);
    return one->rank << 10 | (uint32_t)same_subnet << 9 | (uint32_t)same_name << 8 | nearness;
}

static bool was_tried(const struct pairings *past, struct pairing pairing)
{
    for (uint32_t i = 0; i < past->tried_count; i++) {
        if (past->tried[i].dialler == pairing.dialler && past->tried[i].owner == pairing.owner)
            return true;
    }
    return false;
}

/* Two cards that both lack a partner come before one that would have to share. */
static bool find_best(const struct pairings *past, const struct offers *dialler,
                      const struct offers *owner, struct pairing *best)
{
    uint32_t best_score = 0;
    for (uint32_t i = 0; i < dialler->count; i++) {
        for (uint32_t j = 0; j < owner->count; j++) {
            const struct offer *ours = &dialler->items[i], *theirs = &owner->items[j];
            uint32_t lacking =
                (~past->dialler_cards >> ours->card & 1) + (~past->owner_cards >> theirs->card & 1);
            uint32_t score = lacking << 16 | likeness(ours, theirs);
            if (lacking > 0 && ours->rank == theirs->rank && score > best_score &&
                !was_tried(past, (struct pairing){i, j})) {
                best_score = score;
                *best = (struct pairing){i, j};
            }
        }
    }
    return best_score > 0;
}

uint32_t choose_pairings(struct pairings *past, const struct offers *dialler,
                         const struct offers *owner, struct pairing round[static MAX_PAIRS])
{
    struct pairings hoped = *past;
    uint32_t count = 0;
    for (; count < MAX_PAIRS && find_best(&hoped, dialler, owner, &round[count]); count++) {
        hoped.dialler_cards |= 1U << dialler->items[round[count].dialler].card;
        hoped.owner_cards |= 1U << owner->items[round[count].owner].card;
        past->tried[past->tried_count++] = round[count];
    }
    return count;
}

uint32_t choose_pair(const struct pair_load *pairs, uint32_t count, int node)
{
    uint32_t best = 0;
    for (uint32_t i = 1; i < count; i++) {
        bool near = node >= 0 && pairs[i].node == node;
        bool best_near = node >= 0 && pairs[best].node == node;
        if (near == best_near ? pairs[i].waiting_bytes < pairs[best].waiting_bytes : near)
            best = i;
    }
    return best;
}
