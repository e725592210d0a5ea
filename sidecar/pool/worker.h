/* The threads that hash and zero pages for the store. pool.h has the rest of their interface. */
#pragma once

#include "sidecar/pool/pool.h"

/* Once the control thread has stopped. */
void pool_free_worker(struct pool *pool);
