/*
 * Serving one peer, on its connection's thread. Its asks go to the store a few at a time, so that
 * what it can pin or stage is bounded, and the next is read from the SSD while the last is sent.
 */
#include <errno.h>
#include <stdlib.h>

#include "base/text.h"
#include "sidecar/peer/parts.h"

#define LONGEST_PATIENCE_NS (5 * SECOND)
#define MAX_UNSENT_BYTES MIB

struct lending {
    struct loan loan;
    struct letter letter;
    struct store *store;
    struct borrower *borrower;
    TAILQ_ENTRY(lending) link;
    struct pin pin;
    int64_t expires_ns;
};

TAILQ_HEAD(lending_list, lending);

struct borrower {
    struct inbox inbox;
    struct contact contact;
    struct cluster *cluster;
    struct wire *wire;
    struct link *link;
    struct letter last_letter;
    struct lending_list queued, ready, granted; /* and those that are with the store */
    uint32_t open_count;                        /* all of them */
    uint32_t lent_count;                        /* all but the queued */
    uint64_t lent_pages;
};

static void free_lending(struct lending *lending)
{
    for (uint32_t g = 0; g < MAX_GROUPS; g++)
        free(lending->loan.segments[g]);
    free(lending);
}

/* ---- On the control thread ---- */

static void deliver_ask(struct letter *letter)
{
    struct lending *lending = CONTAINER_OF(letter, struct lending, letter);
    store_lend(lending->store, &lending->loan);
}

static void deliver_ready(struct letter *letter);

void lender_lent(struct remote *remote, struct loan *loan)
{
    (void)remote;
    struct lending *lending = CONTAINER_OF(loan, struct lending, loan);
    inbox_post(&lending->borrower->inbox, &lending->letter, deliver_ready);
}

static void deliver_end(struct letter *letter)
{
    struct lending *lending = CONTAINER_OF(letter, struct lending, letter);
    store_end_loan(lending->store, &lending->loan);
}

void lender_settled(struct remote *remote, struct loan *loan)
{
    (void)remote;
    free_lending(CONTAINER_OF(loan, struct lending, loan));
}

/* Here, because only the control thread knows when it has done posting to the inbox. */
static void deliver_farewell(struct letter *letter)
{
    struct borrower *borrower = CONTAINER_OF(letter, struct borrower, last_letter);
    inbox_close(&borrower->inbox);
    free(borrower);
}

/* ---- Loans ---- */

static void deliver_ready(struct letter *letter)
{
    struct lending *lending = CONTAINER_OF(letter, struct lending, letter);
    TAILQ_INSERT_TAIL(&lending->borrower->ready, lending, link);
}

/* Half of the staging room at most, so that a silent peer cannot keep the SSD from the others. */
static void submit_queued(struct borrower *borrower)
{
    uint64_t max_pages = store_staging_bytes(borrower->cluster->store) / 2 / PAGE_BYTES;
    for (struct lending *lending; (lending = TAILQ_FIRST(&borrower->queued));) {
        uint64_t pages = lending->loan.parcel.pages;
        if (borrower->lent_count >= 2 && borrower->lent_pages + pages > max_pages)
            return;
        TAILQ_REMOVE(&borrower->queued, lending, link);
        borrower->lent_count++;
        borrower->lent_pages += pages;
        inbox_post(borrower->cluster->store_inbox, &lending->letter, deliver_ask);
    }
}

static void end(struct borrower *borrower, struct lending_list *list, struct lending *lending)
{
    TAILQ_REMOVE(list, lending, link);
    borrower->open_count--;
    borrower->lent_count--;
    borrower->lent_pages -= lending->loan.parcel.pages;
    inbox_post(borrower->cluster->store_inbox, &lending->letter, deliver_end);
}

static int grant(struct borrower *borrower, struct lending *lending, struct error *error)
{
    struct cluster *cluster = borrower->cluster;
    const struct parcel *parcel = &lending->loan.parcel;
    lending->pin.boot_id = cluster->boot_id;
    lending->pin.number = ++cluster->last_pin;
    protocol_write_grant(borrower->wire, lending->pin, parcel);
    borrower->contact.counters.missing_blocks += parcel->count - parcel->delivered;
    if (parcel->delivered == 0) {
        end(borrower, &borrower->ready, lending);
        return 0;
    }
    TAILQ_REMOVE(&borrower->ready, lending, link);
    TAILQ_INSERT_TAIL(&borrower->granted, lending, link);
    lending->expires_ns =
        clock_now_ns() + protocol_allowance_ns(cluster->config.pin_timeout_ns, parcel->pages);
    const struct transfer_block *last = &parcel->transfer.blocks[parcel->delivered - 1];
    return link_lend(borrower->link, parcel->transfer.extents,
                     last->first_extent + last->extent_count, lending->expires_ns, error);
}

/* The peer may still be reading. It learns from the confirmation that its bytes are worthless. */
static int64_t expire_pins(struct borrower *borrower)
{
    int64_t now_ns = clock_now_ns();
    int64_t next_ns = NEVER;
    for (struct lending *lending = TAILQ_FIRST(&borrower->granted), *next; lending;
         lending = next) {
        next = TAILQ_NEXT(lending, link);
        if (now_ns < lending->expires_ns) {
            next_ns = MIN(next_ns, lending->expires_ns);
        } else {
            borrower->contact.counters.lost_pins++;
            end(borrower, &borrower->granted, lending);
        }
    }
    return next_ns;
}

/* ---- Frames ---- */

