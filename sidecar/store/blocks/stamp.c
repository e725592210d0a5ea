#include "sidecar/store/blocks/stamp.h"

#include <sodium.h>
#include <string.h>

uint64_t stamp_hash_tag(const char *tenant, const void *tag, size_t bytes)
{
    uint64_t hash[crypto_generichash_BYTES_MIN / sizeof(uint64_t)];
    crypto_generichash_state state;
    crypto_generichash_init(&state, NULL, 0, sizeof hash);
    crypto_generichash_update(&state, (const unsigned char *)tenant, strlen(tenant) + 1);
    crypto_generichash_update(&state, tag, bytes);
    crypto_generichash_final(&state, (unsigned char *)hash, sizeof hash);
    return MAX(hash[0], 1);
}
