/* The dialler's part in agreeing: it picks the pairings, and proves them. */
#include <errno.h>
#include <sys/epoll.h>

#include "base/clock.h"
#include "base/xxh3.h"
#include "sidecar/peer/verbs/agreement.h"

#define LONGEST_PROOF_NS SECOND

static agreement_step begin_round;

static void open_trials(struct agreement *agreement, struct trial trials[static MAX_PAIRS])
{
    struct pairing pairings[MAX_PAIRS];
    uint32_t count =
        choose_pairings(&agreement->past, &agreement->ours, &agreement->theirs, pairings);
    if (count == 0)
        agreement_note(agreement, "the two hosts' cards have no kind of address in common");
    for (uint32_t i = 0; i < count; i++) {
        struct error why;
        struct pair *pair = pair_open(agreement->link->nics, PAIR_READS,
                                      &agreement->ours.items[pairings[i].dialler],
                                      &agreement->theirs.items[pairings[i].owner], &why);
        if (!pair) {
            agreement_note(agreement, "%s", why.text);
            continue;
        }
        trials[agreement->round_count] = (struct trial){pairings[i], pair->end};
        agreement->round[agreement->round_count++] = pair;
    }
}

static int finish(struct agreement *agreement)
{
    struct link *link = agreement->link;
    agreement_note(agreement, "there was no time left to try the cards");
    write_text(wire_begin(link->wire, FRAME_AGREED),
               link->pair_count ? "" : agreement->reason.text);
    wire_end(link->wire);
    agreement->step = NULL;
    return 0;
}

static bool start_proof(struct agreement *agreement, struct pair *pair,
                        const struct trial_answer *answer, struct pull *proof)
{
    if (answer->end.number == 0 || !agreement_connect(agreement, pair, answer->end))
        return false;
    struct read read = {
        .pull = proof,
        .target = (uintptr_t)pair->proof,
        .target_key = pair->proof_region->lkey,
        .source = answer->proof_address,
        .source_key = answer->proof_key,
        .bytes = sizeof pair->proof,
    };
    struct error why;
    if (pair_queue(pair, &read, &why) == 0 && pair_post(pair, &why) == 0)
        return true;
    agreement_note(agreement, "%s", why.text);
    return false;
}

/* -EINPROGRESS while it may still come. */
static int check_proof(const struct agreement *agreement, uint32_t i, struct error *error)
{
    struct pair *pair = agreement->round[i];
    int code = pair_advance(pair, error);
    if (code < 0)
        return code;
    if (!agreement->proofs[i].arrived && clock_now_ns() < agreement->proofs_due_ns)
        return -EINPROGRESS;
    if (!agreement->proofs[i].arrived)
        return FAIL(error, ETIMEDOUT,
                    "a read by %s from its %s got no answer by %s; check the route and the MTU",
                    pair->ours.name, pair->theirs.name, rank_name(pair->ours.rank));
    if (XXH3_64bits(pair->proof, sizeof pair->proof) != agreement->answers[i].proof_checksum)
        return FAIL(error, EBADMSG, "a read by %s from its %s gave wrong bytes", pair->ours.name,
                    pair->theirs.name);
    return 0;
}

static int watch(struct link *link, struct pair *pair, struct error *error)
{
    if (link->fd < 0)
        link->fd = epoll_create1(EPOLL_CLOEXEC);
    if (link->fd < 0 || epoll_ctl(link->fd, EPOLL_CTL_ADD, pair->channel->fd,
                                  &(struct epoll_event){EPOLLIN, {.ptr = pair}}) != 0)
        return FAIL_ERRNO(error, "cannot watch the completions of %s", pair->card->name);
    return 0;
}

