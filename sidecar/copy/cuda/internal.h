/* What the files of this folder share. No lock that another engine needs is held in the driver. */
#pragma once

#include "sidecar/copy/cuda/issue.h"

#define MAX_GPUS 64

/* Each has a method of its own. A load by layer is cut into other pieces than a whole one. */
enum copy_kind {
    KIND_LOAD,
    KIND_SAVE,
    KIND_LOAD_BY_LAYER,
    COPY_KINDS,
};

static inline const char *copy_kind_plural(enum copy_kind kind)
{
    static const char *const names[COPY_KINDS] = {"loads", "saves", "loads by layer"};
    return names[kind];
}

/* Something that a thread is doing in the driver, so that health can name it if it gets stuck. */
struct activity {
    const struct gpu *gpu;
    const char *what;
    const char *instance; /* may be NULL if it has no timeout */
    bool has_timeout;     /* the watchdog ends the process after --gpu-timeout */
    int64_t since_ns;
    TAILQ_ENTRY(activity) link;
};

struct gpu_worker {
    struct gpu *gpu;
    struct copy_queue queue;
    struct cuda_copier copier;
    CUevent events[2];
    struct flight *ahead; /* the part on the stream that has not been reported, or NULL */
    pthread_t thread;
    bool running;
};

/* The method for one kind of copy, and what it rests on. */
struct gpu_choice {
    enum gpu_method method;
    bool is_timed;
    uint64_t bytes_a_second[GPU_METHODS]; /* 0 for one that was not timed */
    struct error failure;                 /* why a usable method was not timed, or empty */
};

/* What the layouts of one geometry on one GPU share. Under gpus.lock. */
struct gpu_profile {
    struct gpu *gpu;
    uint64_t digest, piece_bytes;
    uint32_t users;
    bool settled; /* else the next attach times it again */
    struct gpu_choice choices[COPY_KINDS];
    struct cuda_copy_counts counts[COPY_KINDS];
    struct error fallback; /* why 2d has mostly made a call for each piece, or empty */
    TAILQ_ENTRY(gpu_profile) link;
};

struct gpu {
    struct gpus *gpus;
    char label[48]; /* GPU-, then the UUID */
    pthread_mutex_t opening;
    _Atomic bool ready; /* what follows is constant from then on */
    char name[96];
    CUdevice handle;
    CUcontext context;
    int numa_node;
    int max_pitch;
    const char *batch_obstacle; /* NULL if the batched call may be used */
    struct gpu_worker workers[COPY_DIRECTIONS];

    /* Under gpus.lock. */
    uint64_t errors;
    int64_t last_error_ns;
    struct error last_error;
    LIST_HEAD(, ipc_mapping) mappings;
    TAILQ_HEAD(, gpu_profile) profiles; /* the one that was attached last comes first */
    bool calibrating;
    uint64_t fallback_pieces;
};

struct gpus {
    struct gpu_config config;
    struct pool *pool;
    pthread_mutex_t loading;
    _Atomic int64_t loading_since_ns; /* or 0. No GPU is known yet, so it is no activity */
    bool loaded;
    struct cuda cuda;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool stopping;
    struct gpu *all[MAX_GPUS];
    uint32_t count;
    TAILQ_HEAD(, activity) activities; /* oldest first */
    pthread_t watchdog, pinner;
    bool has_watchdog, has_pinner;

    pthread_mutex_t pinning;
    _Atomic bool *slab_pinned;
    _Atomic uint64_t pinned_bytes;
    _Atomic bool pinning_failed;
};

/* ---- calibrate.c ---- */

/*
 * Times each usable method on the layout, and takes the fastest. A kind that cannot be timed
 * keeps the method that it came with. It writes to no memory of the engine or the pool.
 */
void gpu_calibrate(const struct layout *layout, struct gpu_choice choices[static COPY_KINDS]);

/* ---- profile.c ---- */

/* The method of --gpu-copy, or the best guess where that is auto or cannot be used. */
enum gpu_method gpu_untimed_method(const struct gpu *gpu);

enum gpu_method gpu_profile_method(const struct copy_job *job);

/* Counts the calls of a part, and says so once if its method has fallen back to a slower one. */
void gpu_profile_count(const struct copy_job *job, struct cuda_copy_counts counts);

void gpu_profiles_free(struct gpu *gpu);

/* ---- health.c ---- */

void activity_begin(struct activity *activity);
void activity_end(struct activity *activity);

/* With the context current, if the GPU is ready: gives up if the error has lost the context. */
void gpu_note_error(struct gpu *gpu, const struct error *error);
void *gpus_watchdog(void *argument);

/* The context is lost, or a copy may never end. Only a new process can go on. */
__attribute__((noreturn)) void gpu_give_up(const struct gpu *gpu, const char *reason);

/* For calls without which a copy is not known to have ended, or memory is never given back. */
void gpu_must(const struct gpu *gpu, CUresult result, const char *call);

/* ---- pins.c: with a context current ---- */

int gpu_pin_slab(struct gpu *gpu, uint32_t slab, struct error *error);
bool gpu_pin_while_serving(struct gpu *gpu, uint32_t slab);

/* Pins the whole pool, taking as long between slabs as it took for the last. */
void *gpu_pinner(void *argument);

/* ---- worker.c ---- */

/* With the context current. It does nothing if the worker runs already. */
int gpu_worker_start(struct gpu *gpu, enum copy_direction direction, struct error *error);

/* False if its thread is stuck in the driver, and so still uses the worker. */
bool gpu_worker_stop(struct gpu_worker *worker, int64_t timeout_ns);
