#include "meta/server/requests.h"

#include <errno.h>
#include <sodium.h>

#include "base/log.h"
#include "base/text.h"
#include "base/util.h"
#include "meta/back_end.h"
#include "meta/choices.h"
#include "meta/planner.h"
#include "meta/protocol.h"
#include "meta/server/shared.h"

#define UPDATES_PER_LOCK 512 /* a plan waits for no more than these */
#define ANSWER_NS (30 * SECOND)

struct caller {
    struct shared_catalog *shared;
    const char *who;
    uint32_t features;
    struct address owner;
    struct epoch_handle epoch;
    uint64_t salt;
};

typedef int handler(struct caller *caller, struct reader *body, struct writer *answer,
                    struct error *error);

static void refuse_claim(struct caller *caller, const struct claim *claim,
                         const struct claim *holder, struct writer *answer)
{
    struct error conflict;
    error_set(&conflict, "two hosts advertise %s: %.*s keeps it, and %.*s is left out",
              caller->owner.text, (int)sizeof holder->host, holder->host, (int)sizeof claim->host,
              claim->host);
    text_make_printable(conflict.text);
    log_warning("%s; give each its own --advertise", conflict.text);
    caller->shared->refused_claims++;
    write_bytes(answer, holder, sizeof *holder);
}

/* Release 0.1 makes no claim. It may be the same host after a roll-back, so it is never refused. */
static int begin(struct caller *caller, const struct claim *claim, struct reader *body,
                 struct writer *answer, struct error *error)
{
    int64_t lifetime_ns = (int64_t)read_u64(body);
    read_address(body, &caller->owner);
    int code = wire_check_end(body, "the start of an epoch", error);
    if (code != 0)
        return code;
    if (lifetime_ns <= 0 || !owner_is_valid(caller->owner.text))
        return FAIL(error, EPROTO, "an epoch needs a lifetime above 0 and an owner's HOST:PORT");
    struct catalog *catalog = caller->shared->catalog;
    int64_t now_ns = shared_lock_to_change(caller->shared);
    struct claim holder = catalog_find_claim(catalog, &caller->owner, now_ns);
    bool is_refused = claim && !claim_gives_way(&holder, claim);
    bool begun = !is_refused &&
                 catalog_begin_epoch(catalog, &caller->owner, lifetime_ns, now_ns, &caller->epoch);
    if (begun)
        catalog_set_features(catalog, caller->epoch, caller->features);
    if (begun && claim)
        catalog_set_claim(catalog, caller->epoch, claim);
    shared_unlock(caller->shared);
    if (is_refused) {
        refuse_claim(caller, claim, &holder, answer);
        return 0;
    }
    if (!begun)
        return FAIL(error, EUSERS, "%u epochs are alive or being swept, which is the most",
                    MAX_OWNERS);
    caller->shared->epochs++;
    log_info("%s began an epoch, from %s", caller->owner.text, caller->who);
    return 0;
}

static int begin_epoch(struct caller *caller, struct reader *body, struct writer *answer,
                       struct error *error)
{
    return begin(caller, NULL, body, answer, error);
}

static int claim_epoch(struct caller *caller, struct reader *body, struct writer *answer,
                       struct error *error)
{
    struct claim claim;
    read_bytes(body, &claim, sizeof claim);
    return begin(caller, &claim, body, answer, error);
}

static int heartbeat(struct caller *caller, struct reader *body, struct writer *answer,
                     struct error *error)
{
    (void)answer;
    int code = wire_check_end(body, "a heartbeat", error);
    if (code != 0)
        return code;
    int64_t now_ns = shared_lock_to_change(caller->shared);
    bool alive = catalog_heartbeat(caller->shared->catalog, caller->epoch, now_ns);
    shared_unlock(caller->shared);
    return alive ? 0 : FAIL(error, ESTALE, EPOCH_HAS_DIED);
}

static int end_epoch(struct caller *caller, struct reader *body, struct writer *answer,
                     struct error *error)
{
    (void)answer;
    int code = wire_check_end(body, "the end of an epoch", error);
    if (code != 0 || !caller->epoch.serial)
        return code;
    shared_lock_to_change(caller->shared);
    catalog_end_epoch(caller->shared->catalog, caller->epoch);
    shared_unlock(caller->shared);
    caller->epoch = (struct epoch_handle){0};
    log_info("%s ended its epoch", caller->owner.text);
    return 0;
}

