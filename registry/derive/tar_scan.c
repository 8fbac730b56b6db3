#include "registry/derive/tar_scan.h"

#include <archive.h>
#include <archive_entry.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "common/buf.h"
#include "common/text.h"

/* Fields of a header block, from POSIX. */
#define SIZE_OFFSET 124
#define SIZE_LENGTH 12
#define TYPE_OFFSET 156
#define MAX_OCTAL_SIZE (8 * GIB - 1)

#define NOT_IN_HEADERS UINT64_MAX

struct tar_scanner {
    struct layer_reader *reader;
    struct archive *archive;
    struct error *err;
    bool read_failed; /* and `err` says why */

    /* What libarchive was given last. */
    const char *chunk;
    size_t chunk_length;
    uint64_t chunk_offset;

    /* libarchive does not give an entry's raw headers, so they are copied as they pass. */
    uint64_t headers_offset;
    struct buf headers;
};

static void scanner_drop(struct tar_scanner *scanner)
{
    archive_read_free(scanner->archive);
    layer_reader_drop(&scanner->reader);
    buf_drop(&scanner->headers);
}

/* Copies the bytes of the current chunk that belong to the headers, up to the offset `end`. */
static bool save_headers(struct tar_scanner *scanner, uint64_t end)
{
    uint64_t start = MAX(scanner->headers_offset, scanner->chunk_offset);

    if (start < end)
        buf_add(&scanner->headers, scanner->chunk + (start - scanner->chunk_offset), end - start);
    return scanner->headers.length <= TAR_MAX_HEADERS ||
           fail(scanner->err, ERR_INVALID, "an entry's headers are larger than the limit of %s",
                human_size(TAR_MAX_HEADERS).text);
}

static la_ssize_t read_chunk(UNUSED struct archive *archive, void *arg, const void **bytes)
{
    struct tar_scanner *scanner = arg;
    uint64_t end = scanner->chunk_offset + scanner->chunk_length;

    scanner->read_failed = scanner->read_failed || !save_headers(scanner, end) ||
                           !layer_reader_read(scanner->reader, LAYER_CHUNK, &scanner->chunk,
                                              &scanner->chunk_length, scanner->err);
    scanner->chunk_offset = end;
    *bytes = scanner->chunk;
    return scanner->read_failed ? -1 : (la_ssize_t)scanner->chunk_length;
}

static bool fail_reading(struct tar_scanner *scanner)
{
    return !scanner->read_failed &&
           fail(scanner->err, ERR_INVALID, "it is not a valid tar file: %s",
                archive_error_string(scanner->archive) ?: "no details");
}

static uint64_t position(struct tar_scanner *scanner)
{
    return (uint64_t)archive_filter_bytes(scanner->archive, 0);
}

static uint64_t padded(uint64_t size)
{
    return (size + TAR_BLOCK - 1) / TAR_BLOCK * TAR_BLOCK;
}

/* 0 if the size is not written in octal, as that of a file of 8 GiB cannot be. */
static uint64_t size_field(const char *block)
{
    char field[SIZE_LENGTH + 1] = { 0 };

    return strtoull(memcpy(field, block + SIZE_OFFSET, SIZE_LENGTH), NULL, 8);
}

/* Skips one pax header, or GNU's long names. The readers disagree about other combinations. */
static const char *find_main_header(const struct buf *headers)
{
    bool has_pax = false, has_name = false, has_target = false;

    for (uint64_t offset = 0; offset + TAR_BLOCK <= headers->length;) {
        const char *block = headers->data + offset;
        char flag = block[TYPE_OFFSET];
        bool *seen = flag == 'x'   ? &has_pax
                     : flag == 'L' ? &has_name
                     : flag == 'K' ? &has_target
                                   : NULL;

        if (!seen)
            return has_pax && (has_name || has_target) ? NULL : block;
        if (*seen || size_field(block) > TAR_MAX_HEADERS)
            break;
        *seen = true;
        offset += TAR_BLOCK + padded(size_field(block));
    }
    return NULL;
}

