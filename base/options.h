/*
 * A program's command line, environment variables, --help and shell completion, all from one table.
 * A flag wins over its variable, and the variable over the default. For the main thread, before
 * anything starts. The values that it stores live until the process ends.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXIT_USAGE 2
#define OPTION_LIST_MAX 32
#define OPTION_WITHHELD "(withheld)" /* what a bug report has in place of a possible secret */

enum option_type {
    OPTION_TEXT,     /* const char *, NULL if absent */
    OPTION_LIST,     /* struct option_list: a repeated flag, or values joined by commas */
    OPTION_SIZE,     /* uint64_t, bytes */
    OPTION_DURATION, /* uint64_t, nanoseconds */
    OPTION_COUNT,    /* uint64_t */
    OPTION_SWITCH,   /* bool */
    OPTION_CHOICE,   /* unsigned: the position in `argument`, which reads "a|b|c" */
};

struct option_list {
    const char *items[OPTION_LIST_MAX];
    unsigned count;
};

struct option_spec {
    const char *name; /* "pool-size" is --pool-size and KVRING_POOL_SIZE */
    enum option_type type;
    void *value;
    /*
     * How --help shows the value. A shell completes PATH and FILE with files, DIR with folders, and
     * of "a|b|HOST" the words in lower case.
     */
    const char *argument;
    const char *fallback; /* the default, as a user would type it */
    const char *help;
    uint64_t least, most; /* of a number; most == 0 sets no upper bound */
    const char *commands; /* that heed it, as "a, b"; NULL for all */
};

struct command_spec {
    const char *name;
    const char *help;
    const void *action;    /* the program's own */
    const char *arguments; /* as --help shows them, or NULL. The first is completed as a value is */
    unsigned least_words, most_words;
    const char *heading; /* which --help prints before this command, or NULL */
};

struct program {
    const char *name;
    const char *usage;                   /* follows "Usage: name " in --help */
    const struct option_spec *options;   /* ends with an entry that has no name */
    const struct command_spec *commands; /* likewise. If NULL, every argument must be a flag */
    const char *command_noun;            /* what an error calls a command */
};

/*
 * Stores every option's value, moves the words, which are the arguments that are not flags, to the
 * front of argv, and returns their number. Exits after --help, --version or a shell's question, and
 * with EXIT_USAGE after printing what is wrong.
 */
unsigned options_parse(const struct program *program, int argc, char **argv);

/* Whether a flag or a variable set the option that is stored there, if only to its default. */
bool options_was_given(const struct program *program, const void *value);

/* Logs each KVRING_ variable that is not in the table. */
void options_warn_of_unknown_variables(const struct program *program);

/* The command that the words name. Exits with EXIT_USAGE if none does, or its words do not fit. */
const struct command_spec *options_command(const struct program *program, unsigned count,
                                           char **words);

struct option_text {
    char text[1024];
};

/* An option's present value, as a user would type it. Empty if it has none. */
struct option_text options_show(const struct option_spec *option);

/* Prints what is wrong, and exits with EXIT_USAGE. */
__attribute__((noreturn, format(printf, 2, 3))) void options_refuse(const struct program *program,
                                                                    const char *format, ...);
