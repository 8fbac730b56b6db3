#include "registry/archive/tar_header.h"

#include <archive.h>
#include <archive_entry.h>

#include "tests/unit/check.h"

static void check_header(const char *path, uint64_t size)
{
    AUTO(buf_drop) struct buf header = { 0 };
    struct archive *reader = archive_read_new();
    struct archive_entry *entry;

    tar_add_header(&header, path, size);
    archive_read_support_format_tar(reader);
    assert_int_equal(archive_read_open_memory(reader, header.data, header.length), ARCHIVE_OK);
    assert_int_equal(archive_read_next_header(reader, &entry), ARCHIVE_OK);
    assert_string_equal(archive_entry_pathname(entry), path);
    assert_int_equal(archive_entry_size(entry), size);
    archive_read_free(reader);
}

static void libarchive_reads_each_size_and_length_of_path(UNUSED void **state)
{
    static const uint64_t sizes[] = { 0, 1, 8 * GIB - 1, 8 * GIB, 100 * GIB };
    char path[150] = "";

    for (size_t length = 1; length < sizeof path; length++) {
        path[length - 1] = 'a';
        for (size_t i = 0; i < LENGTH(sizes); i++)
            check_header(path, sizes[i]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(libarchive_reads_each_size_and_length_of_path),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