static int take_ask(struct borrower *borrower, struct reader *body, struct error *error)
{
    if (borrower->open_count == MAX_OPEN_ASKS)
        return FAIL(error, EPROTO, "it has more than %d asks open", MAX_OPEN_ASKS);
    struct lending *lending = calloc(1, sizeof *lending);
    if (!lending)
        return FAIL_MEMORY(error);
    int64_t patience_ns;
    int code = protocol_read_ask(body, &lending->pin.ask, &lending->loan, &patience_ns, error);
    if (code != 0) {
        free_lending(lending);
        return code;
    }
    lending->store = borrower->cluster->store;
    lending->borrower = borrower;
    lending->loan.parcel.deadline_ns = clock_now_ns() + MIN(patience_ns, LONGEST_PATIENCE_NS);
    TAILQ_INSERT_TAIL(&borrower->queued, lending, link);
    borrower->open_count++;
    return 0;
}

static int take_release(struct borrower *borrower, struct reader *body, struct error *error)
{
    struct pin pin;
    struct lending *lending;
    read_bytes(body, &pin, sizeof pin);
    TAILQ_FOREACH (lending, &borrower->granted, link) {
        if (memcmp(&lending->pin, &pin, sizeof pin) == 0)
            break;
    }
    struct writer *confirmation = wire_begin(borrower->wire, FRAME_CONFIRM);
    write_bytes(confirmation, &pin, sizeof pin);
    write_u32(confirmation, lending != NULL);
    wire_end(borrower->wire);
    if (lending) {
        contact_count(&borrower->contact, &lending->loan.parcel);
        end(borrower, &borrower->granted, lending);
    }
    return wire_check_end(body, "a release", error);
}

/* Until there is none to be had, or for one window's worth. Returns 1 if there may be more. */
static int take_frames(struct borrower *borrower, struct error *error)
{
    for (unsigned i = 0; i < 2 * MAX_OPEN_ASKS; i++) {
        struct frame frame;
        int code = wire_receive(borrower->wire, &frame, MAX_PEER_FRAME_BYTES, 0, error);
        if (code != 0)
            return code == -ETIMEDOUT ? 0 : code;
        if (frame.type == FRAME_ASK)
            code = take_ask(borrower, &frame.body, error);
        else if (frame.type == FRAME_RELEASE)
            code = take_release(borrower, &frame.body, error);
        else
            code = FAIL(error, EPROTO, "it sent a frame of the unknown type %u", frame.type);
        if (code != 0)
            return code;
    }
    return 1;
}

/* One grant between two looks at the wire, so that confirmations do not wait behind many. */
static int take_turn(struct borrower *borrower, struct error *error)
{
    int more = take_frames(borrower, error);
    if (more < 0)
        return more;
    if (borrower->wire->out.bytes > MAX_UNSENT_BYTES)
        return FAIL(error, EPROTO, "it does not read what it is sent");
    int64_t wake_ns = expire_pins(borrower);
    submit_queued(borrower);
    inbox_deliver(&borrower->inbox);
    if (!TAILQ_EMPTY(&borrower->ready))
        return grant(borrower, TAILQ_FIRST(&borrower->ready), error);
    struct pollfd watch = {.fd = borrower->wire->fd, .events = wire_poll_events(borrower->wire)};
    inbox_wait(&borrower->inbox, &watch, 1, more ? 0 : wake_ns);
    return 0;
}

static void end_all(struct borrower *borrower)
{
    for (struct lending *lending = TAILQ_FIRST(&borrower->queued), *next; lending; lending = next) {
        next = TAILQ_NEXT(lending, link);
        free_lending(lending);
    }
    while (!TAILQ_EMPTY(&borrower->granted))
        end(borrower, &borrower->granted, TAILQ_FIRST(&borrower->granted));
    while (borrower->lent_count > 0) {
        if (TAILQ_EMPTY(&borrower->ready))
            inbox_wait(&borrower->inbox, NULL, 0, NEVER);
        inbox_deliver(&borrower->inbox);
        while (!TAILQ_EMPTY(&borrower->ready))
            end(borrower, &borrower->ready, TAILQ_FIRST(&borrower->ready));
    }
}

static int serve(struct borrower *borrower, struct error *error)
{
    struct cluster *cluster = borrower->cluster;
    int code = link_accept(&borrower->link, cluster->nics, borrower->wire,
                           clock_now_ns() + LINK_SETUP_NS, error);
    if (code != 0)
        return code;
    contact_describe(cluster, &borrower->contact, borrower->link, NULL);
    pthread_mutex_lock(&cluster->lock);
    TAILQ_INSERT_TAIL(&cluster->borrowers, &borrower->contact, link);
    pthread_mutex_unlock(&cluster->lock);
    while ((code = take_turn(borrower, error)) == 0)
        continue;
    pthread_mutex_lock(&cluster->lock);
    TAILQ_REMOVE(&cluster->borrowers, &borrower->contact, link);
    pthread_mutex_unlock(&cluster->lock);
    link_close(borrower->link);
    end_all(borrower);
    return code;
}

int lender_serve(void *context, struct wire *wire, const char *who, struct error *error)
{
    struct cluster *cluster = context;
    struct borrower *borrower = aligned_alloc(alignof(struct borrower), sizeof *borrower);
    if (!borrower)
        return FAIL_MEMORY(error);
    *borrower = (struct borrower){.cluster = cluster, .wire = wire};
    text_copy(borrower->contact.address.text, sizeof borrower->contact.address.text, who);
    TAILQ_INIT(&borrower->queued);
    TAILQ_INIT(&borrower->ready);
    TAILQ_INIT(&borrower->granted);
    int code = inbox_open(&borrower->inbox, error);
    if (code == 0)
        code = serve(borrower, error);
    inbox_post(cluster->store_inbox, &borrower->last_letter, deliver_farewell);
    return code;
}
