/* An archive is read once, and names its images last. So its files go into a repository that only
 * this import uses. Once every image is known to be whole, each takes its blobs from there. */
#include <stdio.h>

#include "common/encoding.h"
#include "registry/archive/images.h"
#include "registry/cli/output.h"
#include "registry/cli/progress.h"
#include "registry/cli/transfer/image_upload.h"
#include "registry/cli/transfer/import.h"

struct archive_import {
    const char *label;
    struct entry_reader *reader;
    struct progress_line progress;
    struct byte_source entry; /* that is being sent */

    struct remote staging;
    struct buf staged; /* a struct digest for each of its blobs */
    struct contents contents;
};

/* If the command is killed instead, garbage collection deletes the blobs. Until it does, another
 * try need not send them again. */
static void archive_import_drop(struct archive_import *import)
{
    const struct digest *digest;

    for (size_t i = 0; (digest = digest_at(&import->staged, i)); i++) {
        remote_delete_blob(&import->staging, digest);
        if (import->staging.client->status == 0)
            break;
    }
    buf_drop(&import->staged);
    contents_drop(&import->contents);
    entry_reader_drop(&import->reader);
}

static ssize_t read_entry(void *arg, void *bytes, size_t size, struct error *err)
{
    struct archive_import *import = arg;

    progress_show_bytes(&import->progress, import->label, entry_reader_position(import->reader),
                        entry_reader_size(import->reader));
    return import->entry.read(import->entry.arg, bytes, size, err);
}

static bool stage(void *arg, struct byte_source source, struct digest *digest, struct error *err)
{
    struct archive_import *import = arg;
    AUTO(remote_upload_drop) struct remote_upload upload = { &import->staging, *digest };

    import->entry = source;
    if (!remote_upload_begin(&upload, NULL, err) ||
        (*upload.id && !remote_upload_send((struct byte_source){ read_entry, import, source.size },
                                           &upload, err)))
        return false;
    *digest = upload.digest;
    buf_add(&import->staged, digest, sizeof *digest);
    return true;
}

static bool get_staged(void *import, const struct digest *digest, source_consumer *consume,
                       void *consumer_arg, struct error *err)
{
    return remote_get_blob(&((struct archive_import *)import)->staging, digest, consume,
                           consumer_arg, err);
}

static bool is_staged(void *import, const struct descriptor *part)
{
    return contents_find_blob(&((struct archive_import *)import)->contents, &part->digest);
}

static bool add_image(struct archive_import *import, const struct archived_image *image,
                      bool as_json, struct error *err)
{
    struct image_upload upload = { is_staged, get_staged, import };
    struct client *client = import->staging.client;
    struct repo shown = image->repo;

    if (!image_upload_run(&upload, &(struct remote){ client, image->repo }, &image->reference, err))
        return fail_context(err, "%s", image_text(&shown, &image->reference).text);
    if (upload.is_pushed)
        TEXT_COPY(shown.host, client->url.authority);

    /* clang-format off */
    json_auto_t *result = json_pack("{ss ss sI so sb}",
        "image", image_text(&shown, &image->reference).text,
        "digest", digest_text(&image->reference.digest).text,
        "size", (json_int_t)image->size,
        "platforms", json_strings(&image->platforms),
        "attachment", image->is_attachment);
    /* clang-format on */
    if (as_json)
        print_json_line(result);
    else
        print_image_line(stdout, "imported", result);
    return true;
}

static bool add_images(struct archive_import *import, const char *path, const char *name,
                       bool as_json, struct error *err)
{
    AUTO(archived_images_drop) struct archived_images images = { 0 };

    import->reader = entry_reader_open(path, err);

    bool ok = import->reader && contents_read(&import->contents, import->reader, err) &&
              archived_images_find(&import->contents, name, &images, err);
    progress_clear(&import->progress);
    for (size_t i = 0; ok && i < images.count; i++)
        ok = add_image(import, &images.items[i], as_json, err);
    return ok;
}

int import_archive(struct client *client, const char *path, const char *name, bool as_json)
{
    AUTO(archive_import_drop)
    struct archive_import import = {
        .label = text_equal(path, "-") ? "standard input" : path,
        .staging = remote_temporary(client),
        .contents.store = { stage, get_staged, &import },
    };
    struct error err;

    if (add_images(&import, path, name, as_json, &err))
        return EXIT_DONE;

    struct error_message message = error_message(&err);
    fprintf(stderr, "stowage: %s: %s\n", import.label, make_printable(message.text));
    if (as_json) {
        json_auto_t *result =
            json_pack("{so so}", "path", json_text(path), "error", json_text(message.text));
        print_json_line(result);
    }
    return EXIT_FAILED;
}
