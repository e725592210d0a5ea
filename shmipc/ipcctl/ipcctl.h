/* How ipcctl reaches a sidecar, and what its commands were told. */
#pragma once

#include <stdbool.h>

#include "base/options.h"
#include "shmipc/command.h"
#include "shmipc/endpoint.h"
#include "shmipc/ipcctl/channels.h"

#define ANSWER_NS (5 * SECOND)

struct settings {
    const char *socket, *admin_socket;
    const char *argument; /* of the command; may be empty */
    char **words;         /* after the command's name */
    unsigned word_count;
    bool as_json;
    bool is_local, overwrites, is_forced;
    bool shows_annexes, stops_when_synced, runs_checks;
    uint64_t timeout_ns;
    struct option_list to;
    uint64_t limit_bytes;
    uint64_t client, last;
    uint64_t count, interval_ns, slower_than_ns, duration_ns;
};

int sidecar_connect(const struct settings *settings, struct error *error);

/* On a connection of its own. The caller owns the result. */
int sidecar_ask(const struct settings *settings, const char *command, const char *argument,
                int64_t timeout_ns, json_t **result, struct error *error);

/* The rows that `decoder` makes of the IPC rings. The caller owns them, after a failure too. */
int sidecar_decode(const struct settings *settings, channel_visitor *decoder, json_t **rows,
                   struct error *error);

/* The kvringd beside this program if there is one, or else its bare name, for the PATH. */
struct endpoint_path kvringd_path(void);

/* The commands that print for themselves. */
int top_run(const struct settings *settings, struct error *error);
int trace_run(const struct settings *settings, struct error *error);
int record_run(const struct settings *settings, struct error *error);
int report_run(const struct settings *settings, struct error *error);
int follow_run(const struct settings *settings, struct error *error);
int drain_run(const struct settings *settings, struct error *error);
int erase_run(const struct settings *settings, struct error *error);
int erasures_run(const struct settings *settings, struct error *error);
void why_show(json_t *instances);
void estimate_show(json_t *answer);
