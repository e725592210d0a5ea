/* What each fuzzer provides, and what they share. Each of the other files is one fuzzer. */
#pragma once

#include "base/net/wire.h"
#include "sidecar/store/store.h"

/* True if the parser took the input. Whatever it took is then put to use. */
bool fuzz_try(struct reader input);

/* Writes a sound input, from which mutation starts now and then. False after the last. */
bool fuzz_example(unsigned number, struct writer *out);

#define MUST(condition) ((condition) ? (void)0 : fuzz_fail(#condition, __FILE__, __LINE__))
__attribute__((noreturn)) void fuzz_fail(const char *condition, const char *file, int line);

static inline uint8_t read_u8(struct reader *input)
{
    uint8_t byte;
    read_bytes(input, &byte, 1);
    return byte;
}

/* A socket on which the input arrives, and then the end. What is sent back goes to `sent`. */
int fuzz_socket_open(struct reader input);
void fuzz_socket_close(struct writer *sent);

#define FUZZ_POOL_PAGES 64
#define FUZZ_BLOCKS 8

/* The one table that every store uses. It is empty again after fuzz_store_close(). */
struct table_image *fuzz_table(void);
struct block_extra *fuzz_extras(void);

/* If not NULL, a store keeps what its policy learns in these LEARNT_SLOT_BYTES. */
extern char *fuzz_learnt;

struct store *fuzz_store_open(struct cluster_hooks *cluster);
void fuzz_store_close(struct store *store);

/* A worker with two groups, of spans 1 and 2. */
const struct attach_spec *fuzz_worker(void);
struct member *fuzz_join(struct store *store, const struct attach_spec *spec);

/* Runs a request to its end. Its copy is planned, and every piece checked against its bounds. */
void fuzz_run(struct store *store, const struct attach_spec *spec, unsigned opcode,
              struct request *request);

/* The same for so many keys, counted from 1, all in the last of the engine's blocks. */
struct request fuzz_run_keys(struct store *store, const struct attach_spec *spec,
                             struct member *member, unsigned opcode, uint32_t count);
