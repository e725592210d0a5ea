/* Draws `ipcctl top` with curses. */
#define NCURSES_WIDECHAR 1

#include <curses.h>
#include <langinfo.h>
#include <locale.h>
#include <math.h>
#include <stdarg.h>
#include <unistd.h>
#include <wchar.h>

#include "base/json.h"
#include "base/show.h"
#include "base/util.h"
#include "shmipc/ipcctl/top.h"

#define MIN_GRAPH_COLUMNS 38
#define GRAPH_GAP 2
#define EIGHTHS 8
#define CLIENT_ROW "%6s %-10.10s %-9s %10s %10s %6s %6s  %s%s%s"

static bool has_unicode;

bool screen_open(void)
{
    setlocale(LC_CTYPE, "");
    has_unicode = strcmp(nl_langinfo(CODESET), "UTF-8") == 0;
    if (!isatty(STDOUT_FILENO) || !isatty(STDIN_FILENO) || !newterm(NULL, stdout, stdin))
        return false;
    cbreak();
    noecho();
    keypad(stdscr, true);
    curs_set(0);
    if (has_colors() && start_color() == OK && use_default_colors() == OK) {
        static const short colours[] = {COLOR_GREEN, COLOR_BLUE, COLOR_CYAN, COLOR_YELLOW};
        for (int series = 0; series < SERIES_COUNT; series++)
            init_pair((short)(series + 1), colours[series], -1);
    }
    return true;
}

void screen_close(void)
{
    endwin();
}

/* Cut at `width` cells. A character that the terminal cannot show becomes '?'. */
__attribute__((format(printf, 4, 5))) static void put(int row, int column, int width,
                                                      const char *format, ...)
{
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    mbstate_t state = {0};
    for (const char *at = text; *at && row < LINES;) {
        wchar_t character;
        size_t bytes = mbrtowc(&character, at, strlen(at), &state);
        if (bytes > MB_LEN_MAX || wcwidth(character) < 1) {
            character = L'?';
            bytes = bytes > MB_LEN_MAX ? 1 : bytes;
            state = (mbstate_t){0};
        }
        if ((width -= wcwidth(character)) < 0)
            return;
        mvaddnwstr(row, column, &character, 1);
        column += wcwidth(character);
        at += bytes;
    }
}

static double sample_at(const struct top *top, enum series series, int age)
{
    return (uint64_t)age < MIN(top->sample_count, TOP_SAMPLES)
               ? top->samples[series][(top->sample_count - 1 - (uint64_t)age) % TOP_SAMPLES]
               : NAN;
}

static void draw_bar(int bottom, int column, int height, double share)
{
    static const char *const cells[2][EIGHTHS] = {
        [false] = {"_", "_", ".", ".", ":", ":", "#", "#"},
        [true] = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"},
    };
    /* A thin line tells a value of 0 from none. */
    int left = MAX((int)(share * height * EIGHTHS + 0.5), 1);
    for (int row = bottom; left > 0; row--, left -= EIGHTHS)
        put(row, column, 1, "%s", cells[has_unicode][MIN(left, EIGHTHS) - 1]);
}

static void draw_graph(const struct top *top, enum series series, int row, int column, int width,
                       int height)
{
    static const char *const titles[SERIES_COUNT] = {"load", "save", "hit ratio", "ring depth"};
    double scale = 1;
    for (int age = 0; age < width; age++)
        scale = sample_at(top, series, age) > scale ? sample_at(top, series, age) : scale;
    struct figure most = top_figure(series, scale);
    int max_width = (int)strlen(most.text) + 4;
    put(row, column + MAX(width - max_width, 0), width, "top %s", most.text);
    attron(A_BOLD);
    put(row, column, width, "%s %s ", titles[series],
        top_figure(series, sample_at(top, series, 0)).text);
    attrset(COLOR_PAIR((int)series + 1));
    for (int age = 0; age < width; age++) {
        if (!isnan(sample_at(top, series, age)))
            draw_bar(row + height, column + width - 1 - age, height,
                     sample_at(top, series, age) / scale);
    }
    attrset(A_NORMAL);
}

