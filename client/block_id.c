/*
 * The sidecar's fold of a key: XXH3-128 with the default secret and seed. The library links libc
 * alone, so the lengths that a key can have are worked out here. A unit test holds it to libxxhash.
 */
#include <errno.h>

#include "base/block_name.h"
#include "client/api.h"
#include "client/include/kvring.h"

#define PRIME_1 UINT64_C(0x9e3779b185ebca87)
#define PRIME_2 UINT64_C(0xc2b2ae3d27d4eb4f)
#define PRIME_4 UINT64_C(0x85ebca77c2b2ae63)

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "words are read as they lie");

static const uint64_t secret[] = {0xbe4ba423396cfeb8, 0x1cad21f72c81017c, 0xdb979083e96dd4de,
                                  0x1f67b3b7a4a44072, 0x78e5c0cc4ee679cb, 0x2172ffcc7dd05a82,
                                  0x8e2443f7744608b8, 0x4c263a81e69035e0};

static uint64_t word_at(const uint8_t *bytes)
{
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

static struct key multiply(uint64_t left, uint64_t right)
{
    unsigned __int128 product = (unsigned __int128)left * right;
    return (struct key){(uint64_t)product, (uint64_t)(product >> 64)};
}

static uint64_t avalanche(uint64_t word)
{
    word = (word ^ word >> 37) * UINT64_C(0x165667919e3779f9);
    return word ^ word >> 32;
}

static struct key fold_one_word(const uint8_t *key)
{
    struct key mixed = multiply(word_at(key) ^ secret[2] ^ secret[3], PRIME_1 + 32);
    mixed.high += mixed.low << 1;
    mixed.low ^= mixed.high >> 3;
    mixed.low = (mixed.low ^ mixed.low >> 35) * UINT64_C(0x9fb21c651e98df25);
    return (struct key){mixed.low ^ mixed.low >> 28, avalanche(mixed.high)};
}

static struct key fold_two_words(const uint8_t *key, uint64_t bytes)
{
    uint64_t last = word_at(key + bytes - 8);
    struct key mixed = multiply(word_at(key) ^ last ^ secret[4] ^ secret[5], PRIME_1);
    last ^= secret[6] ^ secret[7];
    mixed.high += last + (last & UINT32_MAX) * UINT64_C(0x85ebca76);
    mixed.low = (mixed.low + ((bytes - 1) << 54)) ^ __builtin_bswap64(mixed.high);
    struct key product = multiply(mixed.low, PRIME_2);
    return (struct key){avalanche(product.low), avalanche(product.high + mixed.high * PRIME_2)};
}

static uint64_t absorb(uint64_t sum, const uint8_t *own, const uint8_t *other, const uint64_t *salt)
{
    struct key product = multiply(word_at(own) ^ salt[0], word_at(own + 8) ^ salt[1]);
    return (sum + (product.low ^ product.high)) ^ (word_at(other) + word_at(other + 8));
}

/* Pairs of 16 bytes from both ends, the inner pair first. */
static struct key fold_pairs(const uint8_t *key, uint64_t bytes)
{
    struct key sums = {bytes * PRIME_1, 0};
    for (size_t pair = bytes > 32 ? 2 : 1; pair-- > 0;) {
        const uint8_t *front = key + 16 * pair, *back = key + bytes - 16 * (pair + 1);
        sums.low = absorb(sums.low, front, back, secret + 4 * pair);
        sums.high = absorb(sums.high, back, front, secret + 4 * pair + 2);
    }
    return (struct key){avalanche(sums.low + sums.high),
                        -avalanche(sums.low * PRIME_1 + sums.high * PRIME_4 + bytes * PRIME_2)};
}

int kvr_block_id(const void *key, size_t key_bytes, uint8_t id[KVR_BLOCK_ID_BYTES])
{
    if (!key || !id)
        return FAIL(api_error(), EINVAL, "kvr_block_id() needs a key, and a place for its id");
    if (key_bytes < KVR_MIN_KEY_BYTES || key_bytes > KVR_MAX_KEY_BYTES)
        return FAIL(api_error(), EINVAL, "the key has %zu bytes; a key has %d to %d", key_bytes,
                    KVR_MIN_KEY_BYTES, KVR_MAX_KEY_BYTES);
    struct key folded = key_bytes == 8    ? fold_one_word(key)
                        : key_bytes <= 16 ? fold_two_words(key, key_bytes)
                                          : fold_pairs(key, key_bytes);
    memcpy(id, &folded, KVR_BLOCK_ID_BYTES);
    return 0;
}
