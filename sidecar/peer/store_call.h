/* For a thread that may wait, which is neither the control thread nor that of a loop. */
#pragma once

#include "shmipc/event_queue.h"

/* Has the control thread, which reads `store_events`, run a function, and waits for that. */
void call_on_store_thread(struct event_queue *store_events, void (*function)(void *argument),
                          void *argument);
