#include "sidecar/pool/format.h"

#include "base/xxh3.h"

#define VERSION_OF_0_1 1
#define MAX_PAGES (MAX_POOL_BYTES / PAGE_BYTES)
#define MAX_TABLE_OFFSET (4 * MAX_POOL_BYTES)

struct pool_layout layout_next(struct pool_layout present, struct pool_layout wanted)
{
    bool is_free = wanted.table_offset >= layout_end(present) ||
                   (wanted.table_offset >= layout_pages_end(present) &&
                    layout_end(wanted) <= present.table_offset);
    if (!is_free)
        wanted.table_offset = MAX(layout_end(present), layout_end(wanted));
    return wanted;
}

#define MIGRATING_SEQUENCE 1U

static uint64_t checksum_of(const struct pool_header *header)
{
    return XXH3_64bits(&header->magic, sizeof *header - sizeof header->checksum);
}

static bool is_whole(const struct pool_header *header)
{
    return header->magic == POOL_MAGIC && header->checksum == checksum_of(header);
}

static const struct pool_header *newest_header(const struct pool_front *front)
{
    const struct pool_header *first = &front->headers[0], *second = &front->headers[1];
    if (!is_whole(second))
        return is_whole(first) ? first : NULL;
    return is_whole(first) && first->sequence >= second->sequence ? first : second;
}

static void list_sections(struct pool_section sections[static SECTION_EXTRAS],
                          struct pool_layout layout)
{
    uint64_t slots_end = layout_slots_end(layout);
    sections[0] =
        (struct pool_section){SECTION_PAGES, 0, POOL_PAGES_OFFSET, layout.page_count * PAGE_BYTES};
    sections[1] = (struct pool_section){SECTION_SLOTS, 0, layout.table_offset,
                                        slots_end - layout.table_offset};
    sections[2] =
        (struct pool_section){SECTION_EXTRAS, 0, slots_end, layout_end(layout) - slots_end};
}

/* ---- Reading ---- */

static int refuse_version(const char *path, uint32_t version, struct error *error)
{
    return FAIL(error, EINVAL,
                "--pool-file %s has format version %u, and this kvringd reads versions 1 to %d; it "
                "was left as it is. Run the release that wrote it, or remove it",
                path, version, POOL_VERSION);
}

static bool is_possible(struct pool_layout layout)
{
    return layout.page_count > 0 && layout.page_count <= MAX_PAGES &&
           layout.table_offset >= layout_pages_end(layout) &&
           layout.table_offset <= MAX_TABLE_OFFSET && layout.table_offset % HUGE_PAGE_BYTES == 0;
}

static int read_header(const struct pool_header *header, const char *path,
                       struct pool_contents *contents, struct error *error)
{
    struct pool_section found[SECTION_EXTRAS] = {0}, expected[SECTION_EXTRAS];
    if (header->version != POOL_VERSION)
        return refuse_version(path, header->version, error);
    for (uint64_t i = 0; i < MIN(header->section_count, MAX_POOL_SECTIONS); i++) {
        const struct pool_section *section = &header->sections[i];
        if (section->kind >= SECTION_PAGES && section->kind <= SECTION_EXTRAS)
            found[section->kind - SECTION_PAGES] = *section;
        else if (!(section->flags & SECTION_IS_OPTIONAL))
            return FAIL(error, EINVAL,
                        "--pool-file %s has a section of kind %u, which this kvringd does not "
                        "know; it was left as it is. Run the release that wrote it, or remove it",
                        path, section->kind);
    }
    contents->layout = (struct pool_layout){header->page_count, found[1].offset};
    if (!is_possible(contents->layout))
        return 0;
    list_sections(expected, contents->layout);
    if (memcmp(found, expected, sizeof found) == 0)
        contents->state = POOL_PRESENT;
    return 0;
}

