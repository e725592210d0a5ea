/* What the dialler and the owner do alike while they agree. */
#include "sidecar/peer/verbs/agreement.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/text.h"

#define OFFERS_BYTES (sizeof(uint32_t) + sizeof(struct offers) + REASON_BYTES)

_Static_assert(sizeof(struct offer) == 116 && sizeof(struct trial) == 16 &&
                   sizeof(struct trial_answer) == 32,
               "these go on the wire as they lie");

void agreement_note(struct agreement *agreement, const char *format, ...)
{
    if (agreement->reason.text[0])
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(agreement->reason.text, sizeof agreement->reason.text, format, arguments);
    va_end(arguments);
}

void agreement_queue_offers(struct agreement *agreement)
{
    const struct nics *nics = agreement->link->nics;
    struct offers *ours = &agreement->ours;
    bool failed = nics->failed;
    struct error why = failed ? nics->failure : nics->why_none;
    for (uint32_t card = 0; !failed && card < nics->count; card++) {
        for (int n = card_offers(&nics->cards[card], ours->items + ours->count, &why); n > 0; n--)
            ours->items[ours->count++].card = card;
    }
    if (ours->count == 0) /* it goes before the other host's reason */
        error_set(&agreement->reason, "no RDMA on this host: %s", why.text);
    struct writer *out = wire_begin(agreement->link->wire, FRAME_OFFERS);
    write_u32(out, (uint32_t)clock_poll_ms(agreement->give_up_ns));
    write_u32(out, ours->count);
    write_bytes(out, ours->items, ours->count * sizeof *ours->items);
    write_text(out, ours->count ? "" : why.text);
    wire_end(agreement->link->wire);
}

static bool offer_is_sound(const struct offer *offer)
{
    return memchr(offer->name, '\0', sizeof offer->name) && text_is_printable(offer->name) &&
           offer->card < MAX_CARDS && offer->rank <= RANK_INFINIBAND && offer->lid <= UINT16_MAX &&
           offer->mtu >= IBV_MTU_256 && offer->mtu <= IBV_MTU_4096 && offer->reads_at_once > 0 &&
           offer->read_pages > 0;
}

int agreement_take_offers(struct agreement *agreement, struct error *error)
{
    struct offers *theirs = &agreement->theirs;
    struct reader body;
    int code = wire_expect(agreement->link->wire, FRAME_OFFERS, &body, OFFERS_BYTES, 0, error);
    if (code != 0)
        return code;
    int64_t their_limit_ns = clock_now_ns() + read_u32(&body) * MILLISECOND;
    agreement->give_up_ns = MIN(agreement->give_up_ns, their_limit_ns);
    if ((theirs->count = read_u32(&body)) > MAX_OFFERS)
        return FAIL(error, EPROTO, "it offered %u addresses of cards, where the most is %d",
                    theirs->count, MAX_OFFERS);
    read_bytes(&body, theirs->items, theirs->count * sizeof *theirs->items);
    const char *why = read_text(&body);
    if ((code = wire_check_end(&body, "a list of cards", error)) != 0)
        return code;
    for (uint32_t i = 0; i < theirs->count; i++) {
        if (!offer_is_sound(&theirs->items[i]))
            return FAIL(error, EPROTO, "it offered a card that cannot exist");
    }
    if (theirs->count == 0)
        agreement_note(agreement, "no RDMA on the other host: %s", why);
    return 0;
}

int pair_end_check(struct pair_end end, struct error *error)
{
    /* Queue pairs 0 and 1 manage the fabric. */
    if (end.number < 2 || (end.number | end.first_packet) >> 24)
        return FAIL(error, EPROTO, "it named queue pair %u and packet %u, which cannot be",
                    end.number, end.first_packet);
    return 0;
}

bool agreement_connect(struct agreement *agreement, struct pair *pair, struct pair_end theirs)
{
    struct error why = {"there was no time left to try the cards"};
    if (clock_now_ns() < agreement->give_up_ns && pair_connect(pair, theirs, &why) == 0)
        return true;
    agreement_note(agreement, "%s", why.text);
    return false;
}

void agreement_end_round(struct agreement *agreement, uint32_t proved)
{
    struct link *link = agreement->link;
    for (uint32_t i = 0; i < agreement->round_count; i++) {
        if (proved >> i & 1)
            link->pairs[link->pair_count++] = agreement->round[i];
        else
            pair_close(agreement->round[i]);
        agreement->round[i] = NULL;
    }
    agreement->round_count = 0;
}

static void describe(const struct agreement *agreement, struct link *link)
{
    char *note = link->note.text;
    if (link->pair_count == 0)
        link->note = agreement->reason;
    for (uint32_t i = 0; i < link->pair_count; i++) {
        const struct pair *pair = link->pairs[i];
        size_t used = strlen(note);
        snprintf(note + used, sizeof link->note.text - used, "%s%s to %s (%s)", i ? ", " : "",
                 pair->ours.name, pair->theirs.name, rank_name(pair->ours.rank));
    }
    text_make_printable(note);
}

static int send_offers(struct agreement *agreement, struct error *error)
{
    (void)error;
    agreement_queue_offers(agreement);
    agreement->step = dialler_take_offers;
    return 0;
}

int agreement_begin(struct link *link, enum connection_side side, int64_t deadline_ns,
                    struct error *error)
{
    struct agreement *agreement = link->agreement = calloc(1, sizeof *agreement);
    link->pairs = calloc((size_t)MAX_PAIRS, sizeof(struct pair *));
    if (!agreement || !link->pairs)
        return FAIL_MEMORY(error);
    int64_t now_ns = clock_now_ns();
    agreement->link = link;
    agreement->step = side == DIALLER ? send_offers : owner_take_offers;
    agreement->deadline_ns = deadline_ns;
    agreement->give_up_ns = now_ns + (deadline_ns - now_ns) / 2;
    agreement->proofs_due_ns = NEVER;
    return 0;
}

int agreement_advance(struct link *link, struct error *error)
{
    struct agreement *agreement = link->agreement;
    int code = 0;
    while (code == 0 && agreement->step)
        code = agreement->step(agreement, error);
    if (code == 0)
        code = wire_flush(link->wire, 0, error);
    if (code == -ETIMEDOUT && clock_now_ns() < agreement->deadline_ns)
        return -EINPROGRESS;
    describe(agreement, link);
    agreement_end(link);
    return code;
}

int64_t agreement_due_ns(const struct link *link)
{
    return MIN(link->agreement->deadline_ns, link->agreement->proofs_due_ns);
}

void agreement_end(struct link *link)
{
    if (link->agreement)
        agreement_end_round(link->agreement, 0);
    free(link->agreement);
    link->agreement = NULL;
}
