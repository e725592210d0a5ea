#include "sidecar/store/blocks/label.h"

#include <stdio.h>

#include "base/text.h"

#define MORE " ..."
#define CUT "..."

void label_shorten(char shortened[static LABEL_VALUE_BYTES + 1], const char *text)
{
    text_copy(shortened, LABEL_VALUE_BYTES + 1, text);
    text_make_printable(shortened);
    for (char *blank = shortened; (blank = strchr(blank, ' '));)
        *blank = '_';
}

void label_shorten_name(char shortened[static LABEL_VALUE_BYTES + 1], const char *name)
{
    char end[LABEL_VALUE_BYTES + 1];
    if (strlen(name) > LABEL_VALUE_BYTES) {
        name += strlen(name) - (LABEL_VALUE_BYTES - strlen(CUT));
        while ((*name & 0xc0) == 0x80) /* within a UTF-8 character */
            name++;
        text_copy(stpcpy(end, CUT), sizeof end - strlen(CUT), name);
        name = end;
    }
    label_shorten(shortened, name);
}

void label_write(char label[static LABEL_BYTES], const char *model_name,
                 const struct geometry *geometry)
{
    size_t length = 0;
    label[0] = '\0';
    if (*model_name)
        length = (size_t)sprintf(label, NAME_FACTOR "=%.*s", LABEL_VALUE_BYTES, model_name);
    for (uint32_t i = 0; i < geometry->factor_count; i++) {
        char name[LABEL_VALUE_BYTES + 1], value[LABEL_VALUE_BYTES + 1];
        label_shorten(name, geometry->factors[i].name);
        label_shorten(value, geometry->factors[i].value);
        if (length + strlen(name) + strlen(value) + 2 + sizeof MORE > LABEL_BYTES) {
            memcpy(label + length, MORE, sizeof MORE);
            return;
        }
        length += (size_t)sprintf(label + length, "%s%s=%s", length ? " " : "", name, value);
    }
}

bool label_is_whole(const char *label)
{
    return !text_ends_with(label, MORE);
}

bool label_find(const char *label, const char *name, char value[static LABEL_VALUE_BYTES + 1])
{
    char wanted[LABEL_VALUE_BYTES + 1];
    label_shorten(wanted, name);
    size_t length = strlen(wanted);
    for (const char *at = label; *at; at += strcspn(at, " "), at += *at == ' ') {
        if (strncmp(at, wanted, length) == 0 && at[length] == '=') {
            at += length + 1;
            text_copy(value, MIN(strcspn(at, " "), LABEL_VALUE_BYTES) + 1, at);
            return true;
        }
    }
    return false;
}

bool label_find_model(const char *label, char value[static LABEL_VALUE_BYTES + 1])
{
    return label_find(label, NAME_FACTOR, value) || label_find(label, "model", value);
}
