/*
 * Whoever hashes and zeroes pages for the store, on other threads. The store calls these on its own
 * thread, so none may block. It owns the jobs.
 */
#pragma once

#include "sidecar/store/blocks/blocks.h"

#define PAGE_JOB_BLOCKS 256
#define PAGE_JOB_PAGES 1024 /* a job takes no further block once it has so many */
#define AWAITED_PAGE_JOBS 32
#define MAX_PAGE_JOBS (AWAITED_PAGE_JOBS + 2)

struct store;

struct page_job {
    uint32_t number; /* below MAX_PAGE_JOBS, and no other job's */
    bool is_awaited; /* so it must not queue behind one that is not */
    bool zeroes;     /* all extents; else it hashes each block, whose pages may change meanwhile */
    struct transfer pages;
    uint64_t hashes[PAGE_JOB_BLOCKS];

    /* The store's own. */
    void (*end)(struct store *store, struct page_job *job);
    bool is_out;
};

struct page_worker {
    void (*start)(struct page_worker *worker, struct page_job *job);

    /* At most a page, from this offset in the pool. */
    void (*zero_now)(struct page_worker *worker, uint64_t offset, uint64_t bytes);
};

static inline void store_page_job_done(struct store *store, struct page_job *job)
{
    job->is_out = false;
    job->end(store, job);
}
