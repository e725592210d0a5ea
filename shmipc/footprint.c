#include "shmipc/footprint.h"

#include <stdlib.h>

/* What a run touches in all its blocks. */
struct interval {
    uint32_t region;
    uint64_t start, end;
};

static int compare_starts(const void *left_interval, const void *right_interval)
{
    const struct interval *left = left_interval, *right = right_interval;
    if (left->region != right->region)
        return left->region < right->region ? -1 : 1;
    return (left->start > right->start) - (left->start < right->start);
}

static uint64_t union_bytes(struct interval *intervals, uint32_t count)
{
    uint64_t bytes = 0, end = 0;
    qsort(intervals, count, sizeof *intervals, compare_starts);
    for (uint32_t i = 0; i < count; i++) {
        if (i == 0 || intervals[i].region != intervals[i - 1].region || intervals[i].start > end)
            end = intervals[i].start;
        bytes += MAX(intervals[i].end, end) - end;
        end = MAX(intervals[i].end, end);
    }
    return bytes;
}

/* The sum over blocks counts shared memory twice, and the union of the runs counts padding. */
uint64_t footprint_kv_bytes(const struct attach_spec *spec)
{
    struct interval *intervals = calloc(spec->run_count + 1, sizeof *intervals);
    unsigned __int128 sum = 0;
    uint32_t count = 0;
    if (!intervals)
        return 0;
    for (uint32_t g = 0; g < spec->group_count; g++) {
        const struct group_spec *group = &spec->groups[g];
        for (const struct run_spec *run = group->runs; run < group->runs + group->run_count;
             run++) {
            int64_t low, high;
            sum += (unsigned __int128)run_bytes(run) * group->block_count;
            if (run_reach(run, group->block_count, &low, &high))
                intervals[count++] = (struct interval){run->region, run->offset + (uint64_t)low,
                                                       run->offset + (uint64_t)high};
        }
    }
    uint64_t bytes = union_bytes(intervals, count);
    free(intervals);
    return (uint64_t)MIN(sum, bytes);
}

static bool continues(const struct run_spec *last, const struct run_spec *run)
{
    return run_is_one_row(last) && run_is_one_row(run) && run->region == last->region &&
           run->block_stride == last->block_stride && run->offset == last->offset + run_bytes(last);
}

uint64_t footprint_piece_bytes(const struct attach_spec *spec)
{
    uint64_t bytes = 0, pieces = 0;
    for (uint32_t g = 0; g < spec->group_count; g++) {
        const struct group_spec *group = &spec->groups[g];
        for (const struct run_spec *run = group->runs; run < group->runs + group->run_count;
             run++) {
            bytes += run_bytes(run);
            if (run == group->runs || !continues(run - 1, run))
                pieces += run_is_one_row(run) ? 1 : run->repeat;
        }
    }
    return bytes / MAX(pieces, 1);
}
