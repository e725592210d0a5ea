#include "base/completion.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "base/units.h"

/* In both scripts, ` stands for the program's name. */
static const char bash_script[] =
    "# Completion of ` for bash, from: ` --completion bash\n"
    "_`() {\n"
    "    local line=${COMP_LINE:0:COMP_POINT} words=() i value word\n"
    "    # bash splits words at = and : too, so join those with no blank between them.\n"
    "    for ((i = 0; i <= COMP_CWORD; i++)); do\n"
    "        [[ $i == 0 || $line == [[:space:]]* ]] && words+=('')\n"
    "        line=${line#\"${line%%[![:space:]]*}\"}\n"
    "        words[-1]+=${line:0:${#COMP_WORDS[i]}}\n"
    "        line=${line:${#COMP_WORDS[i]}}\n"
    "    done\n"
    "    value=${words[-1]#--*=}\n"
    "    COMPREPLY=()\n"
    "    while IFS= read -r word; do\n"
    "        case $word in\n"
    "        :files) compopt -o default ;;\n"
    "        :folders) compopt -o dirnames ;;\n"
    "        \"$value\"*) COMPREPLY+=(\"${2%\"$value\"}${word%%:*}\") ;;\n"
    "        esac\n"
    "    done < <(\"${1/#\\~/$HOME}\" " COMPLETION_QUESTION " \"${words[@]:1}\" 2>/dev/null)\n"
    "}\n"
    "complete -F _` `\n";

static const char zsh_script[] =
    "#compdef `\n"
    "# Completion of ` for zsh, from: ` --completion zsh\n"
    "_`() {\n"
    "    local program=${${(Q)words[1]}/#\\~/$HOME}\n"
    "    local -a typed=(\"${(@Q)words[2,CURRENT-1]}\" \"${(Q)PREFIX}\")\n"
    "    local -a found=(${(f)\"$($program " COMPLETION_QUESTION " \"$typed[@]\" 2>/dev/null)\"})\n"
    "    [[ $PREFIX == --*=* ]] && compset -P 1 '*='\n"
    "    case $found[1] in\n"
    "    :files) _files ;;\n"
    "    :folders) _files -/ ;;\n"
    "    *) _describe ` found ;;\n"
    "    esac\n"
    "}\n"
    "# From a folder of $fpath, this file is the function's first call. Otherwise it is sourced.\n"
    "if [[ $funcstack[1] == _` && $zsh_eval_context[-1] != file ]]; then\n"
    "    _` \"$@\"\n"
    "else\n"
    "    compdef _` `\n"
    "fi\n";

void completion_print_script(const char *program_name, unsigned shell)
{
    static const char *const scripts[] = {bash_script, zsh_script};
    for (const char *at = scripts[shell]; *at; at++) {
        if (*at == '`')
            fputs(program_name, stdout);
        else
            putchar(*at);
    }
}

static bool is_word(const char *text, size_t length, const char *word)
{
    return strlen(word) == length && strncmp(text, word, length) == 0;
}

/* Takes the first word of each alternative in a text like "[FILE]" or "tenant NAME | tag TAG". */
static void offer_values(const char *shown)
{
    for (const char *at = shown; *(at += strspn(at, "| [")); at += strcspn(at, "|")) {
        size_t length = strcspn(at, "| ]");
        if (is_word(at, length, "PATH") || is_word(at, length, "FILE"))
            puts(":files");
        else if (is_word(at, length, "DIR"))
            puts(":folders");
        else if (!isupper((unsigned char)*at))
            printf("%.*s\n", (int)length, at);
    }
}

static void offer_values_of(const struct option_spec *option)
{
    offer_values(option->type == OPTION_SWITCH ? "on|off" : option->argument);
}

static bool heeds(const struct command_spec *command, const struct option_spec *option)
{
    if (!command || !option->commands)
        return true;
    for (const char *at = option->commands; *(at += strspn(at, ", ")); at += strcspn(at, ",")) {
        if (is_word(at, strcspn(at, ","), command->name))
            return true;
    }
    return false;
}

/* A menu has room for the first sentence of each one's help. */
static void offer_flags(const struct program *program, const struct command_spec *command)
{
    for (const struct option_spec *option = program->options; option->name; option++) {
        const char *end = strstr(option->help, ". ");
        int length = (int)(end ? (size_t)(end - option->help) + 1 : strlen(option->help));
        if (heeds(command, option))
            printf("--%s:%.*s\n", option->name, length, option->help);
    }
    puts("--completion:Print the script for a shell.\n--help:List the options.\n"
         "--version:Print the version.");
}

/* Of "--flag" or "--flag=value". NULL for any other word. */
static const struct option_spec *find_option(const struct program *program, const char *word)
{
    static const struct option_spec completion = {"completion", OPTION_CHOICE, NULL,
                                                  COMPLETION_SHELLS};
    if (strncmp(word, "--", 2) != 0)
        return NULL;
    const char *name = word + 2;
    for (const struct option_spec *option = program->options; option->name; option++) {
        if (is_word(name, strcspn(name, "="), option->name))
            return option;
    }
    return is_word(name, strcspn(name, "="), completion.name) ? &completion : NULL;
}

static const struct command_spec *find_command(const struct program *program, const char *word)
{
    for (const struct command_spec *command = program->commands; command && command->name;
         command++) {
        if (strcmp(word, command->name) == 0)
            return command;
    }
    return NULL;
}

/* What stands before the word to complete. */
struct line {
    const struct option_spec *flag; /* the last word, if its value may follow */
    const struct command_spec *command;
    unsigned word_count; /* with the command */
};

static bool takes(const struct option_spec *flag, const char *word)
{
    struct error ignored;
    return flag &&
           (flag->type != OPTION_SWITCH || units_parse_switch(word, &(bool){0}, &ignored) == 0);
}

static void read_word(const struct program *program, struct line *line, const char *word)
{
    bool is_value = takes(line->flag, word);
    line->flag = is_value || strchr(word, '=') ? NULL : find_option(program, word);
    if (!is_value && strncmp(word, "--", 2) != 0 && line->word_count++ == 0)
        line->command = find_command(program, word);
}

void completion_answer(const struct program *program, char **words)
{
    struct line line = {0};
    for (; words[1]; words++)
        read_word(program, &line, *words);
    const char *typed = *words;
    const struct option_spec *joined = strchr(typed, '=') ? find_option(program, typed) : NULL;
    /* After a switch, a command or its argument is likelier than on or off. */
    bool is_value = line.flag && (line.flag->type != OPTION_SWITCH ||
                                  (*typed != '-' && (!program->commands || *typed == 'o')));
    if (joined || is_value) {
        offer_values_of(joined ? joined : line.flag);
    } else if (*typed != '-' && program->commands && line.word_count == 0) {
        for (const struct command_spec *command = program->commands; command->name; command++)
            printf("%s:%s\n", command->name, command->help);
    } else if (*typed != '-' && line.word_count == 1 && line.command && line.command->arguments) {
        offer_values(line.command->arguments);
    } else if (!strchr(typed, '=')) {
        offer_flags(program, line.command);
    }
}
