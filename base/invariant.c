#include "base/invariant.h"

#include <stdlib.h>

#include "base/log.h"

void invariant_broken(const char *file, int line, const char *what)
{
    log_error("stopping on a broken invariant at %s:%d: %s; please report this as a bug", file,
              line, what);
    log_stop_writer();
    abort();
}
