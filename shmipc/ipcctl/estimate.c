/* `ipcctl estimate`: each tenant's hit ratio at other sizes, or why there is none yet. */
#include <stdio.h>

#include "base/json.h"
#include "base/show.h"
#include "shmipc/ipcctl/ipcctl.h"

static struct cell size_of(const json_t *row, const char *times, const char *bytes)
{
    struct cell cell = {"none"};
    if (json_count(row, bytes))
        snprintf(cell.text, sizeof cell.text, "%.64s (%gx)", show_field(row, bytes).text,
                 json_number_value(json_object_get(row, times)));
    return cell;
}

static void show_sizes(const json_t *sizes)
{
    json_t *table = json_array();
    const json_t *row;
    size_t i;
    json_array_foreach (sizes, i, row) {
        char hit[16];
        snprintf(hit, sizeof hit, "%.1f%%", json_number_value(json_object_get(row, "hit_percent")));
        json_array_append_new(
            table, json_pack("{sssssssO}", "ram", size_of(row, "ram_times", "ram_bytes").text,
                             "ssd", size_of(row, "ssd_times", "ssd_bytes").text, "hit", hit,
                             "has_filled", json_object_get(row, "has_filled")));
    }
    show_table(table, "ram ssd hit has_filled");
    json_decref(table);
}

static void show_tenant(const json_t *tenant)
{
    const char *state = json_text(tenant, "state");
    printf("tenant %s: %s lookups of %s keys, of which %s were sampled",
           json_text(tenant, "tenant"), show_field(tenant, "lookups").text,
           show_field(tenant, "lookup_keys").text, show_field(tenant, "sampled_keys").text);
    if (json_count(tenant, "lookup_keys"))
        printf("; %.1f%% hit", json_number_value(json_object_get(tenant, "measured_hit_percent")));
    if (json_count(tenant, "lost_requests"))
        printf("; %s requests were lost", show_field(tenant, "lost_requests").text);
    putchar('\n');
    if (strcmp(state, "ready") == 0)
        show_sizes(json_object_get(tenant, "sizes"));
    else if (strcmp(state, "overloaded") == 0)
        puts("The estimate could not keep up. Use `ipcctl record` and `kvring-bench size`.");
    else
        puts("There is too little traffic to tell.");
}

void estimate_show(json_t *answer)
{
    const json_t *tenant;
    size_t i;
    json_array_foreach (json_object_get(answer, "tenants"), i, tenant) {
        if (i > 0)
            putchar('\n');
        show_tenant(tenant);
    }
    if (json_is_true(json_object_get(answer, "is_behind")))
        puts("The latest requests have yet to be counted.");
}
