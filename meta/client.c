/* The back end for kvring://. */
#include <errno.h>
#include <stdlib.h>

#include "base/net/handshake.h"
#include "base/util.h"
#include "meta/back_end.h"
#include "meta/plan_frames.h"
#include "meta/protocol.h"

struct meta_client {
    struct directory directory;
    struct wire wire;
};

static struct wire *wire_of(struct directory *directory)
{
    return &((struct meta_client *)directory)->wire;
}

static int dial(struct directory **directory, const struct directory_location *location,
                int64_t deadline_ns, struct error *error)
{
    struct meta_client *client = calloc(1, sizeof *client);
    if (!client)
        return FAIL_MEMORY(error);
    client->directory.location = location;
    *directory = &client->directory;
    return handshake_dial(&client->wire, location->seeds[0].text, SERVICE_DIRECTORY,
                          &location->credentials, deadline_ns, error);
}

static void hang_up(struct directory *directory)
{
    wire_close(wire_of(directory), NULL);
    free(directory);
}

/* Ends the open frame, and waits for its answer. */
static int ask(struct directory *directory, uint32_t type, struct reader *answer,
               int64_t deadline_ns, struct error *error)
{
    wire_end(wire_of(directory));
    return wire_expect(wire_of(directory), type, answer, MAX_ANSWER_BYTES, deadline_ns, error);
}

static int tell(struct directory *directory, uint32_t type, int64_t deadline_ns,
                struct error *error)
{
    struct reader answer;
    int code = ask(directory, type, &answer, deadline_ns, error);
    return code ? code : wire_check_end(&answer, "an answer", error);
}

static int begin_epoch(struct directory *directory, const struct address *owner,
                       int64_t lifetime_ns, int64_t deadline_ns, struct error *error)
{
    struct writer *out = wire_begin(wire_of(directory), FRAME_BEGIN_EPOCH);
    write_u64(out, (uint64_t)lifetime_ns);
    write_text(out, owner->text);
    return tell(directory, FRAME_BEGIN_EPOCH, deadline_ns, error);
}

static int claim_epoch(struct directory *directory, const struct address *owner,
                       int64_t lifetime_ns, const struct claim *claim, struct claim *holder,
                       int64_t deadline_ns, struct error *error)
{
    if (!(wire_of(directory)->agreement.features & CLUSTER_CLAIMS))
        return begin_epoch(directory, owner, lifetime_ns, deadline_ns, error);
    struct writer *out = wire_begin(wire_of(directory), FRAME_CLAIM_EPOCH);
    write_bytes(out, claim, sizeof *claim);
    write_u64(out, (uint64_t)lifetime_ns);
    write_text(out, owner->text);
    struct reader answer;
    int code = ask(directory, FRAME_CLAIM_EPOCH, &answer, deadline_ns, error);
    if (code != 0 || answer.left == 0)
        return code;
    read_bytes(&answer, holder, sizeof *holder);
    code = wire_check_end(&answer, "another host's claim", error);
    return code ? code : -EADDRINUSE;
}

static int heartbeat(struct directory *directory, int64_t deadline_ns, struct error *error)
{
    wire_begin(wire_of(directory), FRAME_HEARTBEAT);
    return tell(directory, FRAME_HEARTBEAT, deadline_ns, error);
}

static int end_epoch(struct directory *directory, int64_t deadline_ns, struct error *error)
{
    wire_begin(wire_of(directory), FRAME_END_EPOCH);
    return tell(directory, FRAME_END_EPOCH, deadline_ns, error);
}

/* The leading updates that share a namespace and a group. Returns how many. */
static uint32_t write_section(struct writer *out, const struct directory_update *updates,
                              uint32_t count)
{
    struct section_header section = {updates->id, updates->group, 1};
    while (section.count < count && updates_share_kind(updates, &updates[section.count]))
        section.count++;
    write_bytes(out, &section, sizeof section);
    for (uint32_t i = 0; i < section.count; i++) {
        uint8_t bytes[UPDATE_BYTES];
        memcpy(bytes, &updates[i].key, sizeof(struct key));
        bytes[sizeof(struct key)] = updates[i].tiers;
        write_bytes(out, bytes, sizeof bytes);
    }
    return section.count;
}

static int publish(struct directory *directory, struct directory_update *updates, uint32_t count,
                   int64_t deadline_ns, struct error *error)
{
    struct writer *out = wire_begin(wire_of(directory), FRAME_PUBLISH);
    for (uint32_t done = 0; done < count;)
        done += write_section(out, updates + done, count - done);
    struct reader hints;
    int code = ask(directory, FRAME_PUBLISH, &hints, deadline_ns, error);
    if (code != 0)
        return code;
    if (hints.left != count)
        return FAIL(error, EPROTO, "it sent %zu hints for %u updates", hints.left, count);
    for (uint32_t i = 0; i < count; i++)
        updates[i].reclaimable = hints.at[i] && (updates[i].tiers & IN_RAM);
    return 0;
}

