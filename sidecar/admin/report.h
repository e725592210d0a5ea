/* The sidecar's state as JSON. Each is an admin task: only the control thread may call it. */
#pragma once

#include "sidecar/admin/task.h"

/* The argument of these admin tasks. */
struct question {
    uint32_t viewer; /* a tenant, who is shown only its own; or ADMIN */
    const char *argument;
};

admin_task_function report_status, report_clients, report_namespaces, report_tenants;

/* The numbers of the bits that are set. */
json_t *report_shards(uint64_t shards);

bool report_may_show(const struct admin *admin, uint32_t viewer, const struct namespace_view *view);

/* Sets the field `model` from a namespace's label. */
void report_put_model(json_t *object, const char *label);
