/* Downloads and uploads that outlast a failure or a restart.
 *
 * A resumable blob writer is named by the hash of its key. While nobody has it open it is parked:
 * its files stay in tmp/ and count against the cap, until it is resumed, expires or has to make
 * room.
 */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/encoding.h"
#include "storage/blob_writer_private.h"

#define SYNC_INTERVAL (30 * SECOND)
#define SMALLEST_PARKED_DOWNLOAD MIB

/* A client that retries can be back before the blob writer that failed it has been parked. */
#define HANDOVER_MAX_WAIT (2 * SECOND)

/* The first character of an upload's name, in place of a hex digit. */
#define UPLOAD_INITIAL 'u'

/* An entry of store->blob writers. */
struct resumable {
    bool open, parked;
    uint64_t held, synced;
    int64_t parked_at;
};

static void name_for(const char *key, enum writer_kind kind, char name[WRITER_NAME_SIZE])
{
    struct digest hash = digest_of(DIGEST_SHA256, key, strlen(key));

    hex_encode(name, hash.bytes, WRITER_NAME_SIZE / 2);
    if (kind == WRITER_UPLOAD)
        name[0] = UPLOAD_INITIAL;
}

static void read_boot_id(struct progress_mark *mark)
{
    AUTO(buf_drop) struct buf id = { 0 };
    struct error ignored;

    if (file_read("/proc/sys/kernel/random/boot_id", sizeof mark->boot_id, &id, &ignored))
        TEXT_COPY(mark->boot_id, id.data);
}

uint64_t resumable_charge(uint64_t size)
{
    return space_charge(size) + space_charge(sizeof(struct progress_mark));
}

static uint64_t parked_charge(const struct resumable *entry)
{
    return entry->parked ? resumable_charge(entry->held) : 0;
}

static void remove_files(struct store *store, const char *name)
{
    unlinkat(store->folder_fd, blob_writer_path(name, MARK_SUFFIX).text, 0);
    unlinkat(store->folder_fd, blob_writer_path(name, PART_SUFFIX).text, 0);
}

/* Gives the entry as it was. False if a blob writer of this name stays open for `max_wait`. */
static bool claim(struct store *store, const char *name, int64_t max_wait, struct resumable *out)
{
    int64_t deadline = clock_ms() + max_wait;
    struct resumable *entry;

    LOCKED(&store->lock);
    while ((entry = table_get(&store->partial_files, name)) && entry->open)
        if (!cond_wait_until(&store->writer_closed, &store->lock, deadline))
            return false;
    if (!entry) {
        entry = xalloc(sizeof *entry);
        table_put(&store->partial_files, name, entry);
    }
    *out = *entry;
    entry->open = true;
    return true;
}

/* Ends a claim that had `charge` reserved. With a `mark`, the files stay parked. */
static void unclaim(struct store *store, const char *name, uint64_t charge,
                    const struct progress_mark *mark)
{
    LOCKED(&store->lock);
    pthread_cond_broadcast(&store->writer_closed);
    store->reserved -= charge;
    if (!mark) {
        free(table_remove(&store->partial_files, name));
        return;
    }
    struct resumable *entry = table_get(&store->partial_files, name);
    *entry = (struct resumable){ false, true, mark->written, mark->synced, clock_ms() };
    store->reserved += parked_charge(entry);
}

/* Opens a name that was claimed, and ends the claim on failure. */
static struct blob_writer *open_claimed(struct store *store, const char *name,
                                        enum writer_kind kind, const struct resumable *entry,
                                        struct error *err)
{
    struct blob_writer *writer = blob_writer_open(store, name, entry->parked, entry->held, err);

    if (!writer) {
        remove_files(store, name);
        unclaim(store, name, parked_charge(entry), NULL);
        return NULL;
    }
    writer->kind = kind;
    writer->charge = parked_charge(entry);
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
    struct resumable entry;

    name_for(key, WRITER_DOWNLOAD, name);
    if (claim(store, name, HANDOVER_MAX_WAIT, &entry))
        writer = open_claimed(store, name, WRITER_DOWNLOAD, &entry, err);
    *held = writer ? entry.held : 0;
    return writer ? writer : blob_writer_new(store, NULL, err);
}

