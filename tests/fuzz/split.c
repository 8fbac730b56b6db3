/* Layers as they are scanned and split. Each line of the input describes one tar entry:
 *
 *   TYPE PATH [TARGET or DATA]
 *
 * TYPE is a header's type flag, so "x" makes a pax header and "L" a long name. "!" instead has the
 * rest of its line overwrite the previous header, at an offset of twice the next byte. The headers
 * get their checksums here, since a fuzzer would rarely find one. */
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/file.h"
#include "registry/derive/split_plan.h"
#include "storage/variants.h"
#include "tests/fuzz/fuzz.h"

#define MAX_ENTRIES 64
#define NAME_LENGTH 100
#define CHECKSUM_OFFSET 148

static void put_checksum(char *header)
{
    unsigned sum = 0;

    memset(header + CHECKSUM_OFFSET, ' ', 8);
    for (size_t i = 0; i < TAR_BLOCK; i++)
        sum += (unsigned char)header[i];
    snprintf(header + CHECKSUM_OFFSET, 8, "%06o", sum);
}

static char *add_blocks(struct buf *tar, size_t length)
{
    size_t padded = howmany(length, TAR_BLOCK) * TAR_BLOCK;

    return memset(buf_extend(tar, padded), 0, padded);
}

static void add_entry(struct buf *tar, char type, const char *path, const char *rest)
{
    bool is_link = type == '1' || type == '2';
    char *header = add_blocks(tar, TAR_BLOCK);
    size_t size = is_link ? 0 : strlen(rest);

    memcpy(header, path, strnlen(path, NAME_LENGTH));
    memcpy(header + 100, "0000755", 8);
    snprintf(header + 124, 12, "%011zo", size);
    header[156] = type;
    memcpy(header + 157, rest, is_link ? strnlen(rest, NAME_LENGTH) : 0);
    memcpy(header + 257, "ustar", 6);
    memset(header + 263, '0', 2);
    put_checksum(header);
    if (size == 0)
        return;

    /* A pax record ends in a newline, which a line cannot hold. */
    char *data = memcpy(add_blocks(tar, size), rest, size);
    for (char *at = data; (at = memchr(at, '|', size - (size_t)(at - data)));)
        *at = '\n';
}

static void build(char *input, struct buf *tar)
{
    size_t last_header = 0;

    for (int lines = 0; *input && lines < MAX_ENTRIES; lines++) {
        char *line = next_line(&input);

        if (strlen(line) < 2)
            continue;
        if (*line != '!') {
            char *rest = line + 2;
            const char *path = strsep(&rest, " ");

            last_header = tar->length;
            add_entry(tar, *line, path, rest ?: "");
        } else if (tar->length > 0) {
            char *header = tar->data + last_header;
            size_t offset = 2 * (size_t)(unsigned char)line[1];

            memcpy(header + offset, line + 2, strnlen(line + 2, TAR_BLOCK - offset));
            put_checksum(header);
        }
    }
    add_blocks(tar, 2 * TAR_BLOCK);
}

static bool scan(const struct buf *tar, tar_visitor *visit, void *arg, struct error *err)
{
    static const struct latch never;
    AUTO(drop_fd) int fd = memfd_create("layer", 0);

    assert(fd >= 0 && write(fd, tar->data, tar->length) == (ssize_t)tar->length);
    return tar_scan(&(struct source_layer){ fd, tar->length, .stopping = &never }, visit, arg, err);
}

/* What a scan has found. */
struct listing {
    const struct buf *tar;
    struct split_plan *plan; /* that is given the entries, or NULL */
    struct strings entries;
    uint64_t offset;
};

static void listing_drop(struct listing *listing)
{
    split_plan_drop(&listing->plan);
    strings_drop(&listing->entries);
}

static bool add_to_listing(void *arg, const struct tar_entry *entry, struct error *err)
{
    struct listing *listing = arg;
    AUTO(drop_str) char *text = xformat("%d %s %s", entry->type, entry->path, entry->target ?: "");
    bool movable = false;

    assert(entry->length % TAR_BLOCK == 0 && entry->length > 0);
    assert(listing->offset + entry->length <= listing->tar->length);
    if (listing->plan && !split_plan_add(listing->plan, entry, &movable, err))
        return false;
    /* Such an entry is copied from its saved headers. */
    assert(!movable ||
           !memcmp(entry->headers, listing->tar->data + listing->offset, entry->length));
    strings_add(&listing->entries, text);
    listing->offset += entry->length;
    return true;
}

/* A part must read as exactly the entries that were planned for it. */
static void check_part(const struct listing *whole, size_t part)
{
    AUTO(buf_drop) struct buf tar = { 0 };
    AUTO(listing_drop) struct listing found = { &tar };
    AUTO(strings_drop) struct strings wanted = { 0 };
    struct planned_entry entry;
    struct error err;

    /* libarchive is stricter with the first header, by which it recognises the format, and with
     * the first link. */
    add_entry(&tar, '2', "first", "target");
    for (size_t i = 0, offset = 0; split_plan_entry(whole->plan, i, &entry); i++) {
        if (entry.parts >> part & 1) {
            buf_add(&tar, whole->tar->data + offset, entry.length);
            strings_add(&wanted, whole->entries.items[i]);
        }
        offset += entry.length;
    }
    add_blocks(&tar, 2 * TAR_BLOCK);
    assert(scan(&tar, add_to_listing, &found, &err) && found.entries.count == 1 + wanted.count);
    for (size_t i = 0; i < wanted.count; i++)
        assert(text_equal(found.entries.items[1 + i], wanted.items[i]));
}

void fuzz(char *input, UNUSED size_t length)
{
    AUTO(buf_drop) struct buf tar = { 0 };
    AUTO(listing_drop) struct listing whole = { &tar, split_plan_new() };
    struct planned_entry entry;
    struct error err = { 0 };
    unsigned previous = 0;
    size_t count = 0;

    build(input, &tar);
    if (!explained(scan(&tar, add_to_listing, &whole, &err) &&
                       split_plan_finish(whole.plan, 2 * KIB, &count, &err),
                   &err))
        return;

    /* No entry is lost. Those with data are in one part each, and the layer is read only once. */
    assert(count >= 2 && count <= SPLIT_MAX_PARTS);
    for (size_t i = 0; i < whole.entries.count; i++) {
        assert(split_plan_entry(whole.plan, i, &entry));
        assert(entry.parts && entry.parts >> count == 0);
        assert(entry.movable || (!(entry.parts & (entry.parts - 1)) && entry.parts >= previous));
        previous = entry.movable ? previous : entry.parts;
    }
    for (size_t part = 0; part < count; part++)
        check_part(&whole, part);
}
