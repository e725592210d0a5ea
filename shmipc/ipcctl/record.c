/* `ipcctl record`: fetches the lines of a trace from the sidecar, and writes them out. */
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "base/json.h"
#include "base/show.h"
#include "shmipc/ipcctl/ipcctl.h"

#define PAUSE_NS (20 * MILLISECOND)

struct recorder {
    int socket_fd;
    const char *path; /* NULL for the standard output */
    FILE *out;
    int64_t deadline_ns;
    json_t *answer; /* the latest */
};

static volatile sig_atomic_t is_interrupted;

static void ask_to_stop(int signal_number)
{
    (void)signal_number;
    is_interrupted = 1;
}

/* A second signal ends this process. */
static void catch_signals(void)
{
    struct sigaction action = {.sa_handler = ask_to_stop,
                               .sa_flags = (int)SA_RESETHAND | SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    signal(SIGPIPE, SIG_IGN);
}

static int fail_to_write(const struct recorder *recorder, struct error *error)
{
    return FAIL_ERRNO(error, "cannot write the trace to %s",
                      recorder->path ? recorder->path : "the standard output");
}

static bool says(const struct recorder *recorder, const char *name)
{
    return json_is_true(json_object_get(recorder->answer, name));
}

static int copy_lines(struct recorder *recorder, struct error *error)
{
    for (bool was_told = false;;) {
        if (fputs(json_text(recorder->answer, "lines"), recorder->out) < 0 ||
            fflush(recorder->out) != 0)
            return fail_to_write(recorder, error);
        if (!was_told && (was_told = json_count(recorder->answer, "lost") > 0))
            fputs("ipcctl: requests are being lost, as the trace is written too slowly\n", stderr);
        if (says(recorder, "has_ended"))
            return 0;
        if (!says(recorder, "has_more"))
            clock_sleep(PAUSE_NS);
        bool stops = is_interrupted || clock_now_ns() >= recorder->deadline_ns;
        json_t *next;
        if (command_ask_json(recorder->socket_fd, stops ? "stop" : "more", "", &next, MINUTE,
                             error) != 0)
            return FAIL(error, ECONNRESET, "the trace is whole up to here, but ends early: %s",
                        error->text);
        json_decref(recorder->answer);
        recorder->answer = next;
    }
}

static void summarise(const struct recorder *recorder, bool as_json)
{
    json_t *counts = recorder->answer;
    json_object_del(counts, "lines");
    json_object_del(counts, "has_more");
    json_object_del(counts, "has_ended");
    if (as_json && recorder->path)
        show_json(counts);
    else
        fprintf(stderr,
                "ipcctl: recorded %" PRIu64 " lookups and %" PRIu64 " saves; %" PRIu64
                " requests were lost\n",
                json_count(counts, "lookups"), json_count(counts, "saves"),
                json_count(counts, "lost"));
}

/* The file is opened only now, so that a refusal leaves an earlier trace as it was. */
static int write_trace(struct recorder *recorder, const struct settings *settings,
                       struct error *error)
{
    if (!(recorder->out = recorder->path ? fopen(recorder->path, "we") : stdout))
        return fail_to_write(recorder, error);
    fputs("ipcctl: recording\n", stderr);
    recorder->deadline_ns =
        clock_after(clock_now_ns(), settings->duration_ns ? (int64_t)settings->duration_ns : -1);
    int code = copy_lines(recorder, error);
    if (recorder->path && fclose(recorder->out) != 0 && code == 0)
        code = fail_to_write(recorder, error);
    if (code == 0 || code == -ECONNRESET)
        summarise(recorder, settings->as_json);
    return code;
}

int record_run(const struct settings *settings, struct error *error)
{
    bool has_file = *settings->argument && strcmp(settings->argument, "-") != 0;
    if (!*settings->argument && isatty(STDOUT_FILENO))
        return FAIL(error, EINVAL, "give a file or a pipe for the trace: ipcctl record FILE");
    struct recorder recorder = {sidecar_connect(settings, error),
                                has_file ? settings->argument : NULL};
    if (recorder.socket_fd < 0)
        return recorder.socket_fd;
    char count[24];
    snprintf(count, sizeof count, "%" PRIu64, settings->count);
    catch_signals();
    int code =
        command_ask_json(recorder.socket_fd, "record", count, &recorder.answer, ANSWER_NS, error);
    if (code == 0)
        code = write_trace(&recorder, settings, error);
    json_decref(recorder.answer);
    close(recorder.socket_fd);
    return code;
}
