/*
 * A ring's summaries and record headers, with their checksums made right. The ring recovers them,
 * reads what it found, and writes on.
 */
#include <stdlib.h>

#include "base/clock.h"
#include "sidecar/ssd/ring.h"
#include "tests/fuzz/fuzz.h"

#define EXTENTS 2
#define SEED 7
#define LISTED 3
#define SUMMARY_BYTES offsetof(struct summary, entries[LISTED])
#define HEADER_BYTES offsetof(struct record_header, segments.runs[1])

static const struct segment_list segments = {1, 1, 1, {{PAGE_BYTES, 1}}};
static char *file, page[PAGE_BYTES];
static struct ssd_ring ring;
static unsigned jobs_out, successes;

/* Writes are forgotten, so that only the input decides what a run finds. */
static void submit(struct io_engine *engine, struct io *io)
{
    (void)engine;
    uint64_t offset = io->offset;
    for (const struct iovec *piece = io->pieces; piece < io->pieces + io->piece_count;
         offset += piece++->iov_len) {
        MUST(offset >= SUMMARIES_OFFSET && offset + piece->iov_len <= format_file_bytes(EXTENTS));
        if (io->kind == IO_READ)
            memcpy(piece->iov_base, file + offset, piece->iov_len);
    }
    event_queue_post(&io->ring->events, &io->event, io_deliver);
}

static bool turn(struct io_engine *engine)
{
    (void)engine;
    return false;
}

static void answer(struct ssd_job *job)
{
    successes += job->succeeded;
    jobs_out--;
    free(job);
}

static void ignore(void *context, const struct block_name *name, struct generation generation,
                   bool visible)
{
    (void)context, (void)name, (void)generation, (void)visible;
}

static void settle(void)
{
    do
        ring_take_turn(&ring, 0);
    while (!event_queue_is_empty(&ring.events));
    MUST(jobs_out == 0);
}

static void run_job(const struct summary_entry *listed, bool is_write)
{
    struct block_name name = {&listed->id, listed->group, listed->key};
    struct tier_copy copy = {0};
    if (!is_write && !generations_find(ring.setup.generations, &name, &copy))
        return;
    struct ssd_job *job = malloc(sizeof *job + sizeof *job->pieces);
    MUST(job);
    *job = (struct ssd_job){.ring = &ring,
                            .order = {is_write, name, &segments, 1, 1, !is_write, copy.generation},
                            .id = listed->id};
    job->pieces[0] = (struct iovec){page, sizeof page};
    jobs_out++;
    ring_post_job(job);
    settle();
}

static void lay_out(struct reader *input)
{
    for (uint64_t extent = 0; extent < EXTENTS; extent++) {
        char *summary = file + SUMMARIES_OFFSET + extent * PAGE_BYTES;
        char *header = file + format_data_offset(EXTENTS) + extent * RING_EXTENT_BYTES;
        read_bytes(input, summary, SUMMARY_BYTES);
        read_bytes(input, header, HEADER_BYTES);
        format_seal(summary, PAGE_BYTES, SEED);
        format_seal(header, PAGE_BYTES, SEED);
    }
}

bool fuzz_try(struct reader input)
{
    static struct io_engine engine = {"in memory", submit, turn};
    static struct generations generations;
    if (!file) {
        MUST(file = calloc(1, format_file_bytes(EXTENTS)));
        MUST(generations_init(&generations, (struct key){1, 2},
                              (struct generation_listener){ignore}));
        generations_register_thread();
    }
    lay_out(&input);
    memset(&ring, 0, sizeof ring);
    ring.setup = (struct ring_setup){0, &generations, SECOND, answer};
    ring.engine = &engine;
    ring.file.seed = SEED;
    ring.file.extent_count = EXTENTS;
    ring_init(&ring);
    successes = 0;
    settle();
    const struct summary *summaries = (const struct summary *)(file + SUMMARIES_OFFSET);
    for (unsigned i = 0; i < EXTENTS * LISTED; i++)
        run_job(&summaries[i / LISTED].entries[i % LISTED], false);
    bool all_were_read = successes == EXTENTS;
    memset(page, 0, sizeof page);
    for (unsigned i = 0; i < LISTED; i++)
        run_job(&summaries->entries[i], true);
    ring_free(&ring);
    return all_were_read;
}

bool fuzz_example(unsigned number, struct writer *out)
{
    uint64_t checksum = format_payload_checksum(&(struct iovec){page, sizeof page}, 1, SEED);
    for (uint64_t extent = 0; extent < EXTENTS; extent++) {
        struct key key = {extent + 1};
        write_bytes(out, &(struct summary){0, extent, 1, .entries = {{.key = key, .pages = 1}}},
                    SUMMARY_BYTES);
        write_bytes(out,
                    &(struct record_header){0, checksum, extent * RING_EXTENT_BYTES, .key = key,
                                            .pages = 1, .segments = segments},
                    HEADER_BYTES);
    }
    return number == 0;
}
