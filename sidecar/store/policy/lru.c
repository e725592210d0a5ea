/* `--eviction lru`: nothing is learnt, so the turn that is oldest goes. */
#include "sidecar/store/policy/eviction.h"

const struct eviction lru_eviction = {0};
