#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#include "common/encoding.h"
#include "storage/blob_writer_private.h"
#include "storage/folder.h"
#include "storage/gc.h"

#define GROWTH_STEP (8 * MIB)
#define SYNC_INTERVAL (30 * SECOND)
#define SMALLEST_PARKED_DOWNLOAD MIB

/* Tries again after recreating tmp/, or after evicting to free an inode. */
static int create_file(struct store *store, const char *path, struct error *err)
{
    const int flags = O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC;
    int fd = openat(store->folder_fd, path, flags, 0600);
    bool full = errno == ENOSPC;
    bool misplaced = errno == ENOENT || errno == ENOTDIR || errno == EACCES;

    if (fd < 0 && (full || misplaced)) {
        if (full ? !space_keep_inodes(store, err) : !folder_repair(store, err))
            return -1;
        fd = openat(store->folder_fd, path, flags, 0600);
    }
    if (fd < 0)
        error_set_errno(err, "creating a file in %s/" TMP_FOLDER, store->options.path);
    return fd;
}

struct blob_writer *blob_writer_open(struct store *store, const char *name, bool exists,
                                     uint64_t held, struct error *err)
{
    struct store_path path = tmp_path(name, PART_SUFFIX);

    if (!folder_ok(store, err) && !folder_repair(store, err))
        return NULL;

    int fd = exists ? openat(store->folder_fd, path.text, O_RDWR | O_CLOEXEC)
                    : create_file(store, path.text, err);
    if (fd < 0 && exists)
        error_set_errno(err, "opening %s", path.text);
    if (fd < 0)
        return NULL;

    struct blob_writer *writer = xalloc(sizeof *writer);
    *writer = (struct blob_writer){
        .store = store, .fd = fd, .capacity = held, .extent = held, .flushed = held, .held = held
    };
    TEXT_COPY(writer->name, name);
    return writer;
}

struct blob_writer *blob_writer_new(struct store *store, const struct repo *repo, struct error *err)
{
    uint8_t id[WRITER_NAME_SIZE / 2];
    char name[WRITER_NAME_SIZE];

    random_bytes(id, sizeof id);
    hex_encode(name, id, sizeof id);

    struct blob_writer *writer = blob_writer_open(store, name, false, 0, err);
    if (writer && repo && repo_is_local(repo))
        writer->repo = *repo;
    return writer;
}

static bool fail_tampered(struct blob_writer *writer, const char *what, struct error *err)
{
    writer->unusable = true;
    return fail(err, ERR_IO,
                "the temporary file %s/%s was %s by another program; nothing was stored",
                writer->store->options.path, tmp_path(writer->name, PART_SUFFIX).text, what);
}

bool blob_writer_check_file(struct blob_writer *writer, struct error *err)
{
    uint64_t extent = writer->extent; /* read first, since other threads may be extending both */
    struct stat st;

    if (writer->unusable)
        return fail(err, ERR_IO, "an earlier write to %s was lost", writer->store->options.path);
    if (fstat(writer->fd, &st) < 0)
        return fail_errno(err, "checking a file in %s", writer->store->options.path);
    if (st.st_nlink == 0)
        return fail_tampered(writer, "deleted or replaced", err);
    return (uint64_t)st.st_size >= extent || fail_tampered(writer, "truncated", err);
}

static uint64_t charge_for(const struct blob_writer *writer, uint64_t size)
{
    return writer->kind == WRITER_PLAIN ? space_charge(size) : resumable_charge(size);
}

static struct space_request request_for(struct blob_writer *writer, uint64_t size)
{
    uint64_t charge = charge_for(writer, size);

    return (struct space_request){
        .charge = charge - MIN(charge, writer->charge),
        .promised = &writer->promised,
        .for_push = *writer->repo.name,
    };
}

static bool grow(struct blob_writer *writer, uint64_t size, bool may_evict, struct error *err)
{
    struct space_request request = request_for(writer, size);

    if (request.charge && !(may_evict ? space_take(writer->store, &request, err)
                                      : space_take_free(writer->store, &request)))
        return false;
    writer->charge += request.charge;

    /* Allocating now avoids fragmentation, and shows the next reservation the real free space. */
    if (size > writer->capacity &&
        fallocate(writer->fd, FALLOC_FL_KEEP_SIZE, (off_t)writer->capacity,
                  (off_t)(size - writer->capacity)) < 0 &&
        errno != EOPNOTSUPP && errno != EINTR)
        return fail_errno(err, "allocating %s in %s", human_size(size).text,
                          writer->store->options.path);
    writer->capacity = MAX(writer->capacity, size);
    return true;
}

bool blob_writer_reserve(struct blob_writer *writer, uint64_t size, struct error *err)
{
    return grow(writer, size, true, err);
}

bool blob_writer_expect(struct blob_writer *writer, uint64_t size, struct error *err)
{
    if (grow(writer, size, false, err))
        return true;

    struct space_request request = request_for(writer, size);
    return space_promise(writer->store, &request, err);
}

