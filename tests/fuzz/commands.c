/*
 * The commands of ipcctl that take an argument, and what follows them on their connection. The
 * control thread and the eraser are real. A tenant's socket must get nothing erased.
 */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/text.h"
#include "shmipc/subscription.h"
#include "sidecar/admin/admin.h"
#include "sidecar/admin/commands.h"
#include "tests/fuzz/fuzz.h"

#define IS_TENANT 0x80
#define KEYS 4

static const char *const names[] = {"erase", "follow", "drop",  "record",    "erasures", "why",
                                    "trace", "forget", "drain", "subscribe", "unknown"};

static struct parts {
    struct server server;
    struct eraser eraser;
    struct ssd ssd;
    struct feeds feeds;
    struct admin admin;
} * parts;

static void start(struct store *store, const char *log_path)
{
    static const struct tenants tenants = {{{"default"}}, .count = 1};
    struct error error;
    MUST(parts = aligned_alloc(alignof(struct parts), sizeof *parts));
    memset(parts, 0, sizeof *parts);
    struct server *server = &parts->server;
    server->tenants = &tenants;
    parts->admin = (struct admin){.server = server,
                                  .eraser = &parts->eraser,
                                  .ssd = &parts->ssd,
                                  .store = store,
                                  .feeds = &parts->feeds};
    connections_init(&server->connections);
    MUST(control_start(&server->control, store, NULL, 0, &error) == 0 &&
         eraser_open(&parts->eraser, log_path, NULL, &error) == 0 &&
         eraser_start(&parts->eraser, store, &server->control.events, &error) == 0);
}

static void stop(void)
{
    MUST(eraser_stop(&parts->eraser, clock_now_ns() + MINUTE) &&
         control_stop(&parts->server.control, MINUTE));
    eraser_close(&parts->eraser);
    free(parts);
}

static bool ask(uint8_t choice, struct reader input)
{
    struct writer question = {0};
    write_text(&question, names[(choice & ~IS_TENANT) % COUNT_OF(names)]);
    write_text(&question, read_text(&input));
    struct listener listener = {.tenant = choice & IS_TENANT ? DEFAULT_TENANT : ADMIN};
    struct connection connection = {&parts->server, &listener,
                                    .socket_fd = fuzz_socket_open(input)};
    struct error error = {""};
    int code = admin_answer(
        &parts->admin, &connection,
        &(struct message){MESSAGE_COMMAND, (uint32_t)question.bytes, .payload = question.data},
        &error);
    MUST(code == 0 || *error.text);
    MUST(eraser_progress(&parts->eraser).known <= (code == 0 && listener.tenant == ADMIN));
    close(connection.socket_fd);
    fuzz_socket_close(NULL);
    free(question.data);
    return code == 0;
}

static struct store *open_with_blocks(struct namespace_id *id)
{
    struct store *store = fuzz_store_open(NULL);
    struct member *member = fuzz_join(store, fuzz_worker());
    fuzz_run_keys(store, fuzz_worker(), member, OP_SAVE, KEYS);
    *id = *store_view_member(member).instance.namespace_id;
    store_leave(store, member);
    return store;
}

bool fuzz_try(struct reader input)
{
    char log_path[] = "/dev/shm/kvring-fuzz-XXXXXX";
    MUST(close(mkstemp(log_path)) == 0);
    struct store *store = open_with_blocks(&(struct namespace_id){0});
    start(store, log_path);
    uint8_t choice = read_u8(&input);
    bool taken = ask(choice, input);
    stop();
    fuzz_store_close(store);
    unlink(log_path);
    return taken;
}

bool fuzz_example(unsigned number, struct writer *out)
{
    struct namespace_id id;
    fuzz_store_close(open_with_blocks(&id));
    char followed[128];
    snprintf(followed, sizeof followed, WITH_ANNEXES "%s", namespace_id_text(&id).text);
    const char *const arguments[] = {
        "{\"tag\":\"t\",\"tenant\":\"default\",\"force\":true,\"overwrite\":true,\"timeout_ns\":9}",
        followed, followed + strlen(WITH_ANNEXES), "100"};
    const struct message next[] = {
        [1] = {MESSAGE_MORE, sizeof(uint32_t), .payload = (char *)&(uint32_t){3}},
        [3] = {MESSAGE_COMMAND, sizeof "stop", .payload = "stop"}};
    if (number >= COUNT_OF(arguments))
        return false;
    write_bytes(out, &number, 1);
    write_text(out, arguments[number]);
    int fd = fuzz_socket_open((struct reader){0});
    MUST(!next[number].bytes || message_send(fd, &next[number], NEVER, &(struct error){""}) == 0);
    close(fd);
    fuzz_socket_close(out);
    return true;
}
