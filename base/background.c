#include "base/background.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/util.h"

/* No request takes so long, so a yield that does has met a thread that keeps its processor. */
#define LONG_YIELD_NS (3 * MILLISECOND)
/* Such yields then take at most a ninth of the time. */
#define PAUSE_PER_YIELD 8

/*
 * Not SCHED_IDLE: after a kill the last thread to run takes the process down, and on a busy host
 * the next start would wait for it.
 */
void background_give_way(int niceness)
{
    id_t self = (id_t)gettid();
    sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0});
    setpriority(PRIO_PROCESS, self, getpriority(PRIO_PROCESS, self) + niceness);
}

void background_yield(void)
{
    static _Thread_local int64_t paused_until_ns;
    int64_t began_ns = clock_now_ns();
    if (began_ns < paused_until_ns)
        return;
    sched_yield();
    int64_t now_ns = clock_now_ns();
    if (now_ns - began_ns > LONG_YIELD_NS)
        paused_until_ns = now_ns + MIN(PAUSE_PER_YIELD * (now_ns - began_ns), SECOND);
}