bool blob_writer_trim(struct blob_writer *writer, uint64_t size, struct error *err)
{
    uint64_t charge = MIN(writer->charge, charge_for(writer, size));

    /* Without the check, ftruncate would fill a truncated file up with zeros. */
    if (!blob_writer_check_file(writer, err))
        return false;
    writer->extent = size;
    if (!writer->linked && ftruncate(writer->fd, (off_t)size) < 0)
        return fail_errno(err, "truncating a file in %s", writer->store->options.path);
    space_release(writer->store, writer->charge - charge);
    space_withdraw(writer->store, &writer->promised);
    writer->charge = charge;
    writer->capacity = size;
    writer->flushed = MIN(writer->flushed, size);
    return true;
}

bool blob_writer_write(struct blob_writer *writer, const void *bytes, size_t length,
                       uint64_t offset, struct error *err)
{
    if (*writer->repo.name)
        activity_note_upload(writer->store, &writer->repo);
    if (!blob_writer_check_file(writer, err))
        return false;
    if (!file_write_at(writer->fd, bytes, length, offset))
        return fail_errno(err, "writing to %s", writer->store->options.path);

    uint64_t extent = writer->extent;
    while (length && extent < offset + length &&
           !atomic_compare_exchange_weak(&writer->extent, &extent, offset + length))
        continue;
    return true;
}

bool blob_writer_append(struct blob_writer *writer, const void *bytes, size_t length,
                        uint64_t offset, struct error *err)
{
    uint64_t end = offset + length;

    /* Reserve an eighth ahead, so that small files waste little and large ones rarely ask. */
    if (end > writer->capacity && !grow(writer, end + MIN(end / 8, GROWTH_STEP), false, err) &&
        !grow(writer, end, true, err))
        return false;
    return blob_writer_write(writer, bytes, length, offset, err);
}

int blob_writer_fd(const struct blob_writer *writer)
{
    return writer->fd;
}

/* Records on disk that `held` bytes are valid. A failure only prevents resuming. */
static void write_mark(struct blob_writer *writer, bool must_sync)
{
    struct progress_mark *mark = &writer->mark;
    bool sync = must_sync || clock_ms() - writer->synced_at > SYNC_INTERVAL;

    if (sync && mark->synced < writer->held) {
        /* The kernel reports a lost write once: this file can no longer be published safely. */
        if (fdatasync(writer->fd) < 0) {
            writer->unusable = true;
            return;
        }
        mark->synced = writer->held;
        writer->synced_at = clock_ms();
    }
    mark->written = writer->held;
    if (!mark->boot_id[0])
        read_boot_id(mark);

    AUTO(drop_fd) int fd = tmp_open(writer->store, writer->name, MARK_SUFFIX, O_WRONLY | O_CREAT);
    writer->marked |= fd >= 0;

    /* An empty mark means an empty upload, and takes no disk block. */
    if (fd >= 0 && mark->written)
        file_write_at(fd, mark, sizeof *mark, 0);
}

void blob_writer_acknowledge(struct blob_writer *writer, uint64_t size)
{
    if (writer->marked && size == writer->held)
        return;
    writer->held = size;
    write_mark(writer, false);
}

void blob_writer_checkpoint(struct blob_writer *writer, uint64_t held)
{
    /* The resumed bytes stay valid while the caller reads them again. */
    if (writer->kind == WRITER_DOWNLOAD)
        writer->held = held ? MAX(writer->held, held) : 0;
    if (held < writer->flushed + CHECKPOINT_STEP)
        return;

    /* Writing back early leaves the final fsync little to do, and few dirty pages at any time. */
    sync_file_range(writer->fd, (off_t)writer->flushed, (off_t)(held - writer->flushed),
                    SYNC_FILE_RANGE_WRITE);
    writer->flushed = held;
    if (writer->kind == WRITER_DOWNLOAD)
        write_mark(writer, false);
}

/* Hashes the file again if it may have changed. A hole means that it was truncated between a write
 * and the check before that write. */
static bool check_content(struct blob_writer *writer, const struct digest *digest, uint64_t size,
                          struct error *err)
{
    off_t hole = lseek(writer->fd, 0, SEEK_HOLE);

    if (!writer->unverified && (hole < 0 || (uint64_t)hole >= size))
        return true;

    AUTO(hasher_drop) struct hasher *hasher = hasher_new(digest->algorithm);
    if (!hasher_add_file(hasher, writer->fd, 0, size, err))
        return false;

    struct digest actual = hasher_result(hasher);
    return digest_equal(&actual, digest) ||
           fail(err, ERR_DIGEST,
                "the received file (%s) hashes to %s, not to %s; nothing was stored",
                human_size(size).text, digest_text(&actual).text, digest_text(digest).text);
}

