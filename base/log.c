#include "base/log.h"

#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <poll.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/text.h"
#include "base/thread.h"
#include "base/util.h"

#define REPEAT_WINDOW_NS MINUTE
#define WATCHED_LINES 64
#define RECENT_LINES 64

struct line {
    struct timespec time;
    enum log_level level;
    uint32_t text_bytes; /* with the terminator; 0 stops the writer */
    uint64_t gist;
    char text[1000];
};

#define LINE_HEAD_BYTES offsetof(struct line, text)

/* The writer's own. */
static struct watched {
    struct line latest;
    uint64_t repeats;
    int64_t until_ns; /* 0 if the entry is free */
} watched[WATCHED_LINES];

/* In the order in which they last came. */
static struct {
    pthread_mutex_t lock;
    unsigned count;
    struct recent {
        struct line latest;
        uint64_t times;
    } all[RECENT_LINES];
} recent = {PTHREAD_MUTEX_INITIALIZER};

static const char *const levels[] = {"debug", "info", "warning", "error"};
static struct log_config settings = {LOG_INFO, LOG_TEXT};

/* The queue is a pipe: a write of up to PIPE_BUF bytes goes in whole or not at all. */
static int queue[2];
static _Atomic bool has_writer;
static _Atomic unsigned dropped_lines;
static pthread_t writer;

void log_configure(struct log_config config)
{
    settings = config;
}

struct date {
    char text[40];
};

static struct date date_of(const struct line *line)
{
    struct date date;
    struct tm calendar;
    size_t length =
        strftime(date.text, sizeof date.text, "%FT%T", gmtime_r(&line->time.tv_sec, &calendar));
    snprintf(date.text + length, sizeof date.text - length, ".%03dZ",
             (int)(line->time.tv_nsec / MILLISECOND));
    return date;
}

static json_t *describe(const struct line *line)
{
    return json_pack("{ssssss}", "time", date_of(line).text, "level", levels[line->level],
                     "message", line->text);
}

static void remember(const struct line *line)
{
    if (line->level < LOG_WARNING)
        return;
    pthread_mutex_lock(&recent.lock);
    unsigned at = 0;
    while (at < recent.count && recent.all[at].latest.gist != line->gist)
        at++;
    uint64_t times = at < recent.count ? recent.all[at].times : 0;
    at %= RECENT_LINES; /* with no room, the oldest goes */
    recent.count = MAX(recent.count, at + 1);
    memmove(&recent.all[at], &recent.all[at + 1], (recent.count - 1 - at) * sizeof *recent.all);
    recent.all[recent.count - 1] = (struct recent){*line, times + 1};
    pthread_mutex_unlock(&recent.lock);
}

json_t *log_recent(void)
{
    json_t *lines = json_array();
    pthread_mutex_lock(&recent.lock);
    for (unsigned i = 0; i < recent.count; i++) {
        json_t *object = describe(&recent.all[i].latest);
        json_object_set_new(object, "times", json_integer((json_int_t)recent.all[i].times));
        json_array_append_new(lines, object);
    }
    pthread_mutex_unlock(&recent.lock);
    return lines;
}

static void print(const struct line *line, uint64_t repeats)
{
    char text[2 * sizeof line->text + 128];
    size_t length;
    if (settings.format == LOG_JSON) {
        json_t *object = describe(line);
        if (repeats)
            json_object_set_new(object, "repeats", json_integer((json_int_t)repeats));
        length = MIN(json_dumpb(object, text, sizeof text - 1, JSON_COMPACT), sizeof text - 1);
        json_decref(object);
    } else {
        length =
            (size_t)sprintf(text, "%s %s: %s", date_of(line).text, levels[line->level], line->text);
        if (repeats)
            length +=
                (size_t)sprintf(text + length, " (repeats: %llu)", (unsigned long long)repeats);
    }
    text[length++] = '\n';
    fwrite(text, 1, length, stderr);
}

/* One that did come again is watched for another while. */
static void sum_up(struct watched *entry, int64_t now_ns)
{
    if (entry->repeats)
        print(&entry->latest, entry->repeats);
    entry->until_ns = entry->repeats ? now_ns + REPEAT_WINDOW_NS : 0;
    entry->repeats = 0;
}

/* Returns when the next is due. */
static int64_t sum_up_until(int64_t due_ns)
{
    int64_t next_ns = NEVER;
    for (struct watched *entry = watched; entry < watched + WATCHED_LINES; entry++) {
        if (entry->until_ns && entry->until_ns <= due_ns)
            sum_up(entry, clock_now_ns());
        next_ns = entry->until_ns ? MIN(next_ns, entry->until_ns) : next_ns;
    }
    return next_ns;
}

static void print_unless_repeated(const struct line *line)
{
    struct watched *oldest = watched;
    for (struct watched *entry = watched; entry < watched + WATCHED_LINES; entry++) {
        if (entry->until_ns && entry->latest.gist == line->gist) {
            entry->latest = *line;
            entry->repeats++;
            return;
        }
        oldest = entry->until_ns < oldest->until_ns ? entry : oldest;
    }
    sum_up(oldest, 0);
    *oldest = (struct watched){*line, 0, clock_now_ns() + REPEAT_WINDOW_NS};
    print(line, 0);
}

static bool take_line(struct line *line)
{
    struct pollfd lines = {.fd = queue[0], .events = POLLIN};
    while (poll(&lines, 1, clock_poll_ms(sum_up_until(clock_now_ns()))) <= 0)
        continue;
    return read(queue[0], line, LINE_HEAD_BYTES) == LINE_HEAD_BYTES && line->text_bytes > 0 &&
           read(queue[0], line->text, line->text_bytes) == line->text_bytes;
}

static void *forward_lines(void *unused)
{
    (void)unused;
    for (struct line line = {0}; take_line(&line);) {
        remember(&line);
        if (line.level >= LOG_WARNING)
            print_unless_repeated(&line);
        else
            print(&line, 0);
        unsigned dropped = atomic_exchange(&dropped_lines, 0);
        if (dropped)
            log_warning("%u log lines were dropped: standard error is read too slowly", dropped);
    }
    sum_up_until(NEVER);
    return NULL;
}

void log_start_writer(void)
{
    struct error ignored;
    has_writer = pipe2(queue, O_CLOEXEC) == 0 && fcntl(queue[1], F_SETFL, O_NONBLOCK) == 0 &&
                 thread_start(&writer, "log", forward_lines, NULL, &ignored) == 0;
}

void log_stop_writer(void)
{
    static const struct line last;
    if (atomic_exchange(&has_writer, false) && write(queue[1], &last, LINE_HEAD_BYTES) > 0)
        thread_join_within(writer, SECOND);
}

void log_write(enum log_level level, const char *gist, const char *format, ...)
{
    if (level < settings.level)
        return;
    int saved_errno = errno;
    struct line line = {.level = level};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line.text, sizeof line.text, format, arguments);
    va_end(arguments);
    text_make_printable(line.text);
    clock_gettime(CLOCK_REALTIME, &line.time);
    line.text_bytes = (uint32_t)strlen(line.text) + 1;
    line.gist = (uintptr_t)format;
    for (const char *at = gist ? gist : line.text; *at; at++)
        line.gist = mix64(line.gist + (unsigned char)*at);
    if (!has_writer) {
        remember(&line);
        print(&line, 0);
    } else if (write(queue[1], &line, LINE_HEAD_BYTES + line.text_bytes) < 0) {
        dropped_lines++;
    }
    errno = saved_errno;
}