/* These three return the next free row. */
static int draw_graphs(const struct top *top, int row)
{
    int across = 4;
    while (across > 1 && COLS < across * MIN_GRAPH_COLUMNS)
        across /= 2;
    int down = SERIES_COUNT / across;
    int width = (COLS - (across - 1) * GRAPH_GAP) / across;
    int height = MAX(MIN(LINES / 2 / down - 2, 8), 1);
    for (int series = 0; series < SERIES_COUNT; series++)
        draw_graph(top, (enum series)series, row + series / across * (height + 2),
                   series % across * (width + GRAPH_GAP), width, height);
    return row + down * (height + 2);
}

static int draw_problems(const struct top *top, int row)
{
    const json_t *problems = json_object_get(top->status, "problems");
    const json_t *warnings = json_object_get(top->status, "warnings");
    attron(A_REVERSE);
    if (*top->problem.text)
        put(row++, 0, COLS, "%s", top->problem.text);
    for (size_t i = 0; i < MIN(json_array_size(problems), 3); i++)
        put(row++, 0, COLS, "%s", json_string_value(json_array_get(problems, i)));
    attroff(A_REVERSE);
    for (size_t i = 0; i < MIN(json_array_size(warnings), 2); i++)
        put(row++, 0, COLS, "%s", json_string_value(json_array_get(warnings, i)));
    return row;
}

static int draw_summary(const struct top *top)
{
    const json_t *status = top->status, *counters = json_object_get(status, "counters");
    const json_t *pool = json_object_get(status, "pool");
    bool is_warming = pool && json_count(pool, "ready_bytes") < json_count(status, "pool_bytes");
    put(0, 0, COLS, "kvring %s  up %s  %s  (q quits)", json_text(status, "version"),
        show_field(status, "uptime_seconds").text, json_text(status, "socket"));
    put(1, 0, COLS, "RAM %s of %s%s%s  blocks %s  evicted %s  clients %s",
        show_field(status, "used_bytes").text, show_field(status, "pool_bytes").text,
        is_warming ? ", ready " : "", is_warming ? show_field(pool, "ready_bytes").text : "",
        show_field(status, "blocks").text, show_field(counters, "evicted_blocks").text,
        show_field(status, "clients").text);
    put(2, 0, COLS, "blocks hit: RAM %s  SSD %s  peer RAM %s  peer SSD %s",
        show_field(counters, "ram_hit_blocks").text, show_field(counters, "ssd_hit_blocks").text,
        show_field(counters, "peer_ram_hit_blocks").text,
        show_field(counters, "peer_ssd_hit_blocks").text);
    return draw_problems(top, 3) + 1;
}

static void draw_clients(const json_t *clients, int row)
{
    attron(A_REVERSE);
    put(row++, 0, COLS, CLIENT_ROW "%*s", "CLIENT", "TENANT", "MEMORY", "LOAD", "SAVE", "HIT",
        "DEPTH", "MODEL", ": ", "INSTANCE", COLS, "");
    attroff(A_REVERSE);
    for (size_t i = 0; i < json_array_size(clients) && row < LINES; i++, row++) {
        const json_t *client = json_array_get(clients, i);
        const char *model = json_text(client, "model");
        if (row == LINES - 1 && i + 1 < json_array_size(clients))
            put(row, 0, COLS, "and %zu more", json_array_size(clients) - i);
        else
            put(row, 0, COLS, CLIENT_ROW, show_field(client, "client").text,
                json_text(client, "tenant"), json_text(client, "memory"),
                show_field(client, "load").text, show_field(client, "save").text,
                show_field(client, "hit").text, show_field(client, "depth").text, model,
                *model ? ": " : "", json_text(client, "instance"));
    }
}

bool screen_show(const struct top *top, int64_t until_ns)
{
    do {
        erase();
        draw_clients(top->clients, draw_graphs(top, draw_summary(top)));
        timeout(clock_poll_ms(until_ns));
        int key = getch();
        if (key == 'q' || key == 'Q' || !isatty(STDIN_FILENO))
            return false;
    } while (clock_now_ns() < until_ns);
    return true;
}