/* Creates the blob's folder if this is its first, durably. */
static bool make_shard(struct store *store, const struct digest *digest, struct error *err)
{
    struct store_path path = blob_path(digest);
    char *shard = dirname(path.text);

    if (mkdirat(store->folder_fd, shard, 0700) < 0)
        return errno == EEXIST || fail_errno(err, "creating %s", shard);

    struct store_path parent = path;
    if (!file_sync_folder(store->folder_fd, dirname(parent.text), err)) {
        unlinkat(store->folder_fd, shard, AT_REMOVEDIR);
        return false;
    }
    LOCKED(&store->lock);
    store->overhead += space_charge(1);
    return true;
}

/* Replaces any stored copy, which also repairs one whose damage has not been noticed. */
static bool move_into_place(struct blob_writer *writer, const struct digest *digest,
                            struct error *err)
{
    struct store *store = writer->store;
    struct store_path path = blob_path(digest);

    if (!blob_writer_check_file(writer, err))
        return false;
    if (!file_is_at(writer->fd, store->folder_fd, tmp_path(writer->name, PART_SUFFIX).text))
        return fail_tampered(writer, "moved", err);
    if (!make_shard(store, digest, err))
        return false;
    if (!marker_set(store, digest) ||
        renameat(store->folder_fd, tmp_path(writer->name, PART_SUFFIX).text, store->folder_fd,
                 path.text) < 0)
        return fail_errno(err, "moving a file to %s", path.text);
    writer->unusable = true;
    if (writer->marked)
        tmp_remove(store, writer->name, MARK_SUFFIX);
    return file_sync_folder(store->folder_fd, dirname(path.text), err);
}

bool blob_writer_commit(struct blob_writer *writer, const struct digest *digest, uint64_t size,
                        index_update *update, const void *arg, struct error *err)
{
    AUTO(change_drop) struct change change = { 0 };
    struct store *store = writer->store;
    struct blob_record old = { 0 };

    writer->held = 0;
    if (!blob_writer_reserve(writer, size, err) || !blob_writer_trim(writer, size, err))
        return false;
    if (fsync(writer->fd) < 0)
        return fail_errno(err, "syncing a file in %s", store->options.path);
    if (!check_content(writer, digest, size, err) || !change_begin_growing(store, &change, err))
        return false;

    bool replaces = record_protect(&change, digest, &old);
    struct blob_record new = { size, MAX(old.last_use, clock_wall_us()), old.links, old.keeps };

    record_replace(&change, digest, replaces ? &old : NULL, &new);
    if (!update(&change, arg, err) || !txn_ok(&change.txn, err))
        return false;

    change.transfer = writer->charge;
    bool ok = move_into_place(writer, digest, err);
    if (replaces && file_is_at(writer->fd, store->folder_fd, blob_path(digest).text)) {
        LOCKED(&store->lock);
        readers_keep_charge(store, digest, space_charge(size));
    }
    ok = ok && change_commit(&change, err);
    if (!ok && !replaces)
        unlinkat(store->folder_fd, blob_path(digest).text, 0);
    marker_clear(store, digest);
    if (!ok)
        return false;

    writer->charge = 0;
    writer->digest = *digest;
    readers_enter(store, digest);
    return true;
}

struct new_blob {
    const struct repo *repo;
    const struct digest *digest;
};

static bool index_blob(struct change *change, const void *arg, UNUSED struct error *err)
{
    const struct new_blob *blob = arg;

    link_add_blob(change, blob->repo, blob->digest);
    return true;
}

bool blob_writer_publish(struct blob_writer *writer, const struct repo *repo,
                         const struct digest *digest, uint64_t size, struct error *err)
{
    return blob_writer_commit(writer, digest, size, index_blob, &(struct new_blob){ repo, digest },
                              err);
}

static bool park(struct blob_writer *writer)
{
    struct error ignored;

    if (!blob_writer_check_file(writer, &ignored) || ftruncate(writer->fd, (off_t)writer->held) < 0)
        return false;
    write_mark(writer, true);
    return !writer->unusable;
}

void blob_writer_drop(struct blob_writer **pointer)
{
    AUTO(drop_mem) struct blob_writer *writer = TAKE(*pointer);

    if (!writer)
        return;
    space_withdraw(writer->store, &writer->promised);

    bool keep = writer->kind == WRITER_UPLOAD ? writer->keep && writer->marked
                                              : writer->held >= SMALLEST_PARKED_DOWNLOAD;
    bool parked = keep && park(writer);

    drop_fd(&writer->fd);
    if (!parked && !writer->digest.algorithm)
        partial_file_remove(writer->store, writer->name);
    if (writer->kind == WRITER_PLAIN)
        space_release(writer->store, writer->charge);
    else
        partial_file_release(writer->store, writer->name, writer->charge,
                             parked ? &writer->mark : NULL);
    if (writer->digest.algorithm)
        readers_leave(writer->store, &writer->digest);
}
