/* `ipcctl report`: what a maintainer would ask for, as one JSON file. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <time.h>

#include "base/fd.h"
#include "base/json.h"
#include "base/thread.h"
#include "base/util.h"
#include "base/version.h"
#include "shmipc/ipcctl/checks.h"
#include "shmipc/ipcctl/decode.h"
#include "shmipc/ipcctl/host.h"
#include "shmipc/ipcctl/withhold.h"

struct question {
    const char *command;
    bool needs_admin;
    channel_visitor *decoder; /* NULL if the sidecar writes the answer */
    const struct settings *settings;
    json_t *answer;
    bool has_thread;
    pthread_t thread;
};

/* A part that cannot be had is in the report too, as its reason. */
static json_t *answer_or_error(int code, json_t *answer, const struct error *error)
{
    if (code == 0)
        return answer;
    json_decref(answer);
    json_t *failure = json_object();
    json_put_text(failure, "error", error->text);
    return failure;
}

static void *ask(void *argument)
{
    struct question *question = argument;
    struct error error;
    json_t *answer = NULL;
    int code =
        question->decoder
            ? sidecar_decode(question->settings, question->decoder, &answer, &error)
            : sidecar_ask(question->settings, question->command, "", ANSWER_NS, &answer, &error);
    question->answer = answer_or_error(code, answer, &error);
    return NULL;
}

/* All at once, so that a frozen sidecar costs one timeout. */
static void put_answers(json_t *report, const struct settings *settings, bool is_admin)
{
    /* The rings of a frozen sidecar come from /proc, which has those of every tenant. */
    struct question questions[] = {
        {"health"},        {"status"},     {"settings", true},
        {"log", true},     {"why"},        {"tenants"},
        {"clients"},       {"namespaces"}, {"rings", true, decode_rings},
        {"ssd", true},     {"gpus", true}, {"peers", true},
        {"metrics", true},
    };
    for (struct question *at = questions; at < questions + COUNT_OF(questions); at++) {
        struct error ignored;
        at->settings = settings;
        if (at->needs_admin && !is_admin)
            continue;
        at->has_thread = thread_start(&at->thread, "ask", ask, at, &ignored) == 0;
        if (!at->has_thread)
            ask(at);
    }
    for (struct question *at = questions; at < questions + COUNT_OF(questions); at++) {
        if (at->has_thread)
            pthread_join(at->thread, NULL);
        if (at->answer)
            json_object_set_new(report, at->command, at->answer);
    }
}

static int connect_to_admin(const char *socket, struct error *error)
{
    return endpoint_connect(endpoint_admin_path(socket).text, error);
}

static bool reaches_admin(const struct settings *settings)
{
    struct error ignored;
    if (settings->admin_socket)
        return true;
    int fd = settings->socket ? connect_to_admin(settings->socket, &ignored)
                              : endpoint_connect_default(connect_to_admin, &ignored);
    bool is_reached = fd >= 0;
    fd_close(&fd);
    return is_reached;
}

static void put_sidecar(json_t *report, const struct settings *settings)
{
    struct error error;
    int fd = sidecar_connect(settings, &error);
    if (fd < 0) {
        json_object_set_new(report, "status", answer_or_error(fd, NULL, &error));
        return;
    }
    pid_t pid = sidecar_pid(fd);
    close(fd);
    bool is_admin = reaches_admin(settings);
    json_object_set_new(report, "has_admin_socket", json_boolean(is_admin));
    /* Before the questions, so that its threads are seen as they were. */
    if (is_admin && pid > 0)
        json_object_set_new(report, "process", host_describe_process(pid));
    put_answers(report, settings, is_admin);
}

static json_t *gather(const struct settings *settings, char **options, unsigned option_count,
                      const char *date)
{
    struct checks checks;
    struct error error;
    json_t *report = json_object(), *findings = NULL;
    json_put_text(report, "version", KVRING_VERSION KVRING_BUILD_NOTE);
    json_put_text(report, "time", date);
    json_object_set_new(report, "host", host_describe());
    int code = settings->runs_checks
                   ? checks_start(&checks, settings, options, option_count, &error)
                   : FAIL(&error, ECANCELED, "--checks is off");
    put_sidecar(report, settings);
    if (code == 0)
        code = checks_finish(&checks, &findings, &error);
    json_object_set_new(report, "doctor", answer_or_error(code, findings, &error));
    withhold_secrets(report);
    return report;
}

static int create(const char *path, struct error *error)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0 && errno == EEXIST)
        return FAIL(error, EEXIST, "%.400s exists; remove it, or give another name", path);
    return fd >= 0 ? fd
                   : FAIL_ERRNO(error, "cannot create %.400s, so give another FILE or -", path);
}

/* Closes the descriptor. */
static int write_out(const json_t *report, int fd, struct error *error)
{
    FILE *out = fdopen(fd, "w");
    bool is_written = out &&
                      json_dumpf(report, out, JSON_INDENT(2) | JSON_REAL_PRECISION(9)) == 0 &&
                      fputc('\n', out) != EOF;
    is_written &= out ? fclose(out) == 0 : close(fd) == 0;
    return is_written ? 0 : FAIL_ERRNO(error, "cannot write the report");
}

int report_run(const struct settings *settings, struct error *error)
{
    char date[24], dated_name[48];
    struct tm calendar;
    strftime(date, sizeof date, "%Y%m%dT%H%M%SZ", gmtime_r(&(time_t){time(NULL)}, &calendar));
    snprintf(dated_name, sizeof dated_name, "kvring-report-%s.json", date);
    unsigned names = settings->word_count > 0 && strncmp(settings->argument, "--", 2) != 0;
    if (settings->word_count > names && strncmp(settings->words[names], "--", 2) != 0)
        return FAIL(error, EINVAL, "write it as: ipcctl report [FILE] [-- KVRINGD_OPTION...]");
    const char *path = names ? settings->argument : dated_name;
    bool has_file = strcmp(path, "-") != 0;
    int fd = has_file ? create(path, error) : STDOUT_FILENO;
    if (fd < 0)
        return fd;
    json_t *report = gather(settings, settings->words + names, settings->word_count - names, date);
    int code = write_out(report, fd, error);
    json_decref(report);
    if (has_file && code != 0)
        unlink(path);
    else if (has_file)
        fprintf(stderr,
                "ipcctl: wrote %s. It names hosts, paths, tenants and models, so read it before "
                "you share it.\n",
                path);
    return code;
}
