/* `ipcctl top`: top.c takes the samples, and screen.c draws them. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

#define TOP_SAMPLES 512

enum series {
    SERIES_LOADED,
    SERIES_SAVED,
    SERIES_HIT_RATIO,
    SERIES_RING_DEPTH,
    SERIES_COUNT,
};

struct top {
    json_t *status;                            /* the latest; NULL before the first */
    json_t *clients;                           /* likewise, each with its rates */
    struct error problem;                      /* why the last sample failed, or empty */
    double samples[SERIES_COUNT][TOP_SAMPLES]; /* circular; NAN where there is no value */
    uint64_t sample_count;
};

struct figure {
    char text[80];
};

struct figure top_figure(enum series series, double value);

/* False if this is no terminal that can be drawn on. */
bool screen_open(void);
void screen_close(void);

/* Draws, and again on each resize, until the deadline. False if the user has quit. */
bool screen_show(const struct top *top, int64_t until_ns);