static struct blob_writer *open_upload(struct store *store, const struct repo *repo,
                                       const char *key, bool fresh, struct error *err)
{
    char name[WRITER_NAME_SIZE];
    struct resumable entry;

    name_for(key, WRITER_UPLOAD, name);
    if (!claim(store, name, HANDOVER_MAX_WAIT, &entry)) {
        error_set(err, ERR_BUSY,
                  "another request is writing to the upload" FIX "send one at a time");
        return NULL;
    }
    if (!fresh && !entry.parked) {
        unclaim(store, name, 0, NULL);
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

/* Says on disk that `held` bytes are worth keeping. Failing loses only the chance to resume. */
static void write_mark(struct blob_writer *writer, bool sync)
{
    struct progress_mark *mark = &writer->mark;

    if (sync && mark->synced < writer->held) {
        /* The kernel reports a lost write once: this file can no longer be published safely. */
        if (fdatasync(writer->fd) < 0) {
            writer->spent = true;
            return;
        }
        mark->synced = writer->held;
        writer->synced_at = clock_ms();
    }
    mark->written = writer->held;
    if (!mark->boot_id[0])
        read_boot_id(mark);

    AUTO(drop_fd)
    int fd = openat(writer->store->folder_fd, blob_writer_path(writer->name, MARK_SUFFIX).text,
                    O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    writer->marked |= fd >= 0;

    /* An empty mark stands for an empty upload, and takes no block. */
    if (fd >= 0 && mark->written)
        file_write_at(fd, mark, sizeof *mark, 0);
}

void resumable_checkpoint(struct blob_writer *writer)
{
    write_mark(writer, clock_ms() - writer->synced_at > SYNC_INTERVAL);
}

void blob_writer_acknowledge(struct blob_writer *writer, uint64_t size)
{
    if (writer->marked && size == writer->held)
        return;
    writer->held = size;
    resumable_checkpoint(writer);
}

void blob_writer_suspend(struct blob_writer *writer)
{
    /* The kernel dates a write by its last tick, so only a time in the past is sure to change. */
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

static bool park(struct blob_writer *writer)
{
    struct error ignored;

    if (!blob_writer_check_file(writer, &ignored) || ftruncate(writer->fd, (off_t)writer->held) < 0)
        return false;
    write_mark(writer, true);
    return !writer->spent;
}

void resumable_close(struct blob_writer *writer)
{
    bool keep = writer->kind == WRITER_UPLOAD ? writer->keep && writer->marked
                                              : writer->held >= SMALLEST_PARKED_DOWNLOAD;
    bool parked = keep && park(writer);

    drop_fd(&writer->fd);
    if (!parked && !writer->digest.algorithm)
        remove_files(writer->store, writer->name);
    unclaim(writer->store, writer->name, writer->charge, parked ? &writer->mark : NULL);
}

void blob_writer_park(struct blob_writer **writer)
{
    if (*writer)
        (*writer)->keep = true;
    blob_writer_drop(writer);
}

bool partial_files_adopt(struct store *store, const char *file)
{
    struct progress_mark mark = { 0 }, here = { 0 };
    char name[WRITER_NAME_SIZE];
    struct resumable entry;
    struct stat st;

    TEXT_COPY(name, file);
    const char *suffix = file + strlen(name);
    if (!text_equal(suffix, PART_SUFFIX) && !text_equal(suffix, MARK_SUFFIX))
        return false;
    if (table_get(&store->partial_files, name))
        return true;

    AUTO(drop_fd)
    int mark_fd =
        openat(store->folder_fd, blob_writer_path(name, MARK_SUFFIX).text, O_RDONLY | O_CLOEXEC);
    AUTO(drop_fd)
    int fd =
        openat(store->folder_fd, blob_writer_path(name, PART_SUFFIX).text, O_WRONLY | O_CLOEXEC);
    if (fd < 0 || mark_fd < 0 || fstat(fd, &st) < 0)
        return false;
    if (!file_read_at(mark_fd, &mark, sizeof mark, 0))
        mark = (struct progress_mark){ 0 };

    read_boot_id(&here);
    if (!here.boot_id[0] || memcmp(here.boot_id, mark.boot_id, sizeof mark.boot_id) != 0)
        mark.written = mark.synced;
    if ((!mark.written && name[0] != UPLOAD_INITIAL) || mark.written > (uint64_t)st.st_size ||
        ftruncate(fd, (off_t)mark.written) < 0 || !claim(store, name, 0, &entry))
        return false;
    unclaim(store, name, 0, &mark);
    return true;
}

struct parked_search {
    bool uploads;
    int64_t before;
    char name[WRITER_NAME_SIZE]; /* of the oldest that was parked by then */
    uint64_t charge;             /* of all */
};

static bool search_parked(const char *name, void *value, void *arg)
{
    const struct resumable *entry = value;
    struct parked_search *search = arg;

    if (entry->open || (name[0] == UPLOAD_INITIAL) != search->uploads)
        return true;
    search->charge += parked_charge(entry);
    if (entry->parked_at <= search->before) {
        search->before = entry->parked_at;
        TEXT_COPY(search->name, name);
    }
    return true;
}

uint64_t partial_files_parked_charge(struct store *store, enum parked_kind kind)
{
    struct parked_search search = { kind == PARKED_UPLOADS };

    LOCKED(&store->lock);
    table_filter(&store->partial_files, search_parked, &search);
    return search.charge;
}

bool partial_files_discard_parked(struct store *store, enum parked_kind kind, int64_t idle)
{
    struct parked_search search = { kind == PARKED_UPLOADS, .before = clock_ms() - idle };
    struct resumable entry;

    pthread_mutex_lock(&store->lock);
    table_filter(&store->partial_files, search_parked, &search);
    pthread_mutex_unlock(&store->lock);

    if (!search.name[0] || !claim(store, search.name, 0, &entry))
        return false;
    remove_files(store, search.name);
    unclaim(store, search.name, parked_charge(&entry), NULL);
    return true;
}
