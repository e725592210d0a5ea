#include "shmipc/ipcctl/withhold.h"

#include <stdio.h>

#include "base/json.h"
#include "base/options.h"

#define WORD_ENDS " \"'"
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
/* How an error quotes Valkey, whose words can repeat a command with its keys. */
#define QUOTATION " said: "
/* What stands between a factor's name and its values, where an attach is refused for them. */
#define FACTOR_VALUE "' is '"
#define CUT "..."

static const char *const fields[] = {
    /* Words of our own. */
    "version", "boot_id", "time", "level", "eviction", "role", "memory", "state", "cause", "op",
    "io", "method", "copy_method", "save_method", "chosen_by", "kind", "transport", "encryption",
    "directory_encryption", "check", "verdict", "format",
    /* Names and addresses. */
    "tenant", "share", "instance", "model", "namespace", "what", "socket", "admin_socket", "file",
    "path", "address", "directory", "name", "uuid", "gid", "partition_key",
    /* Sentences, and samples of metrics. */
    "error", "problem", "problems", "warnings", "note", "last_error", "staged_because",
    "no_batch_because", "detail", "fix", "message", "metrics", NULL};

/* An engine may make a factor of anything, such as a salt. The rest are the geometry's names. */
static const char *const factors[] = {"engine",
                                      "model",
                                      "class",
                                      "dtype",
                                      "kv_dtype",
                                      "attention",
                                      "block_size",
                                      "tp",
                                      "pp",
                                      "dcp",
                                      "pcp",
                                      "hybrid_manager",
                                      "tenant",
                                      "shards",
                                      "groups",
                                      "a group's span",
                                      "a group's window",
                                      "segments a block",
                                      "a segment's bytes",
                                      "the tensors' type, shape or axis order",
                                      NULL};

static bool is_listed(const char *const *list, const char *name)
{
    while (*list && strcmp(*list, name) != 0)
        list++;
    return *list != NULL;
}

/* A model's name can be a URL with a login or a signature, or the end of one. */
static bool may_hold_credentials(const char *word, size_t length)
{
    bool is_directory = strncmp(word, "kvring", 6) == 0 || strncmp(word, "redis", 5) == 0 ||
                        strncmp(word, "valkey", 6) == 0;
    const char *query = memchr(word, '?', length);
    return memchr(word, '@', length) ||
           (length > strlen(CUT) && strncmp(word, CUT, strlen(CUT)) == 0) ||
           (query && memchr(query, '=', length - (size_t)(query - word))) ||
           (!is_directory && memmem(word, length, "://", 3));
}

static void copy_harmless_words(const char *text, FILE *out)
{
    const char *quotation = strstr(text, QUOTATION), *end = text + strlen(text);
    if (quotation) {
        end = quotation + strlen(QUOTATION);
        end += strspn(end, LETTERS " ,.");
    }
    const char *value = strstr(text, FACTOR_VALUE);
    if (value && value < end)
        end = value + strlen(FACTOR_VALUE);
    for (const char *at = text; at < end;) {
        size_t length = strchr(WORD_ENDS, *at) ? 1 : strcspn(at, WORD_ENDS);
        if (at + length > end)
            break;
        if (may_hold_credentials(at, length))
            fputs(OPTION_WITHHELD, out);
        else
            fwrite(at, 1, length, out);
        at += length;
    }
    if (*end)
        fputs(OPTION_WITHHELD, out);
}

static void withhold_text(json_t *text, bool is_allowed)
{
    char *kept = NULL;
    size_t bytes;
    FILE *out = is_allowed ? open_memstream(&kept, &bytes) : NULL;
    if (out)
        copy_harmless_words(json_string_value(text), out);
    if ((!out || fclose(out) != 0 || json_string_set(text, kept) != 0) &&
        json_string_set(text, OPTION_WITHHELD) != 0)
        abort(); /* out of memory, with the secret still in place */
    free(kept);
}

/* `allowed` lists the names whose text stays. NULL allows all. */
// NOLINTNEXTLINE(misc-no-recursion): jansson's parser bounds the depth
static void withhold_in(const char *name, json_t *value, const char *const *allowed)
{
    const char *key;
    json_t *item;
    size_t i;
    if (json_is_string(value))
        withhold_text(value, !allowed || is_listed(allowed, name));
    json_array_foreach (value, i, item)
        withhold_in(name, item, allowed);
    json_object_foreach (value, key, item) {
        if (strcmp(name, "factors") == 0)
            withhold_in(key, item, factors);
        else if (strcmp(key, "here") == 0 || strcmp(key, "there") == 0)
            withhold_in(json_text(value, "what"), item, factors);
        else
            withhold_in(key, item, allowed);
    }
}

void withhold_secrets(json_t *report)
{
    const char *name;
    json_t *section;
    json_object_foreach (report, name, section) {
        /* host.c reads only what it lists, and the sidecar has a list for its settings. */
        if (strcmp(name, "host") != 0 && strcmp(name, "process") != 0)
            withhold_in(name, section, strcmp(name, "settings") == 0 ? NULL : fields);
    }
}
