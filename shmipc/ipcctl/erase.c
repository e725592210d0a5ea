/* `ipcctl erase`. */
#include <errno.h>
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

int erase_run(const struct settings *settings, struct error *error)
{
    char *order = NULL;
    json_t *answer = NULL;
    int code = write_order(settings, &order, error);
    if (code == 0)
        code = sidecar_ask(settings, "erase", order, (int64_t)settings->timeout_ns + ANSWER_NS,
                           &answer, error);
    if (code == 0 && settings->as_json)
        show_json(answer);
    else if (code == 0)
        show_fields(answer);
    json_decref(answer);
    free(order);
    return code;
}
