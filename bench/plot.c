#include "bench/plot.h"

#include <math.h>
#include <stdio.h>

#include "base/json.h"
#include "base/show.h"
#include "bench/server.h"

/* The colours can be told apart by the colour-blind. */
static const char style[] =
    "set terminal svg size 720,400 font 'sans-serif,13' background 'white' noenhanced\n"
    "set linetype 1 linecolor '#0072b2'\n"
    "set linetype 2 linecolor '#d55e00'\n"
    "set linetype 3 linecolor '#009e73'\n"
    "set linetype 4 linecolor '#cc79a7'\n"
    "set linetype 5 linecolor '#e69f00'\n"
    "set style data linespoints\n"
    "set border 3\n"
    "set tics nomirror out\n"
    "set grid ytics linetype 1 linecolor '#dddddd'\n"
    "set key outside right top reverse Left invert\n"
    "set logscale x 2\n"
    "set xlabel 'RAM'\n"
    "set ylabel 'Blocks that hit'\n"
    "set format y '%.0f%%'\n";

/* Closes the script. The picture is in the file that it returns. */
static FILE *run_gnuplot(FILE *script)
{
    FILE *picture = must_open_temporary();
    rewind(script);
    int status = child_run((const char *[]){"gnuplot", "--default-settings", NULL}, fileno(script),
                           fileno(picture));
    if (status == NOT_INSTALLED)
        die("--plot needs gnuplot on the PATH; on Debian, run: apt-get install gnuplot-nox");
    if (status != 0)
        die("--plot: gnuplot failed with status %d", status);
    fclose(script);
    rewind(picture);
    return picture;
}

void plot_require_gnuplot(void)
{
    fclose(run_gnuplot(must_open_temporary()));
}

static double ram_bytes_of(const json_t *rows, size_t index)
{
    return (double)json_count(json_array_get(rows, index), "ram_bytes");
}

static void write_axes(FILE *script, const json_t *rows, size_t width, double most_percent)
{
    fprintf(script, "set xrange [%f:%f]\nset yrange [0:%f]\nset xtics (",
            ram_bytes_of(rows, 0) / 1.2, ram_bytes_of(rows, width - 1) * 1.2,
            10 * floor(most_percent / 10) + 10);
    for (size_t i = 0; i < width; i++)
        fprintf(script, "%s'%s' %f", i ? ", " : "",
                show_field(json_array_get(rows, i), "ram_bytes").text, ram_bytes_of(rows, i));
    fputs(")\n", script);
}

static void write_curves(FILE *script, const json_t *rows, size_t width, double most_percent)
{
    fputs("plot ", script);
    for (size_t first = 0; first < json_array_size(rows); first += width) {
        const json_t *row = json_array_get(rows, first);
        fprintf(script, "'-' linewidth 2 pointtype 7 pointsize 0.5 title 'SSD: %s', ",
                json_count(row, "ssd_bytes") ? show_field(row, "ssd_bytes").text : "none");
    }
    fprintf(script, "%f dashtype 2 linecolor '#555555' title 'Without limit'\n", most_percent);
    for (size_t i = 0; i < json_array_size(rows); i++)
        fprintf(script, "%f %f\n%s", ram_bytes_of(rows, i),
                json_real_value(json_object_get(json_array_get(rows, i), "hit_percent")),
                (i + 1) % width ? "" : "e\n");
}

/* gnuplot would not report a full disk, so it is not given the file itself. */
static void save(FILE *picture, const char *path)
{
    FILE *file = fopen(path, "we");
    for (int byte; file && (byte = getc(picture)) != EOF;)
        putc(byte, file);
    if (!file || ferror(file) || fclose(file) != 0)
        die("--plot: cannot write %s: %m", path);
    fclose(picture);
}

void plot_sizes(const char *path, const json_t *rows, size_t width, double most_percent)
{
    FILE *script = must_open_temporary();
    fputs(style, script);
    write_axes(script, rows, width, most_percent);
    write_curves(script, rows, width, most_percent);
    save(run_gnuplot(script), path);
}
