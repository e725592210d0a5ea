#include "sidecar/admin/difference.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/json.h"
#include "sidecar/store/store.h"

#define SHOWN_BYTES 200
#define SHOWN_BEFORE_BYTES 40 /* of long values, before the first byte that differs */

struct shown {
    char text[SHOWN_BYTES + 8];
};

static void put_from(json_t *object, const char *name, const char *value, size_t start)
{
    struct shown shown;
    if (value)
        snprintf(shown.text, sizeof shown.text, "%s%.*s%s", start ? "..." : "", SHOWN_BYTES,
                 value + start, strlen(value + start) > SHOWN_BYTES ? "..." : "");
    json_put_text(object, name, value ? shown.text : NULL);
}

/* True if they differ. */
static bool compare(json_t *list, const char *what, const char *here, const char *there)
{
    size_t equal = 0;
    while (here && there && here[equal] && here[equal] == there[equal])
        equal++;
    if (here && there && here[equal] == there[equal])
        return false;
    size_t start = equal > SHOWN_BYTES - SHOWN_BEFORE_BYTES ? equal - SHOWN_BEFORE_BYTES : 0;
    json_t *object = json_object();
    json_put_text(object, "what", what);
    put_from(object, "here", here, start);
    put_from(object, "there", there, start);
    json_array_append_new(list, object);
    return true;
}

static bool compare_numbers(json_t *list, const char *what, uint64_t here, uint64_t there)
{
    char texts[2][24];
    snprintf(texts[0], sizeof texts[0], "%" PRIu64, here);
    snprintf(texts[1], sizeof texts[1], "%" PRIu64, there);
    return compare(list, what, texts[0], texts[1]);
}

/* Both are sorted by name. */
static void compare_factors(json_t *list, const struct geometry *here, const struct geometry *there)
{
    const struct factor *left = here->factors, *left_end = left + here->factor_count;
    const struct factor *right = there->factors, *right_end = right + there->factor_count;
    while (left < left_end || right < right_end) {
        int order = left == left_end     ? 1
                    : right == right_end ? -1
                                         : strcmp(left->name, right->name);
        compare(list, order <= 0 ? left->name : right->name, order <= 0 ? left->value : NULL,
                order >= 0 ? right->value : NULL);
        left += order <= 0;
        right += order >= 0;
    }
}

/* Only the first difference, since the others mostly follow from it. */
static bool compare_group(json_t *list, const struct group_geometry *here,
                          const struct group_geometry *there, uint32_t shard_count)
{
    if (compare_numbers(list, "a group's span", here->span, there->span) ||
        compare_numbers(list, "a group's window", here->window, there->window))
        return true;
    for (uint32_t shard = 0; shard < shard_count; shard++) {
        const struct stored_shape *left = &here->shapes[shard], *right = &there->shapes[shard];
        if (compare_numbers(list, "segments a block", left->segment_count, right->segment_count) ||
            compare(list, "the tensors' type, shape or axis order", here->formats[shard],
                    there->formats[shard]))
            return true;
        for (uint32_t i = 0; i < left->segment_count; i++) {
            if (left->segment_bytes[i] != right->segment_bytes[i])
                return compare_numbers(list, "a segment's bytes", left->segment_bytes[i],
                                       right->segment_bytes[i]);
        }
    }
    return false;
}

static void compare_geometries(json_t *list, const struct geometry *here,
                               const struct geometry *there)
{
    bool differ = compare_numbers(list, "shards", here->shard_count, there->shard_count) ||
                  compare_numbers(list, "groups", here->group_count, there->group_count);
    for (uint32_t g = 0; !differ && g < here->group_count; g++)
        differ = compare_group(list, &here->groups[g], &there->groups[g], here->shard_count);
}

static void compare_label(json_t *list, const struct geometry *here, const char *label)
{
    for (const struct factor *factor = here->factors; factor < here->factors + here->factor_count;
         factor++) {
        char ours[LABEL_VALUE_BYTES + 1], theirs[LABEL_VALUE_BYTES + 1];
        label_shorten(ours, factor->value);
        if (label_find(label, factor->name, theirs))
            compare(list, factor->name, ours, theirs);
        else if (label_is_whole(label))
            compare(list, factor->name, ours, NULL);
    }
}

json_t *difference_list(const char *tenant, const struct geometry *geometry,
                        const struct namespace_view *other)
{
    json_t *list = json_array();
    compare(list, "tenant", tenant, other->tenant);
    if (other->geometry) {
        compare_factors(list, geometry, other->geometry);
        compare_geometries(list, geometry, other->geometry);
    } else {
        compare_label(list, geometry, other->label);
    }
    return list;
}
