#include "bench/fio.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "bench/server.h"

#define JOBS_SHARE_BYTES (16 * MIB) /* the file is a multiple, so each job has whole requests */

static const char *const direction_names[FIO_DIRECTIONS] = {"write", "read"};

static const struct setting {
    const char *name;
    unsigned jobs, depth;
    uint64_t request_bytes; /* 0: a block */
    bool huge_pages;
} settings[FIO_SETTINGS] = {
    {"a block a request, small pages", 1, 0, 0, false},
    {"a block a request", 1, 0, 0, true},
    {"1 job, 8 x 1 MiB", 1, 8, MIB, true},
    {"1 job, 32 x 4 MiB", 1, 32, 4 * MIB, true},
    {"2 jobs, 32 x 512 KiB", 2, 32, 512 * KIB, true},
    {"4 jobs, 4 x 4 MiB", 4, 4, 4 * MIB, true},
};

/* As many bytes in flight as an SSD ring has, within the usual length of a disk's queue. */
static unsigned depth_for_blocks(uint64_t block_bytes)
{
    return (unsigned)MAX(MIN(32 * MIB / block_bytes, 256), 1);
}

static void write_job(FILE *job, const struct fio *fio, const struct setting *setting,
                      enum fio_direction direction)
{
    uint64_t share_bytes = round_up(fio->bytes, JOBS_SHARE_BYTES) / setting->jobs;
    fprintf(job,
            "[disk]\nfilename=fio\nrw=%s\nnumjobs=%u\niodepth=%u\nbs=%" PRIu64 "\nsize=%" PRIu64
            "\noffset_increment=%" PRIu64 "\ngroup_reporting\nioengine=io_uring\ndirect=1\n"
            "fixedbufs\nregisterfiles\nscramble_buffers=0\ngtod_reduce=1\n",
            direction_names[direction], setting->jobs,
            setting->depth ? setting->depth : depth_for_blocks(fio->block_bytes),
            setting->request_bytes ? setting->request_bytes : round_up(fio->block_bytes, 4096),
            share_bytes, share_bytes);
}

/* In GB/s, or 0 if fio failed. */
static double run(const struct fio *fio, const struct setting *setting,
                  enum fio_direction direction)
{
    FILE *job = must_open_temporary(), *output = must_open_temporary();
    write_job(job, fio, setting, direction);
    rewind(job);
    /*
     * A disk takes only so many separate pieces of memory in a request, so the kernel splits one
     * from small pages. fio's own choices of huge pages need reserved ones; glibc's does not.
     */
    const char *pages = setting->huge_pages ? "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"
                                            : "GLIBC_TUNABLES=glibc.malloc.hugetlb=0";
    const char *arguments[] = {"env", "-C", fio->folder, pages, "fio", "--output-format=json",
                               "-",   NULL};
    double rate = 0;
    if (child_run(arguments, fileno(job), fileno(output)) == 0) {
        rewind(output);
        json_t *result = json_loadf(output, 0, NULL);
        json_unpack(result, "{s[{s{sF}}]}", "jobs", direction_names[direction], "bw_bytes", &rate);
        json_decref(result);
    }
    fclose(job);
    fclose(output);
    return rate / 1e9;
}

void fio_prepare(struct fio *fio)
{
    fio->works = run(fio, &settings[0], FIO_WRITE) > 0;
}

void fio_run_round(struct fio *fio)
{
    for (size_t i = 0; fio->works && i < FIO_SETTINGS; i++) {
        for (enum fio_direction direction = 0; direction < FIO_DIRECTIONS; direction++) {
            double rate = run(fio, &settings[i], direction);
            if (rate > 0)
                samples_add(&fio->rates[i][direction], rate);
        }
    }
}

static double median_of(struct samples *rates)
{
    return rates->count ? samples_quantile(rates, 0.5) : 0;
}

double fio_report_best(struct fio *fio, enum fio_direction direction, json_t *report)
{
    struct samples *best = &fio->rates[0][direction], copy = {0};
    for (size_t i = 1; i < FIO_SETTINGS; i++) {
        if (median_of(&fio->rates[i][direction]) > median_of(best))
            best = &fio->rates[i][direction];
    }
    char name[32];
    snprintf(name, sizeof name, "fio %s, GB/s", direction_names[direction]);
    if (best->count == 0) {
        json_object_set_new(report, name,
                            json_string("skipped: fio is missing or cannot run here"));
        return 0;
    }
    for (size_t i = 0; i < best->count; i++)
        samples_add(&copy, best->values[i]);
    return report_samples(report, name, &copy);
}

void fio_report_each(struct fio *fio, json_t *report)
{
    if (!fio->works)
        return;
    json_t *each = json_object();
    for (size_t i = 0; i < FIO_SETTINGS; i++) {
        json_t *rates = json_object();
        for (enum fio_direction direction = 0; direction < FIO_DIRECTIONS; direction++) {
            char name[32];
            snprintf(name, sizeof name, "%s, GB/s", direction_names[direction]);
            if (fio->rates[i][direction].count)
                report_samples(rates, name, &fio->rates[i][direction]);
            else
                json_object_set_new(rates, name, json_string("fio failed"));
        }
        json_object_set_new(each, settings[i].name, rates);
    }
    json_object_set_new(report, "fio", each);
}
