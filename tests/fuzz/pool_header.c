/*
 * A whole pool file: its size, its front and its sealed table. It is opened at some size, which may
 * migrate and resize it. A file that is refused is left as it was, and any other is sound
 * afterwards.
 */
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/xxh3.h"
#include "shmipc/protocol.h"
#include "sidecar/pool/file.h"
#include "sidecar/pool/format.h"
#include "tests/fuzz/fuzz.h"

#define KEYS 4
#define SLOTS 8
#define PREFIX_BYTES 16 /* the word after these only makes the start wait */
#define HEADER_BYTES offsetof(struct pool_header, sections[5])
#define MAX_FILE_BYTES (32 * MIB)

enum {
    FIXES_CHECKSUMS = 1, /* so that what the headers say is read */
    SIZE_UNIT = 2,
};

static const struct tenant_config only = {"default"};
static const struct store_config rules = {
    .tenants = &only,
    .tenant_count = 1,
    .zone_count = 1,
    .lease_timeout_ns = SECOND,
    .shard_timeout_ns = SECOND,
    .date_ms = 1000,
};

/* The parts of the file that the input gives. */
static struct part {
    uint64_t offset, bytes;
} part_of(unsigned number)
{
    struct pool_layout layout = layout_for(FUZZ_POOL_PAGES);
    const struct part parts[] = {
        {0, PREFIX_BYTES},
        {offsetof(struct pool_front, headers[0]), HEADER_BYTES},
        {offsetof(struct pool_front, headers[1]), HEADER_BYTES},
        {layout.table_offset, 2 * sizeof(uint32_t)},
        {layout.table_offset + offsetof(struct table_image, namespaces), 128},
        {layout.table_offset + offsetof(struct table_image, slots), SLOTS * sizeof(union slot)},
        {layout_slots_end(layout), SLOTS * sizeof(struct block_extra)},
        {0, 0},
    };
    return parts[number];
}

/* Returns the hit before the save, or -1 if the file was refused. */
static int use_pool(const char *path, uint32_t page_count)
{
    struct pool pool = {.config = {path, .store = &rules}, .fd = -1, .page_count = page_count};
    int hit = -1;
    if (pool_file_open(&pool, &(struct error){""}) == 0) {
        struct store_config config = rules;
        config.table = pool.table;
        config.page_count = page_count;
        pool.pages[pool_bytes(&pool) - 1] = 1;
        struct store *store = store_open(&config);
        MUST(store);
        struct member *member = fuzz_join(store, fuzz_worker());
        hit = (int)fuzz_run_keys(store, fuzz_worker(), member, OP_LOOKUP, KEYS).count;
        store_leave(store, member);
        member = fuzz_join(store, fuzz_worker());
        fuzz_run_keys(store, fuzz_worker(), member, OP_SAVE, KEYS);
        store_leave(store, member);
        store_destroy(store);
    }
    pool_close(&pool);
    return hit;
}

static void read_parts(int fd, struct writer *out)
{
    struct stat status;
    MUST(fstat(fd, &status) == 0);
    write_u32(out, (uint32_t)status.st_size);
    for (unsigned i = 0; part_of(i).bytes; i++) {
        char bytes[PAGE_BYTES] = {0};
        MUST(pread(fd, bytes, part_of(i).bytes, (off_t)part_of(i).offset) >= 0);
        write_bytes(out, bytes, part_of(i).bytes);
    }
}

static void write_parts(int fd, struct reader *input, bool fixes_checksums)
{
    uint32_t file_bytes = read_u32(input) % MAX_FILE_BYTES;
    for (unsigned i = 0; part_of(i).bytes; i++) {
        struct pool_header page = {0};
        read_bytes(input, &page, part_of(i).bytes);
        if (fixes_checksums && part_of(i).bytes == HEADER_BYTES)
            page.checksum = XXH3_64bits(&page.magic, sizeof page - sizeof page.checksum);
        MUST(pwrite(fd, &page, part_of(i).bytes, (off_t)part_of(i).offset) > 0);
    }
    MUST(ftruncate(fd, file_bytes) == 0);
}

bool fuzz_try(struct reader input)
{
    char path[] = "/dev/shm/kvring-fuzz-XXXXXX";
    int fd = mkstemp(path);
    MUST(fd >= 0);
    uint8_t choices = read_u8(&input);
    uint32_t page_count = FUZZ_POOL_PAGES / 2 + choices / SIZE_UNIT * 8U;
    struct writer before = {0}, after = {0};
    write_parts(fd, &input, choices & FIXES_CHECKSUMS);
    read_parts(fd, &before);
    int hit = use_pool(path, page_count);
    read_parts(fd, &after);
    MUST(hit < 0 ? memcmp(before.data, after.data, before.bytes) == 0
                 : use_pool(path, page_count) == KEYS);
    free(before.data);
    free(after.data);
    unlink(path);
    close(fd);
    return hit == KEYS;
}

/* At its own size, at a smaller and a larger one, and then as release 0.1 has it. */
bool fuzz_example(unsigned number, struct writer *out)
{
    static const uint8_t choices[] = {4 * SIZE_UNIT, FIXES_CHECKSUMS, 100 * SIZE_UNIT,
                                      4 * SIZE_UNIT};
    static const struct pool_header no_headers[2];
    char path[] = "/dev/shm/kvring-fuzz-XXXXXX";
    if (number >= COUNT_OF(choices))
        return false;
    int fd = mkstemp(path);
    MUST(fd >= 0 && use_pool(path, FUZZ_POOL_PAGES) == 0);
    if (number == COUNT_OF(choices) - 1)
        MUST(pwrite(fd, "\1", 1, offsetof(struct pool_front, version)) == 1 &&
             pwrite(fd, no_headers, sizeof no_headers, offsetof(struct pool_front, headers)) > 0 &&
             ftruncate(fd, (off_t)layout_slots_end(layout_for(FUZZ_POOL_PAGES))) == 0);
    write_bytes(out, &choices[number], 1);
    read_parts(fd, out);
    unlink(path);
    close(fd);
    return true;
}
