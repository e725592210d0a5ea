/* The owner's part in agreeing: it connects what the dialler names, and keeps what was proved. */
#include <errno.h>

#include "base/xxh3.h"
#include "sidecar/peer/verbs/agreement.h"

#define TRY_BYTES (sizeof(uint32_t) + (size_t)MAX_PAIRS * sizeof(struct trial))

/* Returns their number. */
static int read_trials(const struct agreement *agreement, struct reader *body,
                       struct trial trials[static MAX_PAIRS], struct error *error)
{
    uint32_t count = read_u32(body), room = MAX_PAIRS - agreement->link->pair_count;
    if (count > room)
        return FAIL(error, EPROTO, "it asked for %u queue pairs, where the most is %u", count,
                    room);
    read_bytes(body, trials, count * sizeof *trials);
    int code = wire_check_end(body, "a list of pairings", error);
    for (uint32_t i = 0; code == 0 && i < count; i++) {
        struct pairing pairing = trials[i].pairing;
        if (pairing.dialler >= agreement->theirs.count || pairing.owner >= agreement->ours.count ||
            agreement->theirs.items[pairing.dialler].rank !=
                agreement->ours.items[pairing.owner].rank)
            return FAIL(error, EPROTO, "it paired the addresses %u and %u, which are no pair",
                        pairing.dialler, pairing.owner);
        code = pair_end_check(trials[i].end, error);
    }
    return code ? code : (int)count;
}

static struct trial_answer answer_trial(struct agreement *agreement, const struct trial *trial)
{
    struct error why;
    struct pair *pair =
        pair_open(agreement->link->nics, PAIR_SERVES, &agreement->ours.items[trial->pairing.owner],
                  &agreement->theirs.items[trial->pairing.dialler], &why);
    if (!pair)
        agreement_note(agreement, "%s", why.text);
    if (pair && !agreement_connect(agreement, pair, trial->end)) {
        pair_close(pair);
        pair = NULL;
    }
    agreement->round[agreement->round_count++] = pair;
    if (!pair)
        return (struct trial_answer){0};
    return (struct trial_answer){
        .end = pair->end,
        .proof_address = (uintptr_t)pair->proof,
        .proof_checksum = XXH3_64bits(pair->proof, sizeof pair->proof),
        .proof_key = pair->proof_region->rkey,
    };
}

static agreement_step take_request;

static int take_proofs(struct agreement *agreement, struct error *error)
{
    struct reader body;
    int code = wire_expect(agreement->link->wire, FRAME_PROVED, &body, sizeof(uint32_t), 0, error);
    if (code != 0)
        return code;
    uint32_t proved = read_u32(&body);
    if ((code = wire_check_end(&body, "a list of proofs", error)) != 0)
        return code;
    if (proved & ~agreement->pending)
        return FAIL(error, EPROTO, "it claims to have proved a pair that was never connected");
    agreement_end_round(agreement, proved);
    agreement->step = take_request;
    return 0;
}

static int begin_round(struct agreement *agreement, struct reader *body, struct error *error)
{
    struct wire *wire = agreement->link->wire;
    struct trial trials[MAX_PAIRS];
    int count = read_trials(agreement, body, trials, error);
    if (count < 0)
        return count;
    agreement->pending = 0;
    struct writer *out = wire_begin(wire, FRAME_READY);
    for (int i = 0; i < count; i++) {
        struct trial_answer answer = answer_trial(agreement, &trials[i]);
        agreement->pending |= answer.end.number ? 1U << i : 0;
        write_bytes(out, &answer, sizeof answer);
    }
    write_text(out, agreement->reason.text);
    wire_end(wire);
    agreement->step = take_proofs;
    return 0;
}

static int take_request(struct agreement *agreement, struct error *error)
{
    struct frame frame;
    int code = wire_receive(agreement->link->wire, &frame, MAX(TRY_BYTES, REASON_BYTES), 0, error);
    if (code != 0)
        return code;
    if (frame.type == FRAME_AGREED) {
        agreement_note(agreement, "on the other host, %s", read_text(&frame.body));
        agreement->step = NULL;
        return wire_check_end(&frame.body, "a reason", error);
    }
    if (frame.type != FRAME_TRY || agreement->rounds++ == MAX_ROUNDS)
        return FAIL(error, EPROTO, "it sent a frame of type %u in place of %u", frame.type,
                    FRAME_AGREED);
    return begin_round(agreement, &frame.body, error);
}

int owner_take_offers(struct agreement *agreement, struct error *error)
{
    int code = agreement_take_offers(agreement, error);
    if (code != 0)
        return code;
    agreement_queue_offers(agreement);
    agreement->step = agreement->ours.count && agreement->theirs.count ? take_request : NULL;
    return 0;
}
