/*
 * Every word of a block names the save that wrote it. So the bytes alone tell whether a block was
 * erased or has expired, wherever they turn up and whatever stamp they come with.
 */
#pragma once

#include "tests/sim/sim.h"

/* What a chain's saves give. Chains that share keys are of one class. */
uint32_t chain_class(uint32_t chain);
const char *class_tag(uint32_t class); /* NULL for none */
int64_t class_ttl_ms(uint32_t class);

/* The number of a save that takes its first step now, and that was submitted in that era. */
uint32_t origins_add(const struct host *host, uint32_t era);
void origins_clear(void);

struct segment_name {
    const struct model *model;
    uint32_t group;
    struct key key;
    uint32_t shard, segment;
};

void segment_fill(void *bytes, const struct segment_name *name, uint32_t save);
bool segment_is_sound(const void *bytes, const struct segment_name *name, uint32_t save);
uint32_t segment_save(const void *bytes);

/* By what the host had erased when `erased` was copied. */
bool segment_is_erased(const void *bytes, const struct host *host, const struct erased *erased);
bool segment_had_expired(const void *bytes, int64_t then_ns);

/* Whether any part of an erased block lies in these bytes. */
bool holds_erased_bytes(const char *bytes, uint64_t size, const struct host *host,
                        const struct erased *erased);
