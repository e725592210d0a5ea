/* The SSD tier as JSON. Any thread but the control thread may call these. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

struct ssd;

json_t *ssd_report_rings(const struct ssd *ssd);

/*
 * Adds each namespace's share of the rings to a list of namespaces, and appends those of `tenant`
 * that only the rings know. NULL stands for every tenant, and for none that is known.
 */
void ssd_report_namespaces(struct ssd *ssd, json_t *namespaces, const char *tenant);

/* Appends a sentence for each ring that is down. */
void ssd_report_problems(const struct ssd *ssd, json_t *problems);
