/* Checking a caller's request and writing it as a submission. */
#pragma once

#include "client/op.h"

/* With the client's lock. The request has been checked. NULL if there is no room. */
struct op *request_submit(kvr_client *client, enum opcode opcode, const struct kvr_request *request,
                          enum op_owner owner);

/* The request that a staged operation was submitted as. It points into the operation. */
struct kvr_request request_of(const kvr_client *client, const struct op *op,
                              char tag[static MAX_TAG_BYTES + 1]);

uint64_t request_key_bytes(const struct kvr_request *request, uint32_t key_count);

/* Of the annexes of its first keys. */
uint64_t request_annex_bytes(const struct kvr_request *request, uint32_t key_count);
