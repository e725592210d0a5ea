/*
 * Completion for shells. A shell's script knows nothing of the program: at each Tab it asks the
 * program, which answers from its option table. So the two cannot disagree. For the main thread.
 */
#pragma once

#include "base/options.h"

#define COMPLETION_SHELLS "bash|zsh"
/* The first argument of a script's question. The words of the line follow, up to the cursor. */
#define COMPLETION_QUESTION "--complete"

/* `shell` is a position in COMPLETION_SHELLS. */
void completion_print_script(const char *program_name, unsigned shell);

/*
 * `words` ends with the one to complete, which may be empty, and then NULL. Prints the line
 * ":files" or ":folders", or a line "WORD:HELP" for each word that may stand there. The shell picks
 * those that begin with what was typed. After "--flag=" they are values of that flag.
 */
void completion_answer(const struct program *program, char **words);