/* With no whole header to go by, a page count is believed if the file's size bears it out. */
static enum pool_state guess_layout(const struct pool_front *front, bool is_old,
                                    uint64_t file_bytes, uint64_t unit, struct pool_layout *layout)
{
    const uint32_t counts[] = {front->page_count, front->headers[0].page_count,
                               front->headers[1].page_count};
    for (size_t i = 0; i < (is_old ? 1 : COUNT_OF(counts)); i++) {
        *layout = layout_for(counts[i]);
        if (is_possible(*layout) &&
            (file_bytes == round_up(layout_end(*layout), unit) ||
             (is_old && file_bytes == round_up(layout_slots_end(*layout), unit))))
            return is_old ? POOL_OF_0_1 : POOL_PRESENT;
    }
    return POOL_UNREADABLE;
}

static bool looks_present(const struct pool_header *header)
{
    return header->magic == POOL_MAGIC && header->version == POOL_VERSION;
}

/*
 * Until a migration has switched the version, 0.1 may have run since its headers were made. A later
 * header shows that the version is damaged.
 */
static bool is_of_0_1(const struct pool_front *front)
{
    const struct pool_header *newest = newest_header(front);
    return front->magic == POOL_MAGIC && front->version == VERSION_OF_0_1 &&
           (!newest || newest->sequence == MIGRATING_SEQUENCE);
}

int front_read(const struct pool_front *front, uint64_t file_bytes, uint64_t unit, const char *path,
               struct pool_contents *contents, struct error *error)
{
    bool is_old = is_of_0_1(front);
    const struct pool_header *header = is_old ? NULL : newest_header(front);
    *contents = (struct pool_contents){
        POOL_UNREADABLE,
        .is_damaged = !is_old && (!is_whole(&front->headers[0]) || !is_whole(&front->headers[1]) ||
                                  front->magic != POOL_MAGIC || front->version != POOL_VERSION)};
    if (header)
        return read_header(header, path, contents, error);
    /* A kill can leave a new file at the size of its front, with nothing in it yet. */
    if (file_bytes == 0 || (file_bytes == round_up(POOL_PAGES_OFFSET, unit) && front->magic == 0 &&
                            front->version <= POOL_VERSION)) {
        contents->state = POOL_BLANK;
        return 0;
    }
    bool is_present = looks_present(&front->headers[0]) || looks_present(&front->headers[1]);
    if (!is_present && front->magic != POOL_MAGIC)
        return FAIL(
            error, EINVAL,
            "--pool-file %s is not a kvring pool, and was left as it is; choose another path",
            path);
    if (!is_present && front->version > POOL_VERSION)
        return refuse_version(path, front->version, error);
    contents->state = front->page_count == 0 && (is_old || !is_present)
                          ? POOL_BLANK
                          : guess_layout(front, is_old, file_bytes, unit, &contents->layout);
    return 0;
}

/* ---- Writing ---- */

void front_write(struct pool_front *front, struct pool_layout layout)
{
    bool is_migrating = is_of_0_1(front);
    const struct pool_header *newest = newest_header(front);
    struct pool_header header = {
        .magic = POOL_MAGIC,
        .version = POOL_VERSION,
        .page_count = layout.page_count,
        .sequence =
            newest && !is_migrating ? newest->sequence + 1 : MIGRATING_SEQUENCE + !is_migrating,
        .section_count = SECTION_EXTRAS,
    };
    list_sections(header.sections, layout);
    header.checksum = checksum_of(&header);
    /* The one that counts is written last, so one of them is whole at every moment. */
    unsigned first = newest == &front->headers[0];
    atomic_signal_fence(memory_order_seq_cst);
    front->headers[first] = header;
    atomic_signal_fence(memory_order_seq_cst);
    front->headers[!first] = header;
    front->page_count = layout.page_count;
    front->version = POOL_VERSION;
    front->magic = POOL_MAGIC;
}

void front_clear(struct pool_front *front)
{
    front->page_count = 0;
    front->headers[0].magic = front->headers[1].magic = 0;
    front->version = POOL_VERSION;
    front->magic = POOL_MAGIC;
}
