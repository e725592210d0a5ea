/* The sidecar's state as JSON. A report is gathered in slices, so it is no snapshot of a moment. */
#pragma once

#include "sidecar/admin/task.h"

struct question {
    uint32_t viewer; /* a tenant, who is shown only its own; or ADMIN */
    const char *argument;
};

/* For any thread but the control thread. The caller owns the result, after a failure too. */
typedef int report_function(struct admin *admin, const struct question *question, json_t **result,
                            struct error *error);

report_function report_status, report_clients, report_namespaces, report_tenants;

/* The numbers of the bits that are set. */
json_t *report_shards(uint64_t shards);

bool report_may_show(const struct admin *admin, uint32_t viewer, const struct namespace_view *view);

/* Sets the field `model` from a namespace's label. */
void report_put_model(json_t *object, const char *label);
