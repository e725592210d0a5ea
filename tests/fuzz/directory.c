/* What kvring-meta is sent, and what a sidecar is answered, in one and the same conversation. */
#include <errno.h>
#include <stdlib.h>

#include "meta/back_end.h"
#include "meta/plan_frames.h"
#include "meta/protocol.h"
#include "meta/server/requests.h"
#include "meta/server/shared.h"
#include "tests/fuzz/erasure_calls.h"

#define CALLS 14

/* As meta/client.c has it after the handshake. */
struct client {
    struct directory directory;
    struct wire wire;
};

static struct wire open_wire(struct reader input)
{
    struct wire wire = wire_open(fuzz_socket_open(input));
    wire.agreement.features = CLUSTER_FEATURES;
    return wire;
}

static bool run_server(struct reader input, struct writer *sent)
{
    struct shared_catalog shared = {catalog_create((struct key){1, 2}, 100),
                                    PTHREAD_MUTEX_INITIALIZER, PTHREAD_RWLOCK_INITIALIZER,
                                    erasure_book_create(7, 0)};
    struct wire wire = open_wire(input);
    int code = requests_serve(&shared, &wire, "", &(struct error){""});
    wire_close(&wire, NULL);
    fuzz_socket_close(sent);
    catalog_destroy(shared.catalog);
    erasure_book_destroy(shared.erasures);
    return code == -ECONNRESET && shared.updates > 0;
}

/* The first is taken, and the second refused. */
static bool claim_twice(struct directory *directory)
{
    static const struct address owner = {"host:2"};
    static const struct claim first = {{1, 2}, .host = "first"}, second = {{3, 4}};
    struct claim holder;
    struct error error;
    return directory_claim_epoch(directory, &owner, MINUTE, &first, &holder, 0, &error) == 0 &&
           directory_claim_epoch(directory, &owner, MINUTE, &second, &holder, 0, &error) ==
               -EADDRINUSE;
}

/* An empty question and a real one are on their way together. */
static bool ask_pipelined(struct wire *wire, const struct plan_question *question,
                          struct plan *plan)
{
    struct error error;
    plan_frames_ask(wire, NULL);
    plan_frames_ask(wire, question);
    return wire_flush(wire, 0, &error) == 0 &&
           plan_frames_receive(wire, NULL, NULL, 0, &error) == 0 &&
           plan_frames_receive(wire, question, plan, 0, &error) == 0;
}

static bool run_client(struct reader input, struct writer *sent)
{
    static const struct directory_location location = {&kvring_back_end};
    static const struct key keys[] = {{1}, {2}, {3}};
    static struct plan plan;
    struct directory_update updates[] = {{.key = {1}, .tiers = IN_RAM},
                                         {.key = {2}, .tiers = ON_SSD}};
    struct plan_question question = {&updates->id,
                                     0,
                                     keys,
                                     (uint8_t[3]){0},
                                     3,
                                     ANY_TIER,
                                     false,
                                     &(struct address){"other:1"},
                                     1};
    struct client client = {{&location}, open_wire(input)};
    struct directory *directory = &client.directory;
    struct error error;
    bool failed =
        !claim_twice(directory) ||
        directory_begin_epoch(directory, &(struct address){"host:1"}, MINUTE, 0, &error) ||
        directory_publish(directory, updates, 2, 0, &error) ||
        directory_heartbeat(directory, 0, &error) ||
        directory_plan(directory, &question, &plan, 0, &error) ||
        !ask_pipelined(&client.wire, &question, &plan) || !fuzz_follow_erasures(directory, 0) ||
        directory_end_epoch(directory, 0, &error);
    for (const struct plan_leg *leg = plan.legs; !failed && leg < plan.legs + plan.leg_count; leg++)
        MUST(leg->first + leg->count <= 3 && leg->owner < plan.owner_count);
    for (uint32_t i = 0; !failed && i < plan.choice_count; i++) {
        const struct plan_choice *choice = &plan.choices[i];
        MUST(choice->first + choice->count <= 3 &&
             !((choice->in_ram | choice->on_ssd) >> (plan.owner_count + plan.spare_count)));
    }
    wire_close(&client.wire, NULL);
    fuzz_socket_close(sent);
    return !failed && plan.leg_count > 0;
}

bool fuzz_try(struct reader input)
{
    bool is_client = read_u8(&input) & 1;
    return (is_client ? run_client : run_server)(input, NULL);
}

/* The two sides take turns, each starting afresh with all that the other has said so far. */
bool fuzz_example(unsigned number, struct writer *out)
{
    struct writer requests = {0}, answers = {0};
    for (unsigned call = 0; call < CALLS; call++) {
        requests.bytes = 0;
        run_client((struct reader){answers.data, answers.bytes}, &requests);
        answers.bytes = 0;
        run_server((struct reader){requests.data, requests.bytes}, &answers);
    }
    const struct writer *heard = number ? &answers : &requests;
    write_bytes(out, &number, 1);
    write_bytes(out, heard->data, heard->bytes);
    free(requests.data);
    free(answers.data);
    return number < 2;
}
