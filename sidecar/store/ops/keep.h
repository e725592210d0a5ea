/*
 * Keeps: the blocks that a tenant has asked to have in RAM for some time. A keep belongs to its
 * tenant and outlives its client. A kept block has one pin and is charged once, however many keeps
 * hold it. That pin yields: whoever removes a block calls keep_let_go() first.
 */
#pragma once

#include "base/clock.h"
#include "sidecar/store/ops/state.h"

#define MAX_KEEPS 16384 /* of a tenant */
#define MAX_KEEP_NS (MINUTE * 60 * 24)

struct keep;

struct keep_name {
    struct namespace_id id;
    struct key last; /* of the keys that were asked for */
    bool is_rolling;
};

/* What a further keep of the tenant may hold. */
struct keep_room {
    uint64_t new_pages; /* of blocks that are not kept yet */
    uint64_t blocks;    /* kept already or not; this bounds the memory for their lists */
};

struct keep_room keep_room(const struct store *store, uint32_t tenant);

/* With room for so many blocks. NULL if there is none. It is then granted or abandoned. */
struct keep *keep_begin(struct store *store, uint32_t tenant, const struct keep_name *name,
                        uint32_t block_count);

/* For a published block, after the one before it. False if the budget or memory ran out. */
bool keep_add(struct store *store, struct keep *keep, uint32_t id);
void keep_grant(struct store *store, struct keep *keep, int64_t duration_ns);
void keep_abandon(struct keep *keep);

/* Ends the keep of that name, and returns its pages; or 0. keeps_release() then unpins them. */
uint64_t keep_end(struct store *store, uint32_t tenant, const struct keep_name *name);
bool keeps_may_be_rolling(const struct store *store, uint32_t tenant);

/* True once the tenant's ended keeps hold nothing. */
bool keeps_release(struct store *store, uint32_t tenant, int *budget);

/* Ends every keep. False if the budget ran out first. */
bool keeps_clear(struct store *store, int *budget);

bool block_is_kept(const struct store *store, uint32_t id);

/* If the block is kept, it no longer is. */
void keep_let_go(struct store *store, uint32_t id);

uint64_t keeps_tenant_pages(const struct store *store, uint32_t tenant);
uint64_t keeps_bytes(const struct store *store);

/* A step of housekeeping. Returns when to be called again. */
int64_t keeps_expire(struct store *store);
void keeps_free(struct store *store);