static int take_proofs(struct agreement *agreement, struct error *error)
{
    struct link *link = agreement->link;
    for (uint32_t i = 0; i < agreement->round_count; i++) {
        struct pair *pair = agreement->round[i];
        struct error why;
        int code = agreement->pending >> i & 1 ? check_proof(agreement, i, &why) : -EINPROGRESS;
        if (code == -EINPROGRESS)
            continue;
        agreement->pending &= ~(1U << i);
        if (code != 0) {
            agreement_note(agreement, "%s", why.text);
            epoll_ctl(link->fd, EPOLL_CTL_DEL, pair->channel->fd, NULL);
            continue;
        }
        agreement->proved |= 1U << i;
        agreement->past.dialler_cards |= 1U << pair->ours.card;
        agreement->past.owner_cards |= 1U << pair->theirs.card;
    }
    /* The owner has nothing to say now, so this only notices that it has gone. */
    if (agreement->pending) {
        struct frame frame;
        int code = wire_receive(link->wire, &frame, 0, 0, error);
        return code ? code : FAIL(error, EPROTO, "it sent a frame of type %u too soon", frame.type);
    }
    agreement->proofs_due_ns = NEVER;
    agreement_end_round(agreement, agreement->proved);
    write_u32(wire_begin(link->wire, FRAME_PROVED), agreement->proved);
    wire_end(link->wire);
    /* A card that reaches nothing must not slow every link that has others. */
    if (agreement->proved == 0 && link->pair_count > 0)
        return finish(agreement);
    agreement->step = begin_round;
    return 0;
}

/* The reads run at once, so that silent pairs share one wait. */
static void start_proofs(struct agreement *agreement)
{
    agreement->pending = agreement->proved = 0;
    for (uint32_t i = 0; i < agreement->round_count; i++) {
        struct error why;
        agreement->proofs[i] = (struct pull){0};
        if (!start_proof(agreement, agreement->round[i], &agreement->answers[i],
                         &agreement->proofs[i]))
            continue;
        if (watch(agreement->link, agreement->round[i], &why) == 0)
            agreement->pending |= 1U << i;
        else
            agreement_note(agreement, "%s", why.text);
    }
    /* Half of what is left, so that other pairings get a turn. */
    int64_t now_ns = clock_now_ns();
    agreement->proofs_due_ns = now_ns + MIN((agreement->give_up_ns - now_ns) / 2, LONGEST_PROOF_NS);
    agreement->step = take_proofs;
}

static int take_answers(struct agreement *agreement, struct error *error)
{
    struct reader body;
    int code = wire_expect(agreement->link->wire, FRAME_READY, &body,
                           sizeof agreement->answers + REASON_BYTES, 0, error);
    if (code != 0)
        return code;
    read_bytes(&body, agreement->answers, agreement->round_count * sizeof *agreement->answers);
    const char *why = read_text(&body);
    code = wire_check_end(&body, "a list of queue pairs", error);
    for (uint32_t i = 0; code == 0 && i < agreement->round_count; i++) {
        if (agreement->answers[i].end.number == 0)
            agreement_note(agreement, "on the other host, %s", why);
        else
            code = pair_end_check(agreement->answers[i].end, error);
    }
    if (code == 0)
        start_proofs(agreement);
    return code;
}

static int begin_round(struct agreement *agreement, struct error *error)
{
    (void)error;
    struct trial trials[MAX_PAIRS];
    if (agreement->rounds++ < MAX_ROUNDS && clock_now_ns() < agreement->give_up_ns)
        open_trials(agreement, trials);
    if (agreement->round_count == 0)
        return finish(agreement);
    struct writer *out = wire_begin(agreement->link->wire, FRAME_TRY);
    write_u32(out, agreement->round_count);
    write_bytes(out, trials, agreement->round_count * sizeof *trials);
    wire_end(agreement->link->wire);
    agreement->step = take_answers;
    return 0;
}

int dialler_take_offers(struct agreement *agreement, struct error *error)
{
    int code = agreement_take_offers(agreement, error);
    if (code == 0)
        agreement->step = agreement->ours.count && agreement->theirs.count ? begin_round : NULL;
    return code;
}
