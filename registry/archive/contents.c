#include "registry/archive/contents.h"

#include <stdlib.h>
#include <string.h>

#include "common/oci/manifest.h"
#include "common/text.h"
#include "registry/archive/layout.h"

#define MAX_LINK_DEPTH 8

static void file_free(void *arg)
{
    struct archived_file *file = arg;

    if (file)
        free(file->link);
    free(file);
}

/* As with tar, a later entry replaces an earlier one. */
static void add_file(struct contents *contents, const char *path, struct archived_file file)
{
    struct archived_file *copy = xalloc(sizeof *copy);

    *copy = file;
    file_free(table_put(&contents->files, path, copy));
}

struct start_recorder {
    struct byte_source source;
    struct archived_file *file;
    size_t length;
};

static ssize_t record_start(void *arg, void *bytes, size_t size, struct error *err)
{
    struct start_recorder *recorder = arg;
    ssize_t count = recorder->source.read(recorder->source.arg, bytes, size, err);
    size_t wanted = MIN((size_t)MAX(count, 0), sizeof recorder->file->start - recorder->length);

    memcpy(recorder->file->start + recorder->length, bytes, wanted);
    recorder->length += wanted;
    return count;
}

static bool store_file(struct contents *contents, const struct entry *entry, struct error *err)
{
    struct archived_file file = { .size = entry->content.size };
    struct start_recorder recorder = { entry->content, &file };

    blob_path_parse(entry->path, &file.digest);
    if (!contents->store.put(contents->store.arg,
                             (struct byte_source){ record_start, &recorder, file.size },
                             &file.digest, err))
        return false;

    /* A store that has the blob already does not read it. */
    while (recorder.length < MIN(file.size, sizeof file.start)) {
        ssize_t count =
            record_start(&recorder, (char[sizeof file.start]){ 0 }, sizeof file.start, err);

        if (count <= 0)
            return count == 0 && fail(err, ERR_INVALID, "it is cut short");
    }
    add_file(contents, entry->path, file);
    return true;
}

/* Docker's format allows any names. These are the ones that tools write, so that a tar file of
 * something else is refused without being stored first. */
static bool may_be_blob(const char *path)
{
    static const char *const endings[] = { ".json", ".tar", ".tar.gz", ".tgz", ".tar.zst" };
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;

    for (size_t i = 0; i < LENGTH(endings); i++)
        if (text_ends_with(name, endings[i]))
            return !text_after(name, "._"); /* macOS adds these to a tar file */
    return text_after(name, "sha256:") || strspn(name, "0123456789abcdef") >= 64;
}

/* People edit these lists to rename images, and some editors add a byte order mark. */
static bool read_list(struct byte_source source, struct buf *out, struct error *err)
{
    AUTO(buf_drop) struct buf text = { 0 };

    if (!source_read_all(source, MANIFEST_MAX_SIZE, &text, err))
        return false;

    const char *start = text_after(text.data, "\xef\xbb\xbf") ?: text.data;
    buf_drop(out);
    buf_add(out, start, text.length - (size_t)(start - text.data));
    return true;
}

/* A layout that was packed as `tar cf images.tar images` has its folder before each path. */
static const char *without_top_folder(const char *path)
{
    const char *slash = strchr(path, '/');

    return slash && (text_equal(slash + 1, LAYOUT_INDEX) ||
                     blob_path_parse(slash + 1, &(struct digest){ 0 }))
               ? slash + 1
               : path;
}

static bool read_index(struct contents *contents, const struct entry *entry, struct error *err)
{
    if (contents->index_path && !text_equal(contents->index_path, entry->path))
        return fail(err, ERR_INVALID, "the archive also has %s" FIX "import one layout at a time",
                    contents->index_path);
    free(contents->index_path);
    contents->index_path = xstrdup(entry->path);
    return read_list(entry->content, &contents->index, err);
}

static bool read_entry(struct contents *contents, const struct entry *entry, struct error *err)
{
    const char *path = without_top_folder(entry->path);

    if (entry->link) {
        add_file(contents, entry->path, (struct archived_file){ .link = xstrdup(entry->link) });
        return true;
    }
    if (text_equal(path, LAYOUT_INDEX))
        return read_index(contents, entry, err);
    if (text_equal(entry->path, DOCKER_MANIFEST))
        return read_list(entry->content, &contents->docker_manifest, err);
    return !may_be_blob(entry->path) ||
           store_file(contents, &(struct entry){ path, NULL, entry->content }, err);
}

bool contents_read(struct contents *contents, struct entry_reader *reader, struct error *err)
{
    struct entry entry;

    while (entry_reader_next(reader, &entry, err)) {
        if (!entry.path)
            return true;
        if (!read_entry(contents, &entry, err))
            return fail_context(err, "%s", entry.path);
    }
    return false;
}

void contents_drop(struct contents *contents)
{
    table_clear(&contents->files, file_free);
    buf_drop(&contents->index);
    drop_str(&contents->index_path);
    buf_drop(&contents->docker_manifest);
}

bool contents_add_blob(struct contents *contents, const char *text, struct digest *digest,
                       struct error *err)
{
    struct memory_reader reader = { text, strlen(text) };

    *digest = digest_of(DIGEST_SHA256, text, strlen(text));

    struct layout_path path = blob_path_of(digest);
    return store_file(contents, &(struct entry){ path.text, NULL, source_from_memory(&reader) },
                      err);
}

const struct archived_file *contents_find(const struct contents *contents, const char *path)
{
    AUTO(drop_str) char *resolved = entry_path_resolve(path);
    const struct archived_file *file = resolved ? table_get(&contents->files, resolved) : NULL;

    for (int depth = 0; file && file->link; depth++)
        file = depth < MAX_LINK_DEPTH ? table_get(&contents->files, file->link) : NULL;
    return file;
}

const struct archived_file *contents_find_blob(const struct contents *contents,
                                               const struct digest *digest)
{
    const struct archived_file *file = contents_find(contents, blob_path_of(digest).text);

    return file && digest_equal(&file->digest, digest) ? file : NULL;
}

void contents_alias_blob(struct contents *contents, const struct archived_file *file)
{
    if (!contents_find_blob(contents, &file->digest))
        add_file(contents, blob_path_of(&file->digest).text, *file);
}

void contents_forget_blob(struct contents *contents, const struct digest *digest)
{
    file_free(table_remove(&contents->files, blob_path_of(digest).text));
}
