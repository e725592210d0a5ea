/*
 * A ring's file: its lock, its head and its list of erasures. These calls block. The main thread
 * opens and closes. Once the ring runs, whoever writes the head holds `head_lock`.
 */
#pragma once

#include <limits.h>
#include <pthread.h>

#include "sidecar/ssd/format_v1.h"
#include "sidecar/ssd/io.h"

#define RING_FILE_PREFIX "kvring."
#define RING_FILE_SUFFIX "ring"
#define MIN_SSD_RING_BYTES (2 * MIB)

struct ssd_ring_file {
    char path[PATH_MAX];
    int fd; /* holds the lock, and does all the I/O */
    bool direct;
    bool is_new;              /* it has no ring that could be taken up */
    uint64_t length, on_disk; /* in bytes, as it was found */
    /* Of whole pages. Returns 0, or a negative errno value. */
    int (*transfer)(struct ssd_ring_file *file, enum io_kind kind, uint64_t offset, void *data,
                    size_t bytes);

    pthread_mutex_t head_lock;
    struct ring_head head; /* changes only while the ring is paused; see `stored_era` */
    struct v1_drops v1_drops;

    pthread_mutex_t erasures_lock; /* the ring's thread adds under it, and reads without */
    struct erasure_list erasures;
    uint32_t opening_era;        /* when the ring began to run */
    uint32_t first_era;          /* older records are dead, as a later erasure cannot be read */
    _Atomic uint32_t stored_era; /* the count of erasures that the head on the disk has */
};

/* `share` is a tenant's name, or NULL for the common ring. */
void ssd_ring_file_init(struct ssd_ring_file *file, const char *directory, const char *share);
void ssd_ring_file_close(struct ssd_ring_file *file);

/*
 * Opens and reads the file if there is one, and changes nothing. -EADDRINUSE if another sidecar has
 * it, and -EMEDIUMTYPE if it is not ours or is newer.
 */
int ssd_ring_file_inspect(struct ssd_ring_file *file, bool locks, struct error *error);

/* The reading alone, of a file of `length` bytes. */
int ssd_ring_file_load(struct ssd_ring_file *file, struct error *error);

/* For a file that `is_new`: gives it an empty ring in memory. */
void ssd_ring_file_format(struct ssd_ring_file *file, uint64_t extent_count, uint64_t seed);

/* Makes the formatted ring's file. A sparse one takes its space later. */
int ssd_ring_file_create(struct ssd_ring_file *file, bool is_sparse, struct error *error);

/* Migrates a ring of version 1, and stores the erasures that it lacks. They end all it holds. */
int ssd_ring_file_catch_up(struct ssd_ring_file *file, const struct erasure_list *erasures,
                           int64_t date_ms, struct error *error);

void ssd_ring_file_use_direct(struct ssd_ring_file *file);

/* Sets O_DIRECT, and writes and reads a page that a ring does not use. False with errno. */
bool ssd_ring_file_try_direct(int fd);

/* ---- With `head_lock`. Each returns once it is on the disk, or a negative errno value. ---- */

int ssd_ring_file_store_erasures(struct ssd_ring_file *file, uint32_t era);
int ssd_ring_file_store_head(struct ssd_ring_file *file, struct ring_head head);

/* Copies the summaries and erasures to where a layout on the same grid has them, and switches. */
int ssd_ring_file_switch_layout(struct ssd_ring_file *file, struct ring_layout layout);

/* Cuts the file after its erasures, and sets its space aside. */
int ssd_ring_file_allocate(struct ssd_ring_file *file);

static inline int ssd_ring_file_sync(struct ssd_ring_file *file)
{
    return file->transfer(file, IO_SYNC, 0, NULL, 0);
}
