#include "base/options.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/completion.h"
#include "base/invariant.h"
#include "base/log.h"
#include "base/text.h"
#include "base/units.h"
#include "base/util.h"
#include "base/version.h"

#define PREFIX "KVRING_"
#define MAX_OPTIONS 128
#define COMMAND_COLUMNS 15

struct word {
    char text[96];
};

void options_refuse(const struct program *program, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    text_print_error(program->name, format, arguments);
    va_end(arguments);
    exit(EXIT_USAGE);
}

static struct word word_until(const char *text, const char *stops)
{
    struct word word;
    text_copy(word.text, MIN(strcspn(text, stops) + 1, sizeof word.text), text);
    return word;
}

static struct word flag_of(const struct option_spec *option)
{
    struct word flag;
    snprintf(flag.text, sizeof flag.text, "--%s", option->name);
    return flag;
}

static struct word variable_of(const struct option_spec *option)
{
    struct word variable;
    snprintf(variable.text, sizeof variable.text, PREFIX "%s", option->name);
    for (char *at = variable.text; *at; at++)
        *at = (char)(*at == '-' ? '_' : toupper((unsigned char)*at));
    return variable;
}

static const struct option_spec *nearest_option(const struct program *program, const char *typed,
                                                struct word (*spell)(const struct option_spec *))
{
    const struct option_spec *nearest = program->options;
    for (const struct option_spec *option = nearest; option->name; option++) {
        if (text_distance(typed, spell(option).text) < text_distance(typed, spell(nearest).text))
            nearest = option;
    }
    return nearest;
}

/* The position of `word` in "a|b|c". */
static unsigned choose(const struct program *program, const char *what, const char *word,
                       const char *choices)
{
    struct units_text typed = units_trim(word);
    struct word nearest = {""};
    unsigned least = UINT_MAX;
    unsigned position = 0;
    for (const char *at = choices; *at; position++) {
        struct word choice = word_until(at, "|");
        unsigned distance = text_distance(typed.text, choice.text);
        if (distance == 0)
            return position;
        if (distance < least) {
            least = distance;
            nearest = choice;
        }
        at += strlen(choice.text);
        at += *at == '|';
    }
    options_refuse(program, "%s '%s' is not one of %s; did you mean %s?", what, typed.text, choices,
                   nearest.text);
}

