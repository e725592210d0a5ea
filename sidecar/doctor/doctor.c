#include "sidecar/doctor/doctor.h"

#include <libgen.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/json.h"
#include "base/process.h"
#include "base/service.h"
#include "base/show.h"
#include "base/units.h"
#include "shmipc/command.h"
#include "shmipc/endpoint.h"
#include "sidecar/doctor/checks.h"

#define MAX_FINDINGS 256
#define CHECK_SECONDS 60
#define ANSWER_NS (5 * SECOND)

struct finding {
    char subject[80];
    enum verdict verdict;
    struct error detail, fix;
};

struct findings {
    uint32_t count;
    struct finding all[MAX_FINDINGS];
};

/* Shared with the checks' processes, of which one runs at a time. */
static struct findings *findings;

/* The answers of a running sidecar, or NULL. The options point into them until the end. */
static json_t *running_status, *running_rings;
/* Its size is then the sum of the laps, which is a little short and would look like a shrink. */
static bool is_ssd_unchanged;

void doctor_note(const char *subject, enum verdict verdict, const char *fix, const char *format,
                 ...)
{
    struct finding *finding = &findings->all[MIN(findings->count, MAX_FINDINGS - 1)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(finding->detail.text, sizeof finding->detail.text, format, arguments);
    va_end(arguments);
    text_copy(finding->subject, sizeof finding->subject, subject);
    error_set(&finding->fix, "%s", fix ? fix : "");
    finding->verdict = verdict;
    findings->count = MIN(findings->count + 1, MAX_FINDINGS);
}

static json_t *ask(const char *socket, const char *admin_socket, const char *command)
{
    struct error ignored;
    json_t *answer = NULL;
    int fd =
        admin_socket ? endpoint_connect(admin_socket, &ignored) : command_connect(socket, &ignored);
    if (fd >= 0) {
        command_ask_json(fd, command, "", &answer, ANSWER_NS, &ignored);
        close(fd);
    }
    return answer;
}

/* Its limits may not be this shell's, so what it got is told too. */
static void note_running(const json_t *status, const json_t *rings)
{
    const json_t *pool = json_object_get(status, "pool"), *item;
    if (!pool) {
        doctor_note("sidecar", VERDICT_SKIPPED, NULL, "%s",
                    status ? "one runs, but its admin socket is out of reach" : "none answers");
        return;
    }
    uint32_t before = findings->count;
    size_t i;
    json_array_foreach (json_object_get(status, "problems"), i, item)
        doctor_note("sidecar", VERDICT_FAILED, NULL, "%s", json_string_value(item));
    if (json_count(pool, "locked_bytes") < json_count(pool, "ready_bytes"))
        doctor_note("sidecar", VERDICT_WARNING, "see memlock, run with its limits",
                    "the running one has locked only %s of its pool",
                    units_format_size(json_count(pool, "locked_bytes")).text);
    json_array_foreach (rings, i, item) {
        if (strcmp(json_text(item, "io"), "threads") == 0 ||
            json_is_false(json_object_get(item, "direct")))
            doctor_note("sidecar", VERDICT_WARNING, "see its log for the reason",
                        "%s lacks io_uring or O_DIRECT", json_text(item, "path"));
    }
    if (findings->count == before)
        doctor_note("sidecar", VERDICT_OK, NULL, "version %s answers at %s",
                    json_text(status, "version"), json_text(status, "socket"));
}

void doctor_ask_running(const char *socket, const char *admin_socket)
{
    running_status = ask(socket, admin_socket, "status");
    if (json_object_get(running_status, "pool"))
        running_rings = ask(socket, admin_socket, "ssd");
}

void doctor_fill_in(struct pool_config *pool, bool has_pool_size, struct ssd_config *ssd)
{
    static char folders[OPTION_LIST_MAX][PATH_MAX];
    const json_t *running_pool = json_object_get(running_status, "pool"), *ring;
    if (running_pool && !has_pool_size)
        pool->bytes = json_count(running_status, "pool_bytes");
    if (!pool->file && *json_text(running_pool, "file"))
        pool->file = json_text(running_pool, "file");
    struct option_list *directories = &ssd->directories;
    bool has_directories = directories->count > 0;
    uint64_t ssd_bytes = 0;
    size_t i;
    json_array_foreach (running_rings, i, ring) {
        ssd_bytes += MAX(json_count(ring, "size_bytes"), MIN_SSD_RING_BYTES);
        /* Each folder has one common ring. */
        if (has_directories || *json_text(ring, "share") || directories->count == OPTION_LIST_MAX)
            continue;
        char *path = folders[directories->count];
        text_copy(path, PATH_MAX, json_text(ring, "path"));
        directories->items[directories->count++] = dirname(path);
    }
    is_ssd_unchanged = !has_directories && ssd->bytes == 0;
    if (is_ssd_unchanged)
        ssd->bytes = ssd_bytes;
}

static void check_in_child(const char *subject, check *function, const struct doctor_config *config)
{
    int status = 0;
    pid_t child = fork();
    if (child == 0) {
        alarm(CHECK_SECONDS);
        function(config);
        _exit(EXIT_SUCCESS);
    }
    int64_t deadline_ns = clock_now_ns() + (CHECK_SECONDS + 1) * SECOND;
    pid_t ended = child < 0 ? child : process_await(child, &status, deadline_ns);
    bool is_late = ended == 0 || WTERMSIG(status) == SIGALRM;
    if (ended < 0)
        doctor_note(subject, VERDICT_FAILED, NULL, "cannot start a process for the check: %m");
    else if (is_late || status != 0)
        doctor_note(subject, VERDICT_FAILED, "see the kernel's log (dmesg)", "the check %s",
                    is_late ? "did not end within a minute" : "crashed");
}

static void print(bool as_json)
{
    static const char *const verdicts[] = {"ok", "skipped", "warning", "failed"};
    json_t *rows = json_array();
    for (struct finding *finding = findings->all; finding < findings->all + findings->count;
         finding++) {
        json_t *row = json_object();
        json_put_text(row, "check", finding->subject);
        json_put_text(row, "verdict", verdicts[finding->verdict]);
        json_put_text(row, "detail", finding->detail.text);
        json_put_text(row, "fix", *finding->fix.text ? finding->fix.text : NULL);
        json_array_append_new(rows, row);
        if (!as_json)
            printf("%-8s %-13s %s\n", json_text(row, "verdict"), json_text(row, "check"),
                   json_text(row, "detail"));
        if (!as_json && *finding->fix.text)
            printf("%22s fix: %s\n", "", json_text(row, "fix"));
    }
    if (as_json)
        show_json(rows);
    json_decref(rows);
}

int doctor_run(const struct doctor_config *given)
{
    struct doctor_config config = *given;
    struct error error;
    findings =
        mmap(NULL, sizeof *findings, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (findings == MAP_FAILED) {
        perror("kvringd");
        return EXIT_FAILURE;
    }
    if (service_adjust_process(&error) != 0)
        doctor_note("start", VERDICT_FAILED, NULL, "%s", error.text);
    log_configure((struct log_config){LOG_ERROR, config.log.format});
    if (is_ssd_unchanged)
        config.ssd.bytes = 0;
    config.has_running_sidecar = running_status != NULL;
    note_running(running_status, running_rings);
    check_in_child("start", check_start, &config);
    check_in_child("memlock", check_memlock, &config);
    check_in_child("memory limit", check_memory_limit, &config);
    check_in_child("huge pages", check_huge_pages, &config);
    check_in_child("io_uring", check_io_uring, &config);
    check_in_child("O_DIRECT", check_direct_io, &config);
    check_in_child("GPU", check_gpus, &config);
    check_in_child("RDMA", check_cards, &config);
    print(config.log.format == LOG_JSON);
    bool failed = false;
    for (uint32_t i = 0; i < findings->count; i++)
        failed |= findings->all[i].verdict == VERDICT_FAILED;
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
