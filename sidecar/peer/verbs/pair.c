/* Making, connecting and ending a queue pair. */
#include "sidecar/peer/verbs/pair.h"

#include <errno.h>
#include <fcntl.h>
#include <sodium.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"

#define ACK_TIMEOUT 16 /* 4.096 us << 16 is 0.27 s, so a silent card fails a read in about 2 s */
#define RETRIES 6      /* Soft-RoCE takes 7, the most, to mean for ever */

static bool make_queues(struct pair *pair, enum pair_role role, uint16_t partition_index)
{
    struct ibv_context *context = pair->card->context;
    if (role == PAIR_READS && (!(pair->channel = ibv_create_comp_channel(context)) ||
                               fcntl(pair->channel->fd, F_SETFL, O_NONBLOCK) != 0))
        return false;
    /* As deep as the queue, since a failure completes every read, signalled or not. */
    pair->completions = ibv_create_cq(context, (int)pair->depth, NULL, pair->channel, 0);
    if (!pair->completions ||
        (pair->channel && (errno = ibv_req_notify_cq(pair->completions, 0)) != 0))
        return false;
    struct ibv_qp_init_attr wanted = {
        .qp_type = IBV_QPT_RC,
        .send_cq = pair->completions,
        .recv_cq = pair->completions,
        .cap = {.max_send_wr = pair->depth, .max_send_sge = 1, .max_recv_wr = 1, .max_recv_sge = 1},
    };
    if (!(pair->queue = ibv_create_qp(pair->card->domain, &wanted)))
        return false;
    struct ibv_qp_attr state = {
        .qp_state = IBV_QPS_INIT,
        .pkey_index = partition_index,
        .port_num = pair->card->port,
        .qp_access_flags = role == PAIR_SERVES ? IBV_ACCESS_REMOTE_READ : 0,
    };
    errno = ibv_modify_qp(pair->queue, &state,
                          IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    return errno == 0;
}

static bool register_proof(struct pair *pair, enum pair_role role)
{
    unsigned access = role == PAIR_SERVES ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_LOCAL_WRITE;
    if (role == PAIR_SERVES)
        randombytes_buf(pair->proof, sizeof pair->proof);
    pair->proof_region = ibv_reg_mr(pair->card->domain, pair->proof, sizeof pair->proof, access);
    return pair->proof_region;
}

struct pair *pair_open(struct nics *nics, enum pair_role role, const struct offer *ours,
                       const struct offer *theirs, struct error *error)
{
    struct card *card = &nics->cards[ours->card];
    uint16_t key;
    int partition_index = card->fabric.partition ? card_partition(card, &key, error) : 0;
    if (partition_index < 0)
        return NULL;
    struct pair *pair = calloc(1, sizeof *pair);
    if (pair) {
        int most = MIN(card->limits.max_qp_wr, card->limits.max_cqe);
        pair->card = card;
        pair->ours = *ours;
        pair->theirs = *theirs;
        pair->depth = role == PAIR_READS ? (uint32_t)MIN(most, QUEUE_DEPTH) : 1;
    }
    if (!pair || !make_queues(pair, role, (uint16_t)partition_index) ||
        !register_proof(pair, role)) {
        error_set_errno(error, "cannot make a queue pair on %s", card->name);
        pair_close(pair);
        return NULL;
    }
    /* Random, so that a late packet for an earlier queue pair of this number is not taken. */
    pair->end = (struct pair_end){pair->queue->qp_num, randombytes_uniform(1U << 24)};
    return pair;
}

static struct ibv_ah_attr path_of(const struct pair *pair)
{
    struct ibv_port_attr port;
    bool by_lid = pair->ours.rank == RANK_INFINIBAND &&
                  ibv_query_port(pair->card->context, pair->card->port, &port) == 0 &&
                  !(port.flags & IBV_QPF_GRH_REQUIRED);
    return fabric_path(&pair->card->fabric, pair->card->port, by_lid, &pair->ours, &pair->theirs);
}

int pair_connect(struct pair *pair, struct pair_end theirs, struct error *error)
{
    uint8_t reads = (uint8_t)MIN(pair->ours.reads_at_once, pair->theirs.reads_at_once);
    struct ibv_qp_attr receiving = {
        .qp_state = IBV_QPS_RTR,
        .ah_attr = path_of(pair),
        .path_mtu = MIN(pair->ours.mtu, pair->theirs.mtu),
        .dest_qp_num = theirs.number,
        .rq_psn = theirs.first_packet,
        .max_dest_rd_atomic = reads,
    };
    struct ibv_qp_attr sending = {
        .qp_state = IBV_QPS_RTS,
        .sq_psn = pair->end.first_packet,
        .timeout = ACK_TIMEOUT,
        .retry_cnt = RETRIES,
        .max_rd_atomic = reads,
    };
    errno = ibv_modify_qp(pair->queue, &receiving,
                          IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                              IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    if (errno == 0)
        errno = ibv_modify_qp(pair->queue, &sending,
                              IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                  IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
    if (errno != 0)
        return FAIL_ERRNO(error, "%s finds no way to %s by %s", pair->ours.name, pair->theirs.name,
                          rank_name(pair->ours.rank));
    return 0;
}

/*
 * The error state flushes the reads, and destroying waits until the card has let go of them. No
 * deadline can stand in for that. EIO means that the kernel has already taken the card away.
 */
static void destroy_queue(struct pair *pair)
{
    ibv_modify_qp(pair->queue, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
    for (bool said = false; (errno = ibv_destroy_qp(pair->queue)) != 0 && errno != EIO;
         said = true) {
        if (!said)
            log_error("cannot destroy a queue pair on %s: %m; its pages are held until that works",
                      pair->card->name);
        clock_sleep(100 * MILLISECOND);
    }
}

void pair_close(struct pair *pair)
{
    if (!pair)
        return;
    if (pair->queue)
        destroy_queue(pair);
    if (pair->proof_region)
        ibv_dereg_mr(pair->proof_region);
    if (pair->completions)
        ibv_destroy_cq(pair->completions);
    if (pair->channel)
        ibv_destroy_comp_channel(pair->channel);
    free(pair->reads);
    free(pair);
}