/* `section` counts what is left of the section that is being read. Returns how many were read. */
static uint32_t read_updates(struct reader *body, struct section_header *section,
                             struct directory_update *updates)
{
    uint32_t count = 0;
    for (; count < UPDATES_PER_LOCK && !body->failed && (section->count || body->left); count++) {
        if (section->count == 0)
            read_bytes(body, section, sizeof *section);
        uint8_t bytes[UPDATE_BYTES];
        read_bytes(body, bytes, sizeof bytes);
        updates[count] = (struct directory_update){
            .id = section->id, .group = section->group, .tiers = bytes[sizeof(struct key)]};
        memcpy(&updates[count].key, bytes, sizeof(struct key));
        body->failed |= section->count-- == 0 || updates[count].tiers > ANY_TIER;
    }
    return count;
}

static int publish(struct caller *caller, struct reader *body, struct writer *answer,
                   struct error *error)
{
    struct section_header section = {0};
    uint32_t total = 0;
    do {
        struct directory_update updates[UPDATES_PER_LOCK];
        uint32_t count = read_updates(body, &section, updates);
        if (body->failed || (total += count) > DIRECTORY_UPDATES)
            return FAIL(error, EPROTO, "it sent updates that are malformed, or more than %d",
                        DIRECTORY_UPDATES);
        int64_t now_ns = shared_lock_to_change(caller->shared);
        bool alive =
            catalog_publish(caller->shared->catalog, caller->epoch, updates, count, now_ns);
        shared_unlock(caller->shared);
        if (!alive)
            return FAIL(error, ESTALE, EPOCH_HAS_DIED);
        caller->shared->updates += count;
        uint8_t hints[UPDATES_PER_LOCK];
        for (uint32_t i = 0; i < count; i++)
            hints[i] = updates[i].reclaimable;
        write_bytes(answer, hints, count);
    } while (section.count || body->left);
    return 0;
}

static void write_plan(struct writer *answer, const struct plan *plan)
{
    struct plan_header header = {plan->key_count, plan->owner_count, plan->leg_count};
    write_bytes(answer, &header, sizeof header);
    for (uint32_t i = 0; i < plan->owner_count; i++)
        write_text(answer, plan->owners[i].text);
    write_bytes(answer, plan->legs, plan->leg_count * sizeof *plan->legs);
}

static int answer_question(struct caller *caller, struct reader *body, struct writer *answer,
                           struct error *error)
{
    struct question_header header;
    struct key keys[PLAN_KEYS];
    uint8_t held[PLAN_KEYS];
    struct address excluded[PLAN_EXCLUDED];
    read_bytes(body, &header, sizeof header);
    if (header.section.count > PLAN_KEYS || header.excluded_count > PLAN_EXCLUDED ||
        header.tiers > ANY_TIER)
        return FAIL(error, EPROTO, "it asked with %u keys, %u excluded owners and tiers %u",
                    header.section.count, header.excluded_count, header.tiers);
    if (header.with_gaps > 1)
        return FAIL(error, EPROTO, "it asked with the unknown flag %#x", header.with_gaps & ~1U);
    read_bytes(body, keys, header.section.count * sizeof *keys);
    read_bytes(body, held, header.section.count);
    for (uint32_t i = 0; i < header.excluded_count; i++)
        read_address(body, &excluded[i]);
    int code = wire_check_end(body, "a question", error);
    if (code != 0)
        return code;
    struct plan_question question = {
        .id = &header.section.id,
        .group = header.section.group,
        .keys = keys,
        .held = held,
        .key_count = header.section.count,
        .tiers = header.tiers,
        .with_gaps = header.with_gaps,
        .excluded = excluded,
        .excluded_count = header.excluded_count,
    };
    struct plan plan;
    int64_t now_ns = shared_lock_to_read(caller->shared);
    catalog_plan(caller->shared->catalog, &question, mix64(++caller->salt), now_ns, &plan);
    shared_unlock(caller->shared);
    write_plan(answer, &plan);
    choices_write(answer, &plan, caller->features);
    return 0;
}

static int list_hosts(struct caller *caller, struct reader *body, struct writer *answer,
                      struct error *error)
{
    uint32_t place = read_u32(body);
    int code = wire_check_end(body, "a request for the hosts", error);
    if (code != 0)
        return code;
    struct directory_host hosts[ROWS_PER_FRAME];
    int64_t now_ns = shared_lock_to_read(caller->shared);
    uint32_t count =
        catalog_list_hosts(caller->shared->catalog, &place, now_ns, hosts, ROWS_PER_FRAME);
    shared_unlock(caller->shared);
    write_u32(answer, place);
    for (uint32_t i = 0; i < count; i++) {
        write_u32(answer, hosts[i].features);
        write_text(answer, hosts[i].address.text);
    }
    return 0;
}

