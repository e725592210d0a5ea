/* `ipcctl why`: the sidecar's account of each engine's misses, in words and with advice. */
#include <stdio.h>

#include "base/json.h"
#include "base/show.h"
#include "shmipc/ipcctl/ipcctl.h"

static const char *advice_on(const char *cause)
{
    static const char *const advice[][2] = {
        {"never_saved", "new to this namespace, as far as this host remembers"},
        {"evicted", "stored once; raise --pool-size, the tenant's quota or --ssd-size"},
        {"shard_missing", "not every worker attached, or saved its part"},
        {"deadline", "a disk or another host took longer than the lookup's timeout"},
        {"being_saved", "asked for while they were still being saved"},
        {"no_room", "the pool, or the quota, was full of blocks in use"},
        {"read_failed", "a disk or a peer failed; see `ipcctl ssd` and `ipcctl peers`"},
        {"dropped", "removed by `ipcctl drop`"},
        {"refused", "the client holds too many hits that it has not released"},
        {"directory", "the directory did not answer, so no peer was asked; see `ipcctl status`"},
    };
    for (size_t i = 0; i < COUNT_OF(advice); i++) {
        if (strcmp(advice[i][0], cause) == 0)
            return advice[i][1];
    }
    return "";
}

/* Empty if the model has no name. */
static struct cell model_of(const json_t *object, const char *before, const char *after)
{
    struct cell cell = {""};
    if (*json_text(object, "model"))
        snprintf(cell.text, sizeof cell.text, "%s%.200s%s", before,
                 show_field(object, "model").text, after);
    return cell;
}

static void show_neighbour(const json_t *instance, const json_t *neighbour)
{
    const json_t *differences = json_object_get(neighbour, "differences"), *difference;
    size_t i;
    printf("  namespace %s%s is near: it holds %s of the last %s keys that were never saved here, "
           "and differs in\n",
           show_field(neighbour, "namespace").text, model_of(neighbour, " (", ")").text,
           show_field(neighbour, "missed_keys_held").text,
           show_field(instance, "missed_keys_compared").text);
    json_array_foreach (differences, i, difference)
        printf("    %s: %s here, %s there\n", json_text(difference, "what"),
               show_field(difference, "here").text, show_field(difference, "there").text);
    if (json_array_size(differences) == 0)
        printf("    something that the pool file does not keep, such as its shards or tensors\n");
}

static void show_instance(const json_t *instance)
{
    const json_t *item;
    size_t i;
    printf("%s (%stenant %s, namespace %s): %s of %s keys hit, in %s lookups\n",
           json_text(instance, "instance"), model_of(instance, "model ", ", ").text,
           json_text(instance, "tenant"), show_field(instance, "namespace").text,
           show_field(instance, "hit_keys").text, show_field(instance, "asked_keys").text,
           show_field(instance, "lookups").text);
    json_array_foreach (json_object_get(instance, "misses"), i, item) {
        struct cell cause = show_field(item, "cause");
        if (strchr(cause.text, '_'))
            *strchr(cause.text, '_') = ' ';
        if (json_count(item, "keys"))
            printf("  %-13s %9s keys  %s\n", cause.text, show_field(item, "keys").text,
                   advice_on(json_text(item, "cause")));
    }
    if (json_array_size(json_object_get(instance, "missing_shards")))
        printf("  shards %s have not attached, so nothing is saved or found\n",
               show_field(instance, "missing_shards").text);
    else if (!*json_text(instance, "namespace"))
        printf("  no worker has attached, so nothing is saved or found\n");
    if (json_array_size(json_object_get(instance, "unsaved_shards")))
        printf("  shards %s had not saved a block that the others had\n",
               show_field(instance, "unsaved_shards").text);
    if (json_is_null(json_object_get(instance, "near_namespaces")))
        printf("  there were too many namespaces to compare; ask for this instance alone\n");
    json_array_foreach (json_object_get(instance, "near_namespaces"), i, item)
        show_neighbour(instance, item);
}

void why_show(json_t *instances)
{
    for (size_t i = 0; i < json_array_size(instances); i++)
        show_instance(json_array_get(instances, i));
    if (json_array_size(instances) == 0)
        printf("No engine is attached. Does it have this socket, and may it write to it?\n");
}
