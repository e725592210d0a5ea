#include "meta/valkey/layout.h"

#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/util.h"

#define PART_PREFIX KEY_PREFIX "blocks:"

struct hex {
    char text[2 * sizeof(struct namespace_id) + 1];
};

static struct hex hex_of(const void *data, size_t bytes)
{
    struct hex hex;
    sodium_bin2hex(hex.text, sizeof hex.text, data, bytes);
    return hex;
}

struct epoch_id epoch_id_create(const struct address *owner)
{
    struct epoch_id epoch;
    uint8_t hash[crypto_generichash_BYTES_MIN];
    crypto_generichash(hash, sizeof hash, (const uint8_t *)owner->text, strlen(owner->text), NULL,
                       0);
    memcpy(epoch.owner, hash, sizeof epoch.owner);
    randombytes_buf(epoch.nonce, sizeof epoch.nonce);
    return epoch;
}

struct part part_of(const struct namespace_id *id, uint32_t group, struct key key)
{
    return (struct part){*id, group, (uint32_t)(mix64(key.low ^ mix64(key.high)) % PARTS)};
}

struct key_name name_of_part(const struct part *part)
{
    struct key_name name;
    snprintf(name.text, sizeof name.text, PART_PREFIX "%s:%u:%u",
             hex_of(&part->id, sizeof part->id).text, part->group, part->number);
    return name;
}

bool part_from_name(struct part *part, const char *name)
{
    const char *at = name + strlen(PART_PREFIX);
    char *end;
    if (strncmp(name, PART_PREFIX, strlen(PART_PREFIX)) != 0)
        return false;
    *part = (struct part){0};
    if (sodium_hex2bin(part->id.bytes, sizeof part->id, at, strlen(at), NULL, NULL, &at) != 0 ||
        *at != ':')
        return false;
    part->group = (uint32_t)strtoul(at + 1, &end, 10);
    part->number = *end ? (uint32_t)strtoul(end + 1, NULL, 10) : 0;
    return strcmp(name_of_part(part).text, name) == 0;
}

struct key_name name_of_owner(const struct epoch_id *epoch)
{
    struct key_name name;
    snprintf(name.text, sizeof name.text, OWNER_PREFIX "%s",
             hex_of(epoch->owner, sizeof epoch->owner).text);
    return name;
}

struct key_name name_of_mark(const struct epoch_id *epoch, uint32_t number)
{
    struct key_name name;
    snprintf(name.text, sizeof name.text, KEY_PREFIX "mark:%s:%u",
             hex_of(epoch, sizeof *epoch).text, number);
    return name;
}
