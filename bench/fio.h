/*
 * fio as the measure of what the disk can do. No one setting is the fastest on every disk, so each
 * round runs several, and the best median is the baseline. For the benchmark's main thread.
 */
#pragma once

#include "bench/bench.h"

#define FIO_SETTINGS 6

enum fio_direction {
    FIO_WRITE,
    FIO_READ,
    FIO_DIRECTIONS
};

struct fio {
    const char *folder; /* the caller's, who also removes fio's file from it */
    uint64_t bytes, block_bytes;
    bool works;
    struct samples rates[FIO_SETTINGS][FIO_DIRECTIONS];
};

/* Writes the file once, so that no measured write allocates. Finds out whether fio runs here. */
void fio_prepare(struct fio *fio);
void fio_run_round(struct fio *fio);

/* Adds the rate of the best setting and returns its median in GB/s, or 0 if fio did not run. */
double fio_report_best(struct fio *fio, enum fio_direction direction, json_t *report);
/* Adds every setting's rates under "fio", and frees them. */
void fio_report_each(struct fio *fio, json_t *report);
