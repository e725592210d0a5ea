/* Answers ipcctl's commands, on the thread of the connection that brought them. */
#pragma once

#include "sidecar/admin/parts.h"

/* A `struct command_handler`, whose context is the `struct admin`. */
int admin_answer(void *admin, const struct connection *connection, const struct message *command,
                 struct error *error);

/* The answer to a command, as the admin socket gives it. The caller owns the result. */
int admin_ask(struct admin *admin, const char *name, json_t **result, struct error *error);
