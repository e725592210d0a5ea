#include "meta/erasures.h"

#include "base/text.h"
#include "meta/back_end.h"

void host_report_write(struct writer *writer, const struct host_report *report)
{
    write_u32(writer, report->flags);
    write_u32(writer, report->lifetime_ms);
    write_u32(writer, report->confirmed);
    write_u32(writer, report->failed);
    write_text(writer, report->name.text);
    write_text(writer, report->address.text);
    write_text(writer, report->problem);
}

static void read_field(struct reader *reader, char *field, size_t capacity)
{
    const char *text = read_text(reader);
    reader->failed |= strlen(text) >= capacity;
    text_copy(field, capacity, text);
}

void host_report_read(struct reader *reader, struct host_report *report)
{
    *report = (struct host_report){0};
    report->flags = read_u32(reader);
    report->lifetime_ms = read_u32(reader);
    report->confirmed = read_u32(reader);
    report->failed = read_u32(reader);
    read_field(reader, report->name.text, sizeof report->name.text);
    read_field(reader, report->address.text, sizeof report->address.text);
    read_field(reader, report->problem, sizeof report->problem);
    reader->failed |=
        !*report->name.text || (*report->address.text && !owner_is_valid(report->address.text));
}
