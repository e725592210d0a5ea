/* The log of erasures. What is read from it is applied, added to, written, and read again. */
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/xxh3.h"
#include "sidecar/erase/log.h"
#include "tests/fuzz/fuzz.h"

#define LOG_HEAD_BYTES 24

static const struct erasure later = {.id = {0xff, 1, 2, 3}, .kind = ERASE_TAG, .tag = 7};

/* With its checksums made right, what the entries say is read. */
static void write_file(int fd, struct reader input, bool fixes_checksums)
{
    struct writer file = {0};
    write_bytes(&file, input.at, input.left);
    for (size_t at = LOG_HEAD_BYTES + sizeof(uint64_t);
         fixes_checksums && at + sizeof later <= file.bytes; at += sizeof(uint64_t) + sizeof later)
        memcpy(file.data + at - sizeof(uint64_t),
               &(uint64_t){XXH3_64bits(file.data + at, sizeof later)}, sizeof(uint64_t));
    MUST(file.bytes == 0 || write(fd, file.data, file.bytes) == (ssize_t)file.bytes);
    free(file.data);
}

static void apply(const struct erasure_list *list)
{
    struct store *store = fuzz_store_open(NULL);
    struct member *member = fuzz_join(store, fuzz_worker());
    fuzz_run_keys(store, fuzz_worker(), member, OP_SAVE, 2);
    store_leave(store, member);
    for (uint32_t i = 0; i < list->count; i++) {
        struct erasure erasure = list->all[i];
        MUST(erasure_is_sound(&erasure));
        store_erase(store, &erasure);
    }
    fuzz_store_close(store);
}

static void add_and_read_again(struct erasure_log *log, struct erasure_list *list)
{
    struct erasure_log next;
    struct erasure_list again = {0};
    struct error error;
    uint32_t overwritten = log->overwritten;
    MUST(erasure_list_has(list, &later) || erasure_list_add(list, &later));
    MUST(erasure_log_write(log, list->all, list->count, overwritten, &error) == 0);
    MUST(erasure_log_read(&next, log->path, &again, &error) == 0);
    MUST(again.count == list->count && next.overwritten == overwritten &&
         memcmp((char *)again.all, (char *)list->all, list->count * sizeof later) == 0);
    erasure_list_free(&again);
}

bool fuzz_try(struct reader input)
{
    char path[] = "/dev/shm/kvring-fuzz-XXXXXX";
    int fd = mkstemp(path);
    MUST(fd >= 0);
    bool fixes_checksums = read_u8(&input) & 1;
    write_file(fd, input, fixes_checksums);
    close(fd);
    struct erasure_log log;
    struct erasure_list list = {0};
    bool taken = erasure_log_read(&log, path, &list, &(struct error){""}) == 0;
    uint32_t count = list.count;
    if (taken) {
        apply(&list);
        add_and_read_again(&log, &list);
    }
    erasure_list_free(&list);
    unlink(path);
    return taken && count > 0;
}

bool fuzz_example(unsigned number, struct writer *out)
{
    static const struct erasure all[] = {
        {{1}, 10, 11, ERASURE_OVERWRITES, ERASE_TAG, .tag = 5},
        {{2}, 20, 21, ERASURE_IS_LOCAL, ERASE_TENANT, .tenant = "default"},
        {{3}, 30, 31, 0, ERASE_NAMESPACE, .namespace_id = {{9}}},
    };
    struct erasure_log log = {"/dev/shm/kvring-fuzz-XXXXXX"};
    char bytes[PAGE_BYTES];
    MUST(close(mkstemp(log.path)) == 0 &&
         erasure_log_write(&log, all, COUNT_OF(all), 1, &(struct error){""}) == 0);
    int fd = open(log.path, O_RDONLY | O_CLOEXEC);
    MUST(fd >= 0 && read(fd, bytes, sizeof bytes) == (ssize_t)log.bytes);
    write_bytes(out, &number, 1);
    write_bytes(out, bytes, log.bytes);
    close(fd);
    unlink(log.path);
    return number < 2;
}
