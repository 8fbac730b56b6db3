/* Opens blob writers on partial files, so that downloads and uploads can be resumed. */
#include <string.h>

#include "common/encoding.h"
#include "storage/blob_writer_private.h"

/* A client may retry before the blob writer of its failed request has been closed. */
#define HANDOVER_MAX_WAIT (2 * SECOND)

static void name_for(const char *key, enum writer_kind kind, char name[WRITER_NAME_SIZE])
{
    struct digest hash = digest_of(DIGEST_SHA256, key, strlen(key));

    hex_encode(name, hash.bytes, WRITER_NAME_SIZE / 2);
    if (kind == WRITER_UPLOAD)
        name[0] = UPLOAD_INITIAL;
}

/* Opens a name that was claimed, and ends the claim on failure. */
static struct blob_writer *open_claimed(struct store *store, const char *name,
                                        enum writer_kind kind, const struct partial_file *entry,
                                        struct error *err)
{
    struct blob_writer *writer = blob_writer_open(store, name, entry->parked, entry->held, err);

    if (!writer) {
        partial_file_remove(store, name);
        partial_file_release(store, name, partial_file_charge(entry), NULL);
        return NULL;
    }
    writer->kind = kind;
    writer->charge = partial_file_charge(entry);
    writer->mark = (struct progress_mark){ entry->held, entry->synced };
    writer->marked = entry->parked;
    writer->synced_at = clock_ms();
    if (!blob_writer_check_file(writer, err))
        blob_writer_drop(&writer);
    return writer;
}

struct blob_writer *blob_writer_resume(struct store *store, const char *key, uint64_t *held,
                                       struct error *err)
{
    char name[WRITER_NAME_SIZE];
    struct blob_writer *writer = NULL;
    struct partial_file entry;

    name_for(key, WRITER_DOWNLOAD, name);
    if (partial_file_claim(store, name, HANDOVER_MAX_WAIT, &entry))
        writer = open_claimed(store, name, WRITER_DOWNLOAD, &entry, err);
    *held = writer ? entry.held : 0;
    return writer ? writer : blob_writer_new(store, NULL, err);
}

static struct blob_writer *open_upload(struct store *store, const struct repo *repo,
                                       const char *key, bool fresh, struct error *err)
{
    char name[WRITER_NAME_SIZE];
    struct partial_file entry;

    name_for(key, WRITER_UPLOAD, name);
    if (!partial_file_claim(store, name, HANDOVER_MAX_WAIT, &entry)) {
        error_set(err, ERR_BUSY,
                  "another request is writing to the upload" FIX "send one at a time");
        return NULL;
    }
    if (!fresh && !entry.parked) {
        partial_file_release(store, name, 0, NULL);
        error_set(err, ERR_NOT_FOUND, "it was finished, cancelled or left idle");
        return NULL;
    }

    struct blob_writer *writer = open_claimed(store, name, WRITER_UPLOAD, &entry, err);
    if (writer) {
        writer->repo = *repo;
        writer->unverified = !fresh;
    }
    return writer;
}

struct blob_writer *blob_writer_new_upload(struct store *store, const struct repo *repo,
                                           const char *key, struct error *err)
{
    return open_upload(store, repo, key, true, err);
}

struct blob_writer *blob_writer_resume_upload(struct store *store, const struct repo *repo,
                                              const char *key, uint64_t *held, struct error *err)
{
    struct blob_writer *writer = open_upload(store, repo, key, false, err);

    *held = writer ? writer->held : 0;
    return writer;
}

void blob_writer_suspend(struct blob_writer *writer)
{
    /* File times advance in ticks, so only a time in the past is sure to change with a write. */
    struct timespec times[2] = { { .tv_nsec = UTIME_OMIT }, { clock_wall_ms() / SECOND - 1, 0 } };

    writer->idle_mtime = futimens(writer->fd, times) == 0 ? times[1] : (struct timespec){ 0 };
}

bool blob_writer_continue(struct blob_writer *writer, struct error *err)
{
    struct stat st;

    if (fstat(writer->fd, &st) < 0 || st.st_mtim.tv_sec != writer->idle_mtime.tv_sec ||
        st.st_mtim.tv_nsec != writer->idle_mtime.tv_nsec)
        writer->unverified = true;
    return blob_writer_check_file(writer, err);
}

void blob_writer_park(struct blob_writer **writer)
{
    if (*writer)
        (*writer)->keep = true;
    blob_writer_drop(writer);
}
