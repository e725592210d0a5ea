#include "bench/bench.h"

#include <stdarg.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "base/text.h"
#include "base/thread.h"

void die(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    text_print_error("kvring-bench", format, arguments);
    va_end(arguments);
    exit(EXIT_FAILURE);
}

void *must_allocate(size_t count, size_t item_bytes)
{
    void *memory = calloc(MAX(count, 1), item_bytes);
    if (!memory)
        die("out of memory");
    return memory;
}

FILE *must_open_temporary(void)
{
    FILE *file = tmpfile();
    if (!file)
        die("cannot create a file in /tmp: %m");
    return file;
}

void allow_all_descriptors(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
}

void must_start_thread(pthread_t *thread, const char *name, void *(*run)(void *), void *argument)
{
    struct error error;
    if (thread_start(thread, name, run, argument, &error) != 0)
        die("%s", error.text);
}

uint32_t *shuffled(uint32_t count, uint64_t *random)
{
    uint32_t *order = must_allocate(count, sizeof *order);
    for (uint32_t i = 0; i < count; i++) {
        uint32_t other = random_below(random, i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    return order;
}

void samples_add(struct samples *samples, double value)
{
    if (samples->count == samples->capacity) {
        samples->capacity = 2 * samples->capacity + 64;
        samples->values = reallocarray(samples->values, samples->capacity, sizeof value);
        if (!samples->values)
            die("out of memory");
    }
    samples->values[samples->count++] = value;
}

static int compare(const void *left, const void *right)
{
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

double samples_quantile(struct samples *samples, double fraction)
{
    qsort(samples->values, samples->count, sizeof *samples->values, compare);
    return samples->values[(size_t)(fraction * (double)(samples->count - 1) + 0.5)];
}

double samples_take_median(struct samples *samples)
{
    double median = samples_quantile(samples, 0.5);
    free(samples->values);
    *samples = (struct samples){0};
    return median;
}

void report_number(json_t *report, const char *name, double value)
{
    json_object_set_new(report, name, json_real(value));
}

double report_samples(json_t *report, const char *name, struct samples *samples)
{
    double low = samples_quantile(samples, 0.1), high = samples_quantile(samples, 0.9);
    double median = samples_take_median(samples);
    json_object_set_new(report, name, json_pack("[fff]", low, median, high));
    return median;
}
