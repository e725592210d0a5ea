/*
 * A namespace's factors for people, as the pool file keeps them: "name=value name=value". A blank
 * in either is written as '_', and a long value is cut short. The model's name, if it has one,
 * comes first. Any thread.
 */
#pragma once

#include "sidecar/store/blocks/geometry.h"

#define LABEL_BYTES 924
#define LABEL_VALUE_BYTES 64

/* Ends with "..." in place of the factors that do not fit. `model_name` may be empty. */
void label_write(char label[static LABEL_BYTES], const char *model_name,
                 const struct geometry *geometry);
bool label_is_whole(const char *label);

/* A value as a label has it. */
void label_shorten(char shortened[static LABEL_VALUE_BYTES + 1], const char *text);

/* A model's name as a label has it. A long one keeps its end, which tells most in a path. */
void label_shorten_name(char shortened[static LABEL_VALUE_BYTES + 1], const char *name);

/* What to call the model: its name, or else the factor "model". False if it has neither. */
bool label_find_model(const char *label, char value[static LABEL_VALUE_BYTES + 1]);

/* False if the label has no such factor. */
bool label_find(const char *label, const char *name, char value[static LABEL_VALUE_BYTES + 1]);
