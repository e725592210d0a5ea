/* Each check runs in a process of its own, so it may hang, crash, and leave things open. */
#pragma once

#include "sidecar/doctor/doctor.h"

enum verdict {
    VERDICT_OK,
    VERDICT_SKIPPED,
    VERDICT_WARNING, /* kvringd works, but worse */
    VERDICT_FAILED,
};

/* `fix` may be NULL. */
__attribute__((format(printf, 4, 5))) void doctor_note(const char *subject, enum verdict verdict,
                                                       const char *fix, const char *format, ...);

typedef void check(const struct doctor_config *config);
check check_memlock, check_memory_limit, check_huge_pages, check_io_uring, check_direct_io;
check check_start, check_gpus, check_cards;
