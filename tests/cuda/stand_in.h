/*
 * A stand-in for libcuda.so.1. It accepts what cuda.h allows, refuses what cuda.h forbids, and
 * takes the least kind reading of what cuda.h leaves open. It checks our logic, and says nothing of
 * a driver's behaviour or speed. It has no arrays, no managed memory and no peer access.
 *
 * Device pointers fault when the host touches them. Streams run late, each at its own pace, and a
 * batch runs backwards. A copy fails if it leaves its allocation or its one host registration.
 *
 * STAND_IN_VERSION sets the driver's version, and STAND_IN_MEMORY_MIB each device's memory.
 *
 * If STAND_IN_FAULTS names a folder, the processes that share it share the devices' memory, and
 * each call is logged to `calls` there. So is what is allowed but slow: `pageable` for a copy of
 * memory that is not registered, `spinning` for a wait that would hold a core, and `blocking` for
 * a stream that waits for the legacy one. A file named after a call makes it fail with the number
 * that it holds, block while it says "block", or take N milliseconds if it says "slow N". The file
 * `stream` does the same to the work on streams.
 */
#pragma once

#include <cuda.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

#define DEVICE_COUNT 2
#define GRANULARITY (UINT64_C(2) << 20)
#define MAX_PITCH INT32_MAX /* as real devices report it */
#define CONTEXT_BYTES (INT64_C(600) << 20)

struct CUctx_st {
    int device; /* as the host counts them, whatever is visible */
    CUstream legacy;
    unsigned retains;
};

/* Guards everything. It is never held while waiting, except through a condition variable. */
extern pthread_mutex_t lock;
extern CUresult sticky_error;

long setting(const char *name, long fallback);
int open_in_faults(const char *name, int flags);
void log_call(const char *name);
CUresult meet_fault(const char *name);

/* Gives the error that a call must return before it does anything. */
CUresult admit(const char *name, bool needs_context);

#define ENTER(needs_context)                                                                       \
    do {                                                                                           \
        CUresult refusal = admit(__func__, needs_context);                                         \
        if (refusal != CUDA_SUCCESS)                                                               \
            return refusal;                                                                        \
    } while (0)

static inline CUresult unlock_with(CUresult result)
{
    pthread_mutex_unlock(&lock);
    return result;
}

CUcontext current_context(void);
int ordinal_of(int device);
int device_of(int ordinal);
bool is_relaxed(void);
bool host_pointers_work(void);

/* ---- budget.c ---- */

/* With the lock. Takes bytes of a device's memory, or gives them back. False if it has too few. */
bool budget_charge(int device, int64_t bytes);

/* ---- memory.c ---- */

enum place {
    PLACE_INVALID,
    PLACE_DEVICE,
    PLACE_REGISTERED,
    PLACE_PAGEABLE,
};

/* With the lock: where the whole of a range lies. */
enum place place_of(CUdeviceptr address, size_t bytes, bool for_writing);

/* An end of a copy. */
struct side {
    CUdeviceptr address;
    enum place place;
};

struct work {
    struct side to, from; /* with no `from`, `to` is filled with `value` */
    size_t bytes;
    int value;
    CUhostFn function; /* if set, it is called instead */
    void *argument;
    CUstream awaited; /* if set, the work is to wait until that has reached `position` */
    uint64_t position;
    STAILQ_ENTRY(work) link;
};

/* Takes the lock. False if the memory has gone meanwhile. */
bool move_bytes(struct work work);

/* ---- stream.c: with the lock ---- */

/* NULL for a stream that is destroyed or of another context. */
CUstream stream_resolve(CUstream stream);
void stream_give(CUstream stream, struct work work);

/* Waits for what the stream has been given, and lets go of the lock. */
CUresult stream_drain(CUstream stream);

/* ---- copy.c ---- */

/* cuda.h 12 and 13 each declare only their own form. */
CUresult batch_copy_12080(const CUdeviceptr *to, const CUdeviceptr *from, const size_t *sizes,
                          size_t count, const CUmemcpyAttributes *attributes, const size_t *starts,
                          size_t attribute_count, size_t *failed, CUstream stream);
CUresult batch_copy_13000(const CUdeviceptr *to, const CUdeviceptr *from, const size_t *sizes,
                          size_t count, const CUmemcpyAttributes *attributes, const size_t *starts,
                          size_t attribute_count, CUstream stream);