/* False unless the type flag is one that runtimes unpack, and libarchive took it the same way. */
static bool find_type(char flag, struct archive_entry *parsed, enum tar_type *out)
{
    mode_t type = archive_entry_filetype(parsed);

    switch (flag) {
    case '\0':
    case '0':
        *out = TAR_FILE;
        return type == AE_IFREG;
    case '1':
        *out = TAR_HARD_LINK;
        return archive_entry_hardlink(parsed) && type != AE_IFDIR;
    case '2':
        *out = TAR_SYMLINK;
        return archive_entry_symlink(parsed);
    case '3':
    case '4':
    case '6':
        *out = TAR_SPECIAL;
        return true;
    case '5':
        *out = TAR_FOLDER;
        return true;
    default:
        return false;
    }
}

/* Whether libarchive ended the entry where Go will. `body` is all that follows the main header. */
static bool has_expected_length(const char *header, struct archive_entry *parsed,
                                enum tar_type type, uint64_t body)
{
    uint64_t size = (uint64_t)archive_entry_size(parsed);

    if (type != TAR_FILE)
        return body == 0;
    return body == padded(size_field(header)) || (size > MAX_OCTAL_SIZE && body == padded(size));
}

/* podman sets overlayfs's own attributes if a layer has them, and a device 0:0 is a whiteout. */
static bool check_attributes(struct archive_entry *parsed, struct tar_entry *entry,
                             struct error *err)
{
    bool for_overlay = archive_entry_filetype(parsed) == AE_IFCHR && !archive_entry_rdev(parsed);
    const char *name;
    const void *value;
    size_t size;

    entry->is_inherited = archive_entry_perm(parsed) & S_ISGID;
    archive_entry_xattr_reset(parsed);
    while (archive_entry_xattr_next(parsed, &name, &value, &size) == ARCHIVE_OK) {
        entry->is_inherited |= text_equal(name, "system.posix_acl_default");
        for_overlay |= text_after(name, "trusted.overlay.") || text_after(name, "user.overlay.");
    }
    return !for_overlay ||
           fail(err, ERR_INVALID, "it has metadata of overlayfs at %s", entry->path);
}

/* Reads past the data of the entry whose headers were just parsed. */
static bool read_entry(struct tar_scanner *scanner, struct archive_entry *parsed,
                       struct tar_entry *out)
{
    uint64_t start = scanner->headers_offset, data_offset = position(scanner);

    if (!save_headers(scanner, data_offset))
        return false;
    scanner->headers_offset = NOT_IN_HEADERS;
    if (archive_read_data_skip(scanner->archive) != ARCHIVE_OK)
        return fail_reading(scanner);

    const char *header = find_main_header(&scanner->headers);
    *out = (struct tar_entry){
        .path = archive_entry_pathname(parsed) ?: "",
        .target = archive_entry_hardlink(parsed) ?: archive_entry_symlink(parsed),
        .length = position(scanner) - start,
        .headers = scanner->headers.data,
    };

    uint64_t body = header ? out->length - (uint64_t)(header - out->headers) - TAR_BLOCK : 0;
    out->has_data = body > 0;
    if (!header || !*out->path || scanner->headers.length != data_offset - start ||
        !find_type(header[TYPE_OFFSET], parsed, &out->type) ||
        !has_expected_length(header, parsed, out->type, body))
        return fail(scanner->err, ERR_INVALID, "it has an unusual tar header at %s", out->path);
    return check_attributes(parsed, out, scanner->err);
}

bool tar_scan(const struct source_layer *layer, tar_visitor *visit, void *arg, struct error *err)
{
    AUTO(scanner_drop)
    struct tar_scanner scanner = { layer_reader_new(layer, false, err), must(archive_read_new()),
                                   err };
    struct archive_entry *parsed;
    struct tar_entry entry;

    if (!scanner.reader)
        return false;
    if (archive_read_support_format_tar(scanner.archive) != ARCHIVE_OK ||
        archive_read_open(scanner.archive, &scanner, NULL, read_chunk, NULL) != ARCHIVE_OK)
        return fail_reading(&scanner);

    for (;;) {
        int code = archive_read_next_header(scanner.archive, &parsed);

        if (code == ARCHIVE_EOF && !scanner.read_failed)
            return true;

        /* libarchive warns of a name that is not ASCII, and then gives its bytes unchanged. */
        if (code != ARCHIVE_OK &&
            (code != ARCHIVE_WARN || archive_errno(scanner.archive) != EILSEQ))
            return fail_reading(&scanner);
        if (!read_entry(&scanner, parsed, &entry) || !visit(arg, &entry, err))
            return false;
        scanner.headers_offset = position(&scanner);
        scanner.headers.length = 0;
    }
}
