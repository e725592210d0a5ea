/*
 * The sidecar's slow work is blocking code on threads of its own. Here each such thread is a
 * coroutine, which gives way whenever that code sleeps or waits for a disk.
 */
#pragma once

#include "tests/sim/sim.h"

/* ---- tasks.c ---- */

/* Does nothing if the host's task of that kind is running. */
void task_start(struct host *host, enum task_kind kind, void (*body)(struct host *host));
bool task_is_running(const struct host *host, enum task_kind kind);

/* From a task: lets some time pass. False once the host is dying. */
bool task_pause(void);

/* Wakes those whose transfer has ended. */
void tasks_wake(struct host *host);

/* ---- drains.c ---- */

/* Of the leading `max_pages`. Without a receiver it goes to the SSD. */
void drain_start(struct host *host, struct host *receiver, uint64_t max_pages);
