/* The plot of `kvring-bench size`, which gnuplot draws as SVG. For the main thread. */
#pragma once

#include <jansson.h>

/* Exits if gnuplot is missing, so that no one waits for the replays to learn that. */
void plot_require_gnuplot(void);

/* `rows` has `width` RAM sizes, rising, for each SSD size in turn. It stays the caller's. */
void plot_sizes(const char *path, const json_t *rows, size_t width, double most_percent);
