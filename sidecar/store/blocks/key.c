#include "sidecar/store/blocks/key.h"

#include <sodium.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#define SHA256_BYTES 32

__attribute__((always_inline)) static inline void fold(struct key *folded, const void *keys,
                                                       size_t bytes, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        XXH128_hash_t hash = XXH3_128bits((const char *)keys + i * bytes, bytes);
        folded[i] = (struct key){hash.low64, hash.high64};
    }
}

void key_fold(struct key *folded, const void *keys, size_t bytes, size_t count)
{
    /* The same hash, without its branches on the length, for the keys that vLLM sends. */
    if (bytes == SHA256_BYTES)
        fold(folded, keys, SHA256_BYTES, count);
    else
        fold(folded, keys, bytes, count);
}

struct namespace_text namespace_id_text(const struct namespace_id *id)
{
    struct namespace_text hex;
    sodium_bin2hex(hex.text, sizeof hex.text, id->bytes, sizeof id->bytes);
    return hex;
}
