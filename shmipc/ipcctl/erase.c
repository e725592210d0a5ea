/* `ipcctl erase` and `ipcctl erasures`. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"
#include "base/show.h"
#include "shmipc/ipcctl/ipcctl.h"

static int write_order(const struct settings *settings, char **text, struct error *error)
{
    char **words = settings->words;
    bool is_tag = settings->word_count >= 2 && strcmp(words[0], "tag") == 0;
    if (!is_tag && (settings->word_count != 2 ||
                    (strcmp(words[0], "namespace") != 0 && strcmp(words[0], "tenant") != 0)))
        return FAIL(error, EINVAL,
                    "write it as: ipcctl erase namespace ID, ipcctl erase tenant NAME, or ipcctl "
                    "erase tag TAG [TENANT]");
    json_t *order = json_pack("{ss sb sb sb sI}", words[0], words[1], "local", settings->is_local,
                              "overwrite", settings->overwrites, "force", settings->is_forced,
                              "timeout_ns", (json_int_t)settings->timeout_ns);
    if (!order)
        return FAIL(error, EINVAL, "the %s is not UTF-8 text", words[0]);
    if (settings->word_count == 3)
        json_put_text(order, "tenant", words[2]);
    *text = json_dumps(order, JSON_COMPACT);
    json_decref(order);
    return *text ? 0 : FAIL_MEMORY(error);
}

static void show_confirmations(json_t *answer)
{
    json_t *hosts = json_incref(json_object_get(answer, "hosts"));
    json_object_del(answer, "hosts");
    json_object_del(answer, "problem");
    show_fields(answer);
    if (hosts) {
        putchar('\n');
        show_table(hosts, "host state reason");
    }
    json_decref(hosts);
}

/* Shows the answer in any case, and fails unless all have confirmed. */
static int await_confirmations(const struct settings *settings, const char *command,
                               const char *order, struct error *error)
{
    json_t *answer = NULL;
    int code = sidecar_ask(settings, command, order, (int64_t)settings->timeout_ns + ANSWER_NS,
                           &answer, error);
    if (code != 0)
        return code;
    if (!json_is_true(json_object_get(answer, "confirmed")))
        code = FAIL(error, EAGAIN, "%.440s. To ask again: ipcctl erasures %.32s",
                    json_text(answer, "problem"), json_text(answer, "erasure"));
    if (settings->as_json)
        show_json(answer);
    else
        show_confirmations(answer);
    fflush(stdout); /* before the error */
    json_decref(answer);
    return code;
}

int erase_run(const struct settings *settings, struct error *error)
{
    char *order = NULL;
    int code = write_order(settings, &order, error);
    if (code == 0)
        code = await_confirmations(settings, "erase", order, error);
    free(order);
    return code;
}

static int list_erasures(const struct settings *settings, struct error *error)
{
    json_t *rows = NULL;
    int code = sidecar_ask(settings, "erasures", "", ANSWER_NS, &rows, error);
    if (code == 0 && settings->as_json)
        show_json(rows);
    else if (code == 0)
        show_table(rows, "erasure made scope overwrite confirmed tenant tag_hash namespace");
    json_decref(rows);
    return code;
}

int erasures_run(const struct settings *settings, struct error *error)
{
    if (settings->word_count == 0)
        return list_erasures(settings, error);
    json_t *order = json_pack("{sI}", "timeout_ns", (json_int_t)settings->timeout_ns);
    json_put_text(order, "erasure", settings->argument);
    char *text = json_dumps(order, JSON_COMPACT);
    int code = text ? await_confirmations(settings, "erasures", text, error) : FAIL_MEMORY(error);
    json_decref(order);
    free(text);
    return code;
}