static int check_in(struct caller *caller, struct reader *body, struct writer *answer,
                    struct error *error)
{
    struct check_in check_in;
    struct list_news news;
    read_bytes(body, &check_in.place, sizeof check_in.place);
    host_report_read(body, &check_in.report);
    check_in.count = read_erasures(body, check_in.erasures);
    int code = wire_check_end(body, "a check-in", error);
    if (code != 0)
        return code;
    if (check_in.report.flags & ~HOST_FLAGS)
        return FAIL(error, EPROTO, "it reported with the unknown flag %#x",
                    check_in.report.flags & ~HOST_FLAGS);
    code = erasure_book_check_in(caller->shared->erasures, &check_in, clock_now_ns(), &news, error);
    if (code != 0)
        return code;
    struct list_header header = {news.state.quiet_ms,
                                 (news.state.is_lost ? LIST_IS_LOST : 0) |
                                     (news.has_more ? LIST_HAS_MORE : 0) |
                                     (news.was_caught_up ? LIST_HOST_WAS_CAUGHT_UP : 0)};
    write_bytes(answer, &header, sizeof header);
    write_u64(answer, news.place.mark);
    write_bytes(answer, news.erasures, news.count * sizeof *news.erasures);
    return 0;
}

static int list_reports(struct caller *caller, struct reader *body, struct writer *answer,
                        struct error *error)
{
    struct list_place place;
    read_bytes(body, &place, sizeof place);
    uint32_t from = read_u32(body);
    int code = wire_check_end(body, "a request for the reports", error);
    if (code != 0)
        return code;
    struct host_report reports[ROWS_PER_FRAME];
    struct list_state state;
    uint32_t count = erasure_book_list(caller->shared->erasures, place, clock_now_ns(), &state,
                                       &from, reports, ROWS_PER_FRAME);
    struct list_header header = {state.quiet_ms, state.is_lost ? LIST_IS_LOST : 0, from};
    write_bytes(answer, &header, sizeof header);
    for (uint32_t i = 0; i < count; i++) {
        write_u64(answer, reports[i].silent_ms);
        host_report_write(answer, &reports[i]);
    }
    return 0;
}

static uint32_t feature_of(uint32_t type)
{
    if (type == FRAME_CLAIM_EPOCH)
        return CLUSTER_CLAIMS;
    return type >= FRAME_LIST_HOSTS ? CLUSTER_ERASURES : 0;
}

static int answer_one(struct caller *caller, struct wire *wire, struct error *error)
{
    static handler *const handlers[] = {
        [FRAME_BEGIN_EPOCH] = begin_epoch, [FRAME_HEARTBEAT] = heartbeat,
        [FRAME_END_EPOCH] = end_epoch,     [FRAME_PUBLISH] = publish,
        [FRAME_PLAN] = answer_question,    [FRAME_LIST_HOSTS] = list_hosts,
        [FRAME_CHECK_IN] = check_in,       [FRAME_LIST_REPORTS] = list_reports,
        [FRAME_CLAIM_EPOCH] = claim_epoch,
    };
    struct frame frame;
    int code = wire_receive(wire, &frame, MAX_REQUEST_BYTES, NEVER, error);
    if (code != 0)
        return code;
    if (frame.type >= COUNT_OF(handlers) || !handlers[frame.type] ||
        feature_of(frame.type) & ~caller->features)
        return FAIL(error, EPROTO, "it sent a frame of the unknown type %u", frame.type);
    /* An empty question only keeps a connection alive. */
    bool is_plan = frame.type == FRAME_PLAN && frame.body.left > sizeof(struct question_header);
    int64_t start_ns = clock_now_ns();
    code = handlers[frame.type](caller, &frame.body, wire_begin(wire, frame.type), error);
    if (is_plan || frame.type == FRAME_PUBLISH)
        histogram_add(is_plan ? &caller->shared->plans : &caller->shared->publications,
                      clock_now_ns() - start_ns);
    if (code != 0) {
        wire_abandon(wire); /* the goodbye takes the answer's place */
        return code;
    }
    wire_end(wire);
    /* Before the next request, so that answers cannot pile up for one who never reads. */
    return wire_flush(wire, clock_now_ns() + ANSWER_NS, error);
}

int requests_serve(void *context, struct wire *wire, const char *who, struct error *error)
{
    struct caller caller = {.shared = context, .who = who, .features = wire->agreement.features};
    randombytes_buf(&caller.salt, sizeof caller.salt);
    int code;
    while ((code = answer_one(&caller, wire, error)) == 0)
        continue;
    return code;
}
