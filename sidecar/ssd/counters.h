/* What each ring counts, under the names that `ipcctl ssd` shows. */
#pragma once

#define SSD_COUNTERS(X)                                                                            \
    X(commits)                                                                                     \
    X(retirements)                                                                                 \
    X(written_bytes)                                                                               \
    X(write_batches)                                                                               \
    X(write_errors)                                                                                \
    X(late_completions_discarded)                                                                  \
    X(read_records)                                                                                \
    X(read_bytes)                                                                                  \
    X(read_errors)                                                                                 \
    X(stale_reads) /* the generation went while it was being read */                               \
    X(checksum_failures)                                                                           \
    X(shape_mismatches)                                                                            \
    X(moved_records) /* into this ring, by a resize */                                             \
    X(shed_records)  /* they did not fit after a resize */                                         \
    X(recovered_records)                                                                           \
    X(recovery_read_bytes)