__attribute__((format(printf, 2, 3))) static void append(struct option_text *to, const char *format,
                                                         ...)
{
    size_t length = strlen(to->text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(to->text + length, sizeof to->text - length, format, arguments);
    va_end(arguments);
}

const struct command_spec *options_command(const struct program *program, unsigned count,
                                           char **words)
{
    struct option_text names = {""}, what = {""};
    for (const struct command_spec *command = program->commands; command->name; command++)
        append(&names, "%s%s", *names.text ? "|" : "", command->name);
    if (count == 0)
        options_refuse(program, "give a %s: %s. See --help", program->command_noun, names.text);
    append(&what, "the %s", program->command_noun);
    const struct command_spec *command =
        &program->commands[choose(program, what.text, words[0], names.text)];
    if (count - 1 < command->least_words || count - 1 > command->most_words)
        options_refuse(program, "write it as: %s %s %s", program->name, command->name,
                       command->arguments ? command->arguments : "[OPTION]...");
    return command;
}

static struct units_text format_number(enum option_type type, uint64_t value)
{
    if (type == OPTION_SIZE)
        return units_format_size(value);
    if (type == OPTION_DURATION)
        return units_format_duration(value);
    struct units_text count;
    snprintf(count.text, sizeof count.text, "%" PRIu64, value);
    return count;
}

struct option_text options_show(const struct option_spec *option)
{
    struct option_text shown = {""};
    if (option->type == OPTION_TEXT) {
        const char *text = *(const char **)option->value;
        append(&shown, "%s", text ? text : "");
    } else if (option->type == OPTION_LIST) {
        const struct option_list *list = option->value;
        for (unsigned i = 0; i < list->count; i++)
            append(&shown, "%s%s", i ? "," : "", list->items[i]);
    } else if (option->type == OPTION_SWITCH) {
        append(&shown, "%s", *(bool *)option->value ? "on" : "off");
    } else if (option->type == OPTION_CHOICE) {
        const char *choice = option->argument;
        for (unsigned i = 0; i < *(unsigned *)option->value; i++)
            choice += strcspn(choice, "|") + 1;
        append(&shown, "%s", word_until(choice, "|").text);
    } else if (*(uint64_t *)option->value || option->fallback) {
        append(&shown, "%s", format_number(option->type, *(uint64_t *)option->value).text);
    }
    return shown;
}

static int set_number(const struct option_spec *option, const char *text, struct error *error,
                      int (*parse)(const char *, uint64_t *, struct error *))
{
    uint64_t *value = option->value;
    int code = parse(text, value, error);
    if (code == 0 && *value < option->least)
        return FAIL(error, ERANGE, "'%s' is too small; the least is %s", text,
                    format_number(option->type, option->least).text);
    if (code == 0 && option->most && *value > option->most)
        return FAIL(error, ERANGE, "'%s' is too large; the most is %s", text,
                    format_number(option->type, option->most).text);
    return code;
}

static int extend_list(struct option_list *list, const char *text, struct error *error)
{
    for (const char *at = text; *(at += strspn(at, ", ")); at += strcspn(at, ",")) {
        if (list->count == OPTION_LIST_MAX)
            return FAIL(error, E2BIG, "has more than %d values", OPTION_LIST_MAX);
        list->items[list->count] = strndup(at, strcspn(at, ",")); /* lives until exit */
        if (!list->items[list->count++])
            return FAIL_MEMORY(error);
    }
    return 0;
}

static void set(const struct program *program, const struct option_spec *option,
                const char *spelled, const char *text)
{
    struct error error;
    int code = 0;
    if (!*text)
        options_refuse(program, "%s is empty; give it a value or leave it out", spelled);
    switch (option->type) {
    case OPTION_TEXT:
        *(const char **)option->value = text;
        break;
    case OPTION_LIST:
        code = extend_list(option->value, text, &error);
        break;
    case OPTION_SIZE:
        code = set_number(option, text, &error, units_parse_size);
        break;
    case OPTION_DURATION:
        code = set_number(option, text, &error, units_parse_duration);
        break;
    case OPTION_COUNT:
        code = set_number(option, text, &error, units_parse_count);
        break;
    case OPTION_SWITCH:
        code = units_parse_switch(text, option->value, &error);
        break;
    case OPTION_CHOICE:
        *(unsigned *)option->value = choose(program, spelled, text, option->argument);
        break;
    }
    if (code != 0)
        options_refuse(program, "%s %s", spelled, error.text);
}

static void print_command(const struct command_spec *command)
{
    struct option_text typed = {""};
    append(&typed, "%s %s", command->name, command->arguments ? command->arguments : "");
    if (command->heading)
        printf("\n%s:\n", command->heading);
    if (strlen(typed.text) < COMMAND_COLUMNS)
        printf("  %-*s %s\n", COMMAND_COLUMNS, typed.text, command->help);
    else
        printf("  %s\n  %*s %s\n", typed.text, COMMAND_COLUMNS, "", command->help);
}

static void print_option(const struct option_spec *option)
{
    printf("  --%s %s  (%s)\n      ", option->name,
           option->argument ? option->argument : "[on|off]", variable_of(option).text);
    if (option->commands)
        printf("%s: ", option->commands);
    fputs(option->help, stdout);
    if (option->fallback)
        printf(" Default: %s.", option->fallback);
    putchar('\n');
}

static void print_help(const struct program *program)
{
    printf("Usage: %s %s\n", program->name, program->usage);
    for (const struct command_spec *command = program->commands; command && command->name;
         command++)
        print_command(command);
    printf("\nOptions:\n");
    for (const struct option_spec *option = program->options; option->name; option++)
        print_option(option);
    printf("  --completion " COMPLETION_SHELLS "\n"
           "      Print the script with which that shell completes this program's arguments.\n"
           "  --help\n  --version\n");
}

/* For the flag at argv[0]. */
static void answer_and_exit_if_asked(const struct program *program, char **argv)
{
    const char *joined = strchr(argv[0], '='), *value = joined ? joined + 1 : argv[1];
    if (strcmp(argv[0], "--help") == 0 || strcmp(argv[0], "-h") == 0)
        print_help(program);
    else if (strcmp(argv[0], "--version") == 0)
        printf("%s " KVRING_VERSION KVRING_BUILD_NOTE "\n", program->name);
    else if (strcmp(word_until(argv[0], "=").text, "--completion") != 0)
        return;
    else if (!value)
        options_refuse(program, "--completion needs a value: --completion " COMPLETION_SHELLS);
    else
        completion_print_script(program->name,
                                choose(program, "--completion", value, COMPLETION_SHELLS));
    exit(EXIT_SUCCESS);
}

static bool given[MAX_OPTIONS]; /* by a flag or a variable */

/* Takes the flag at argv[0], and its value. Returns how many arguments that was. */
static int take_flag(const struct program *program, char **argv)
{
    struct word flag = word_until(argv[0], "=");
    const struct option_spec *option = nearest_option(program, flag.text, flag_of);
    if (strcmp(flag.text, flag_of(option).text) != 0)
        options_refuse(program, "unknown flag %s; did you mean --%s? See --help", flag.text,
                       option->name);
    given[option - program->options] = true;

    const char *joined = strchr(argv[0], '=');
    if (joined) {
        set(program, option, flag.text, joined + 1);
        return 1;
    }
    struct error ignored;
    if (option->type == OPTION_SWITCH) {
        *(bool *)option->value = true;
        /* Without words of its own, a program has no other use for what follows. */
        if (argv[1] && argv[1][0] != '-' && !program->commands)
            set(program, option, flag.text, argv[1]);
        return argv[1] && units_parse_switch(argv[1], option->value, &ignored) == 0 ? 2 : 1;
    }
    if (!argv[1] || strncmp(argv[1], "--", 2) == 0)
        options_refuse(program, "%s needs a value: %s %s", flag.text, flag.text, option->argument);
    set(program, option, flag.text, argv[1]);
    return 2;
}

void options_warn_of_unknown_variables(const struct program *program)
{
    for (char **entry = environ; *entry; entry++) {
        if (strncmp(*entry, PREFIX, strlen(PREFIX)) != 0)
            continue;
        struct word name = word_until(*entry, "=");
        struct word nearest = variable_of(nearest_option(program, name.text, variable_of));
        /* Kubernetes sets these for a service whose name starts with kvring. */
        bool injected = strstr(name.text, "_SERVICE_") || strstr(name.text, "_PORT");
        if (!injected && strcmp(name.text, nearest.text) != 0)
            log_warning("ignoring the unknown variable %s; the nearest is %s", name.text,
                        nearest.text);
    }
}

unsigned options_parse(const struct program *program, int argc, char **argv)
{
    unsigned words = 0;
    bool only_words = false;
    memset(given, 0, sizeof given);
    if (argc > 2 && strcmp(argv[1], COMPLETION_QUESTION) == 0) {
        completion_answer(program, argv + 2);
        exit(EXIT_SUCCESS);
    }
    for (int i = 1; i < argc && strcmp(argv[i], "--") != 0; i++)
        answer_and_exit_if_asked(program, argv + i);
    for (int i = 1; i < argc;) {
        if (!only_words && strcmp(argv[i], "--") == 0) {
            only_words = true;
            i++;
        } else if (!only_words && argv[i][0] == '-' && argv[i][1])
            i += take_flag(program, argv + i);
        else if (program->commands)
            argv[words++] = argv[i++];
        else
            options_refuse(program, "unexpected argument '%s'; a value with a blank needs quotes",
                           argv[i]);
    }
    for (const struct option_spec *option = program->options; option->name; option++) {
        struct word variable = variable_of(option);
        const char *text = getenv(variable.text);
        INVARIANT(option - program->options < MAX_OPTIONS, "an option table is too long");
        if (given[option - program->options])
            continue;
        if (text && *text) {
            given[option - program->options] = true;
            set(program, option, variable.text, text);
        } else if (option->fallback) {
            set(program, option, option->name, option->fallback);
        }
    }
    return words;
}

bool options_was_given(const struct program *program, const void *value)
{
    const struct option_spec *option = program->options;
    while (option->name && option->value != value)
        option++;
    return option->name && given[option - program->options];
}
