/* `ipcctl drain`. The sidecar answers again and again, and its last answer has "problems". */
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/json.h"
#include "base/show.h"
#include "shmipc/ipcctl/ipcctl.h"

#define SILENCE_NS (COMMAND_WORK_NS + ANSWER_NS)
#define CLEAR_LINE "\r\033[K"

static volatile sig_atomic_t sidecar_fd = -1;

/* The sidecar then stops, and says how far it got. A second signal ends this process. */
static void ask_to_stop(int signal_number)
{
    (void)signal_number;
    int saved = errno;
    shutdown(sidecar_fd, SHUT_WR);
    errno = saved;
}

static char *write_order(const struct settings *settings)
{
    json_t *to = json_array(), *order = json_object();
    bool is_whole = true;
    for (unsigned i = 0; i < settings->to.count; i++)
        is_whole &= json_array_append_new(to, json_string(settings->to.items[i])) == 0;
    json_object_set_new(order, "to", to);
    json_put_count(order, "limit_bytes", settings->limit_bytes);
    char *text = is_whole ? json_dumps(order, JSON_COMPACT) : NULL;
    json_decref(order);
    return text;
}

static int receive_report(int fd, json_t **report, struct error *error)
{
    struct message answer;
    int code = message_expect(fd, MESSAGE_ANSWER, &answer, clock_now_ns() + SILENCE_NS, error);
    if (code != 0)
        return FAIL(error, -code, "the drain did not finish: %s", error->text);
    *report = json_loads(answer.payload, 0, NULL);
    message_free(&answer);
    return *report ? 0 : FAIL(error, EPROTO, "the answer is not JSON");
}

/* It fits 80 columns, so that a terminal can renew it. */
static void show_progress(const json_t *report, bool renews)
{
    uint64_t blocks = json_count(report, "blocks");
    uint64_t done = blocks - json_count(report, "pending_blocks");
    fprintf(stderr, "%s%s", renews ? CLEAR_LINE : "", json_text(report, "state"));
    if (blocks > 0)
        fprintf(stderr, ": %" PRIu64 "%% of %" PRIu64 " blocks, %s moved to %s",
                100 * done / blocks, blocks, show_field(report, "moved_bytes").text,
                json_text(report, "to"));
    fprintf(stderr, ", %s%s", show_field(report, "elapsed_seconds").text, renews ? "" : "\n");
}

static int check_outcome(const json_t *report, struct error *error)
{
    if (strcmp(json_text(report, "state"), "done") == 0)
        return 0;
    uint64_t left = json_count(report, "failed_blocks") + json_count(report, "pending_blocks");
    const char *separator = left ? ": " : "";
    *error = (struct error){""};
    if (left)
        error_set(error, "%" PRIu64 " of %" PRIu64 " blocks were not moved", left,
                  json_count(report, "blocks"));
    size_t i;
    const json_t *problem;
    json_array_foreach (json_object_get(report, "problems"), i, problem) {
        error_set(error, "%s%s%s", error->text, separator, json_string_value(problem));
        separator = "; ";
    }
    return -EIO;
}

static int follow(const struct settings *settings, int fd, json_t *report, struct error *error)
{
    bool renews = !settings->as_json && isatty(STDERR_FILENO);
    int64_t due_ns = 0;
    int code = 0;
    while (code == 0 && !json_object_get(report, "problems")) {
        if (renews || clock_now_ns() >= due_ns) {
            if (settings->as_json)
                show_json_line(report);
            else
                show_progress(report, renews);
            fflush(stdout);
            due_ns = clock_now_ns() + (int64_t)settings->interval_ns;
        }
        json_decref(report);
        report = NULL;
        code = receive_report(fd, &report, error);
    }
    if (renews)
        fputs(CLEAR_LINE, stderr);
    if (code != 0)
        return code;
    code = check_outcome(report, error);
    if (settings->as_json) {
        show_json_line(report);
    } else {
        json_object_del(report, "problems");
        show_fields(report);
    }
    fflush(stdout);
    json_decref(report);
    return code;
}

int drain_run(const struct settings *settings, struct error *error)
{
    char *order = write_order(settings);
    if (!order)
        return FAIL(error, EINVAL, "--to is not UTF-8 text");
    json_t *report = NULL;
    int fd = sidecar_connect(settings, error);
    int code = fd < 0 ? fd : command_ask_json(fd, "drain", order, &report, SILENCE_NS, error);
    free(order);
    if (code == 0) {
        struct sigaction action = {.sa_handler = ask_to_stop, .sa_flags = (int)SA_RESETHAND};
        sidecar_fd = fd;
        sigaction(SIGINT, &action, NULL);
        sigaction(SIGTERM, &action, NULL);
        code = follow(settings, fd, report, error);
    }
    if (fd >= 0)
        close(fd);
    return code;
}
