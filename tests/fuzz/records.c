/*
 * A ring's head, erasures, summaries and record headers, of either version, with their checksums
 * made right. The ring recovers them, reads what it found with its annexes, scrubs it, and writes
 * on.
 */
#include <stdlib.h>

#include "base/clock.h"
#include "sidecar/ssd/maintenance.h"
#include "tests/fuzz/fuzz.h"

#define EXTENTS 2
#define SEED 7
#define LISTED 3
#define FILE_BYTES (HEAD_BYTES + EXTENTS * (SSD_EXTENT_BYTES + PAGE_BYTES) + PAGE_BYTES)
#define GIVEN_HEAD_BYTES offsetof(struct ring_head, sections)
#define SUMMARY_BYTES offsetof(struct summary, entries[LISTED])
#define HEADER_BYTES offsetof(struct record_header, segments[32])
#define TAIL_OFFSET offsetof(struct record_header, parent)
#define TAIL_BYTES (offsetof(struct record_header, annex[4]) - TAIL_OFFSET)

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
        MUST(offset >= HEAD_BYTES && offset + piece->iov_len <= FILE_BYTES);
        if (io->kind == IO_READ)
            memcpy(piece->iov_base, file + offset, piece->iov_len);
    }
    event_queue_post(&io->ring->events, &io->event, io_deliver);
}

static int transfer(struct ssd_ring_file *of, enum io_kind kind, uint64_t offset, void *data,
                    size_t bytes)
{
    (void)of;
    MUST(offset + bytes <= FILE_BYTES);
    if (kind == IO_READ)
        memcpy(data, file + offset, bytes);
    return 0;
}

static int64_t read_date(void *context)
{
    (void)context;
    return 1000;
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
    free(job->annex);
    free(job);
}

static void ignore(void *context, const struct block_name *name, struct generation generation,
                   bool visible)
{
    (void)context, (void)name, (void)generation, (void)visible;
}

static void ignore_repeat(void *context, const struct block_name *name)
{
    (void)context, (void)name;
}

static void settle(void)
{
    do
        ssd_ring_take_turn(&ring, 0);
    while (!event_queue_is_empty(&ring.events));
    MUST(jobs_out == 0);
}

static void run_job(const struct listing *listed, bool is_write)
{
    struct block_name name = listing_name(listed);
    struct found_record found = {0};
    if (!is_write && !generations_find(ring.setup.generations, &name, &found))
        return;
    struct ssd_job *job = malloc(sizeof *job + sizeof *job->pieces);
    MUST(job);
    *job = (struct ssd_job){.ring = &ring,
                            .spec = {is_write, name, &segments, 1, 1, !is_write, found.generation,
                                     found.offset, .label = "model=test",
                                     .annex_pages = found.annex_pages},
                            .space = listed->space};
    job->pieces[0] = (struct iovec){page, sizeof page};
    jobs_out++;
    ssd_ring_post_job(job);
    settle();
}

static void lay_out(struct reader *input)
{
    struct ring_layout layout = layout_of_new_ring(EXTENTS);
    struct ring_head *head = (struct ring_head *)file;
    read_bytes(input, head, GIVEN_HEAD_BYTES);
    head->seed = SEED;
    format_seal(head, head->version == 1 ? V1_HEAD_BYTES : sizeof *head, 0);
    format_seal(file + V1_DROPS_OFFSET, sizeof(struct v1_drops), SEED);
    read_bytes(input, file + layout.erasures_offset, sizeof(struct stored_erasure));
    format_seal(file + layout.erasures_offset, sizeof(struct stored_erasure), SEED);
    for (uint64_t extent = 0; extent < EXTENTS; extent++) {
        char *summary = file + layout.summaries_offset + extent * PAGE_BYTES;
        char *header = file + layout.data_offset + extent * SSD_EXTENT_BYTES;
        read_bytes(input, summary, SUMMARY_BYTES);
        read_bytes(input, summary + PAGE_BYTES - sizeof(struct summary_space),
                   sizeof(struct summary_space));
        read_bytes(input, header, HEADER_BYTES);
        read_bytes(input, header + TAIL_OFFSET, TAIL_BYTES);
        format_seal(summary, PAGE_BYTES, SEED);
        format_seal(header, PAGE_BYTES, SEED);
    }
}

