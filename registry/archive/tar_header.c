#include "registry/archive/tar_header.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <tar.h>

#define USTAR_MAX_SIZE (8 * GIB - 1)
#define PAX_TYPE 'x'

struct ustar_header {
    char name[100], mode[8], uid[8], gid[8], size[12], mtime[12], checksum[8];
    char type, link[100], magic[6], version[2], unused[247];
};
_Static_assert(sizeof(struct ustar_header) == TAR_BLOCK, "a header is one block");

size_t tar_padding(uint64_t size)
{
    return -size % TAR_BLOCK;
}

static void add_block(struct buf *out, char type, const char *path, uint64_t size)
{
    struct ustar_header header = { .mode = "0000644",
                                   .uid = "0000000",
                                   .gid = "0000000",
                                   .mtime = "00000000000",
                                   .type = type,
                                   .magic = TMAGIC };
    unsigned sum = 0;

    snprintf(header.name, sizeof header.name, "%s", path);
    snprintf(header.size, sizeof header.size, "%011" PRIo64, size > USTAR_MAX_SIZE ? 0 : size);
    memcpy(header.version, TVERSION, TVERSLEN);
    memset(header.checksum, ' ', sizeof header.checksum);
    for (size_t i = 0; i < sizeof header; i++)
        sum += ((const uint8_t *)&header)[i];
    snprintf(header.checksum, sizeof header.checksum - 1, "%06o", sum);
    buf_add(out, &header, sizeof header);
}

/* A record starts with its length, which counts its own digits. */
static void add_record(struct buf *out, const char *key, const char *value)
{
    AUTO(drop_str) char *rest = xformat(" %s=%s\n", key, value);
    size_t length = strlen(rest);

    while (length < strlen(rest) + (size_t)snprintf(NULL, 0, "%zu", length))
        length++;
    buf_printf(out, "%zu%s", length, rest);
}

void tar_add_header(struct buf *out, const char *path, uint64_t size)
{
    if (size > USTAR_MAX_SIZE || strlen(path) >= sizeof((struct ustar_header *)NULL)->name) {
        AUTO(drop_str) char *digits = xformat("%" PRIu64, size);
        AUTO(buf_drop) struct buf records = { 0 };

        add_record(&records, "path", path);
        add_record(&records, "size", digits);
        add_block(out, PAX_TYPE, "PaxHeader", records.length);
        buf_add(out, records.data, records.length);
        buf_add(out, (char[TAR_BLOCK]){ 0 }, tar_padding(records.length));
    }
    add_block(out, REGTYPE, path, size);
}
