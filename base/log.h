/*
 * One line per event on standard error, from any thread. The programs log; libkvring never does.
 * Text is made printable first, so a name that a client chose cannot forge a line.
 */
#pragma once

#include <jansson.h>
#include <stddef.h>

enum log_level {
    LOG_DEBUG,
    LOG_INFO,
    LOG_WARNING,
    LOG_ERROR,
};

enum log_format {
    LOG_TEXT,
    LOG_JSON,
};

struct log_config {
    unsigned level, format;
};

/* Entries of an option table. */
// clang-format off
#define LOG_OPTIONS(config) \
    {"log-level", OPTION_CHOICE, &(config).level, "debug|info|warning|error", "info", \
     "The least that is logged."}, \
    {"log-format", OPTION_CHOICE, &(config).format, "text|json", "text", \
     "json writes an object a line."}
// clang-format on

/* Before any other thread starts. */
void log_configure(struct log_config config);

/*
 * From now on a thread of the log's own does the writing, so that a stalled reader of standard
 * error blocks no caller: lines that do not fit its queue are dropped and counted. It writes a
 * warning or error once, and then once a minute how often it came again.
 */
void log_start_writer(void);

/* Writes what is queued, waiting at most a second. */
void log_stop_writer(void);

/* Lines of one format are repeats if their `gist` is equal. NULL takes the whole line for it. */
__attribute__((format(printf, 3, 4))) void log_write(enum log_level level, const char *gist,
                                                     const char *format, ...);

/*
 * The latest 64 different warnings and errors, oldest first, each with how often it came. The
 * caller owns the result.
 */
json_t *log_recent(void);

#define log_info(...) log_write(LOG_INFO, NULL, __VA_ARGS__)
#define log_warning(...) log_write(LOG_WARNING, NULL, __VA_ARGS__)
#define log_error(...) log_write(LOG_ERROR, NULL, __VA_ARGS__)