static void run_jobs(bool is_write)
{
    const struct summary *summaries = (const struct summary *)(file + HEAD_BYTES);
    for (unsigned i = 0; i < EXTENTS * LISTED; i++) {
        const struct summary *summary = &summaries[i / LISTED];
        struct listing listing;
        if (summary_is_sound(summary, SEED) && i % LISTED < summary->count &&
            summary_read(summary, i % LISTED, &ring.file, &listing))
            run_job(&listing, is_write);
    }
}

static void scrub_records(void)
{
    for (const struct generation_entry *entry = ring.log_entries.entries.first; entry;
         entry = entry->next) {
        struct record_header *record = malloc(kind_record_bytes(entry->kind));
        MUST(record && scrub_read_record(&ring, entry, record) >= 0);
        free(record);
    }
}

static bool run_ring(void)
{
    static const _Atomic bool stopping;
    struct page_map map = {0};
    struct ring_layout smaller = layout_within(&ring.file.head.layout, MIN_SSD_RING_BYTES, 0);
    MUST(layout_is_sound(&smaller));
    ssd_ring_init(&ring);
    successes = 0;
    settle();
    run_jobs(false);
    bool all_were_read = successes == EXTENTS;
    scrub_records();
    MUST(scrub_summaries(&ring, &stopping) == 0 && page_map_build(&map, &ring) == 0);
    page_map_free(&map);
    memset(page, 0, sizeof page);
    run_jobs(true);
    ssd_ring_free(&ring);
    return all_were_read;
}

bool fuzz_try(struct reader input)
{
    static struct io_engine engine = {"in memory", submit, turn};
    static struct generations generations;
    static struct ssd_namespaces namespaces;
    static _Atomic uint64_t erased;
    struct error error;
    if (!file) {
        MUST(file = calloc(1, FILE_BYTES));
        MUST(generations_init(&generations, (struct key){1, 2},
                              (struct generation_listener){ignore, NULL, ignore_repeat}));
        generations_register_thread();
    }
    lay_out(&input);
    namespaces_init(&namespaces, NULL, 0, 0);
    memset(&ring, 0, sizeof ring);
    ring.setup = (struct ssd_ring_setup){0,    &generations, SECOND,    answer,
                                         NULL, &namespaces,  read_date, &erased};
    ring.engine = &engine;
    ssd_ring_file_init(&ring.file, "fuzz", NULL);
    ring.file.transfer = transfer;
    ring.file.length = FILE_BYTES;
    bool all_were_read =
        ssd_ring_file_load(&ring.file, &error) == 0 && !ring.file.is_new &&
        ssd_ring_file_catch_up(&ring.file, &(struct erasure_list){0}, 1, &error) == 0 && run_ring();
    ssd_ring_file_close(&ring.file);
    namespaces_free(&namespaces);
    return all_were_read;
}

/* The first is of version 2, and the second of version 1. */
bool fuzz_example(unsigned number, struct writer *out)
{
    uint64_t checksum = format_payload_checksum(&(struct iovec){page, sizeof page}, 1, SEED);
    write_bytes(out,
                &(struct ring_head){.magic = SSD_MAGIC,
                                    .version = number ? 1 : SSD_VERSION,
                                    .layout = layout_of_new_ring(EXTENTS),
                                    .erasure_count = 1},
                GIVEN_HEAD_BYTES);
    write_bytes(out, &(struct stored_erasure){.erasure = {.kind = ERASE_TAG, .tag = 5}},
                sizeof(struct stored_erasure));
    for (uint64_t extent = 0; extent < EXTENTS; extent++) {
        struct key key = {extent + 1};
        struct summary summary = {
            0, extent, 1, SSD_VERSION, 1, .entries = {{key, .pages = 1, .annex_pages = 1}}};
        struct record_header header = {0, checksum, extent * SSD_EXTENT_BYTES, .key = key,
                                       .pages = 1};
        header_write_annex(&header, (struct annex){(const unsigned char *)"note", 4});
        if (number) {
            summary = (struct summary){0, extent, 1};
            memcpy((char *)&summary + V1_ENTRIES_OFFSET,
                   &(struct v1_summary_entry){.key = key, .pages = 1},
                   sizeof(struct v1_summary_entry));
        }
        memcpy(header.segments, &segments, sizeof header.segments);
        write_bytes(out, &summary, SUMMARY_BYTES);
        write_bytes(out, &(struct summary_space){.tenant = "default"},
                    sizeof(struct summary_space));
        write_bytes(out, &header, HEADER_BYTES);
        write_bytes(out, (char *)&header + TAIL_OFFSET, TAIL_BYTES);
    }
    return number <= 1;
}