static int ask_for_plan(struct directory *directory, const struct plan_question *question,
                        struct plan *plan, int64_t deadline_ns, struct error *error)
{
    plan_frames_ask(wire_of(directory), question);
    return plan_frames_receive(wire_of(directory), question, plan, deadline_ns, error);
}

static int ping(struct directory *directory, int64_t deadline_ns, struct error *error)
{
    return ask_for_plan(directory, NULL, NULL, deadline_ns, error);
}

static int need_erasures(struct directory *directory, struct error *error)
{
    if (wire_of(directory)->agreement.features & CLUSTER_ERASURES)
        return 0;
    return FAIL(error, EOPNOTSUPP,
                "it is a kvring-meta of release 0.1, which lists no hosts and carries no erasures; "
                "upgrade it");
}

static int list_hosts(struct directory *directory, struct writer *hosts, int64_t deadline_ns,
                      struct error *error)
{
    int code = need_erasures(directory, error);
    for (uint32_t from = 0, next = 1; code == 0 && next != 0; from = next) {
        struct reader answer;
        write_u32(wire_begin(wire_of(directory), FRAME_LIST_HOSTS), from);
        if ((code = ask(directory, FRAME_LIST_HOSTS, &answer, deadline_ns, error)) != 0)
            break;
        next = read_u32(&answer);
        answer.failed |= next != 0 && next <= from;
        while (answer.left > 0 && !answer.failed) {
            struct directory_host host = {.features = read_u32(&answer)};
            read_address(&answer, &host.address);
            answer.failed |= !owner_is_valid(host.address.text);
            write_bytes(hosts, &host, sizeof host);
        }
        code = wire_check_end(&answer, "a list of hosts", error);
    }
    return code;
}

static int check_in(struct directory *directory, const struct check_in *check_in,
                    struct list_news *news, int64_t deadline_ns, struct error *error)
{
    int code = need_erasures(directory, error);
    if (code != 0)
        return code;
    struct writer *out = wire_begin(wire_of(directory), FRAME_CHECK_IN);
    write_bytes(out, &check_in->place, sizeof check_in->place);
    host_report_write(out, &check_in->report);
    write_bytes(out, check_in->erasures, check_in->count * sizeof *check_in->erasures);
    struct reader answer;
    if ((code = ask(directory, FRAME_CHECK_IN, &answer, deadline_ns, error)) != 0)
        return code;
    struct list_header header;
    read_bytes(&answer, &header, sizeof header);
    news->state = (struct list_state){header.flags & LIST_IS_LOST, header.quiet_ms};
    news->has_more = header.flags & LIST_HAS_MORE;
    news->was_caught_up = header.flags & LIST_HOST_WAS_CAUGHT_UP;
    news->place.mark = read_u64(&answer);
    news->count = read_erasures(&answer, news->erasures);
    news->place.count = check_in->place.count + news->count;
    return wire_check_end(&answer, "a list of erasures", error);
}

static int list_reports(struct directory *directory, struct list_place place,
                        struct list_state *state, struct writer *reports, int64_t deadline_ns,
                        struct error *error)
{
    int code = need_erasures(directory, error);
    struct list_header header = {.next = 1};
    for (uint32_t from = 0; code == 0 && header.next != 0; from = header.next) {
        struct reader answer;
        struct writer *out = wire_begin(wire_of(directory), FRAME_LIST_REPORTS);
        write_bytes(out, &place, sizeof place);
        write_u32(out, from);
        if ((code = ask(directory, FRAME_LIST_REPORTS, &answer, deadline_ns, error)) != 0)
            break;
        read_bytes(&answer, &header, sizeof header);
        answer.failed |= header.next != 0 && header.next <= from;
        state->is_lost |= header.flags & LIST_IS_LOST;
        state->quiet_ms = MIN(state->quiet_ms, header.quiet_ms);
        while (answer.left > 0 && !answer.failed) {
            struct host_report report;
            uint64_t silent_ms = read_u64(&answer);
            host_report_read(&answer, &report);
            report.silent_ms = silent_ms;
            write_bytes(reports, &report, sizeof report);
        }
        code = wire_check_end(&answer, "a list of reports", error);
    }
    return code;
}

const struct directory_back_end kvring_back_end = {
    dial,         hang_up,    begin_epoch, heartbeat,    end_epoch,   publish,
    ask_for_plan, list_hosts, check_in,    list_reports, claim_epoch, ping,
};
