/* Downloads and uploads that outlast a failure or a restart.
 *
 * A resumable draft is named by the hash of its key. While nobody has it open it is parked: its
 * files stay in tmp/ and count against the cap, until it is resumed, expires or has to make room.
 */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/encoding.h"
#include "storage/draft_private.h"

#define SYNC_INTERVAL (30 * SECOND)
#define SMALLEST_PARKED_DOWNLOAD MIB

/* A client that retries can be back before the draft that failed it has been parked. */
#define HANDOVER_PATIENCE (2 * SECOND)

/* The first character of an upload's name, in place of a hex digit. */
#define UPLOAD_INITIAL 'u'

/* An entry of store->drafts. */
struct resumable {
    bool open, parked;
    uint64_t held, synced;
    int64_t parked_at;
};

static void name_for(const char *key, enum draft_kind kind, char name[DRAFT_NAME_SIZE])
{
    struct digest hash = digest_of(DIGEST_SHA256, key, strlen(key));

    hex_encode(name, hash.bytes, DRAFT_NAME_SIZE / 2);
    if (kind == DRAFT_UPLOAD)
        name[0] = UPLOAD_INITIAL;
}

static void read_boot_id(struct mark *mark)
{
    AUTO(buf_drop) struct buf id = { 0 };
    struct error ignored;

    if (file_read("/proc/sys/kernel/random/boot_id", sizeof mark->boot_id, &id, &ignored))
        TEXT_COPY(mark->boot_id, id.data);
}

uint64_t resumable_charge(uint64_t size)
{
    return space_charge(size) + space_charge(sizeof(struct mark));
}

static uint64_t parked_charge(const struct resumable *entry)
{
    return entry->parked ? resumable_charge(entry->held) : 0;
}

static void remove_files(struct store *store, const char *name)
{
    unlinkat(store->folder_fd, draft_path(name, MARK_SUFFIX).text, 0);
    unlinkat(store->folder_fd, draft_path(name, PART_SUFFIX).text, 0);
}

/* Gives the entry as it was. False if a draft of this name stays open for `patience`. */
static bool claim(struct store *store, const char *name, int64_t patience, struct resumable *out)
{
    int64_t deadline = clock_ms() + patience;
    struct resumable *entry;

    LOCKED(&store->lock);
    while ((entry = table_get(&store->drafts, name)) && entry->open)
        if (!cond_wait_until(&store->draft_closed, &store->lock, deadline))
            return false;
    if (!entry) {
        entry = xalloc(sizeof *entry);
        table_put(&store->drafts, name, entry);
    }
    *out = *entry;
    entry->open = true;
    return true;
}

/* Ends a claim that had `charge` reserved. With a `mark`, the files stay parked. */
static void unclaim(struct store *store, const char *name, uint64_t charge, const struct mark *mark)
{
    LOCKED(&store->lock);
    pthread_cond_broadcast(&store->draft_closed);
    store->reserved -= charge;
    if (!mark) {
        free(table_remove(&store->drafts, name));
        return;
    }
    struct resumable *entry = table_get(&store->drafts, name);
    *entry = (struct resumable){ false, true, mark->written, mark->synced, clock_ms() };
    store->reserved += parked_charge(entry);
}

/* Opens a name that was claimed, and ends the claim on failure. */
static struct draft *open_claimed(struct store *store, const char *name, enum draft_kind kind,
                                  const struct resumable *entry, struct error *err)
{
    struct draft *draft = draft_open(store, name, entry->parked, entry->held, err);

    if (!draft) {
        remove_files(store, name);
        unclaim(store, name, parked_charge(entry), NULL);
        return NULL;
    }
    draft->kind = kind;
    draft->charge = parked_charge(entry);
    draft->mark = (struct mark){ entry->held, entry->synced };
    draft->marked = entry->parked;
    draft->synced_at = clock_ms();
    if (!draft_check_file(draft, err))
        draft_drop(&draft);
    return draft;
}

struct draft *draft_resume(struct store *store, const char *key, uint64_t *held, struct error *err)
{
    char name[DRAFT_NAME_SIZE];
    struct draft *draft = NULL;
    struct resumable entry;

    name_for(key, DRAFT_DOWNLOAD, name);
    if (claim(store, name, HANDOVER_PATIENCE, &entry))
        draft = open_claimed(store, name, DRAFT_DOWNLOAD, &entry, err);
    *held = draft ? entry.held : 0;
    return draft ? draft : draft_new(store, NULL, err);
}

static struct draft *open_upload(struct store *store, const struct repo *repo, const char *key,
                                 bool fresh, struct error *err)
{
    char name[DRAFT_NAME_SIZE];
    struct resumable entry;

    name_for(key, DRAFT_UPLOAD, name);
    if (!claim(store, name, HANDOVER_PATIENCE, &entry)) {
        error_set(err, ERR_BUSY, "another request is writing to the upload; send one at a time");
        return NULL;
    }
    if (!fresh && !entry.parked) {
        unclaim(store, name, 0, NULL);
        error_set(err, ERR_NOT_FOUND, "it was finished, cancelled or left idle");
        return NULL;
    }

    struct draft *draft = open_claimed(store, name, DRAFT_UPLOAD, &entry, err);
    if (draft) {
        draft->repo = *repo;
        draft->unverified = !fresh;
    }
    return draft;
}

struct draft *draft_new_upload(struct store *store, const struct repo *repo, const char *key,
                               struct error *err)
{
    return open_upload(store, repo, key, true, err);
}

struct draft *draft_resume_upload(struct store *store, const struct repo *repo, const char *key,
                                  uint64_t *held, struct error *err)
{
    struct draft *draft = open_upload(store, repo, key, false, err);

    *held = draft ? draft->held : 0;
    return draft;
}

/* Says on disk that `held` bytes are worth keeping. Failing loses only the chance to resume. */
static void write_mark(struct draft *draft, bool sync)
{
    struct mark *mark = &draft->mark;

    if (sync && mark->synced < draft->held) {
        /* The kernel reports a lost write once: this file can no longer be published safely. */
        if (fdatasync(draft->fd) < 0) {
            draft->spent = true;
            return;
        }
        mark->synced = draft->held;
        draft->synced_at = clock_ms();
    }
    mark->written = draft->held;
    if (!mark->boot_id[0])
        read_boot_id(mark);

    AUTO(drop_fd)
    int fd = openat(draft->store->folder_fd, draft_path(draft->name, MARK_SUFFIX).text,
                    O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    draft->marked |= fd >= 0;

    /* An empty mark stands for an empty upload, and takes no block. */
    if (fd >= 0 && mark->written)
        file_write_at(fd, mark, sizeof *mark, 0);
}

void resumable_checkpoint(struct draft *draft)
{
    write_mark(draft, clock_ms() - draft->synced_at > SYNC_INTERVAL);
}

void draft_acknowledge(struct draft *draft, uint64_t size)
{
    if (draft->marked && size == draft->held)
        return;
    draft->held = size;
    resumable_checkpoint(draft);
}

void draft_suspend(struct draft *draft)
{
    /* The kernel dates a write by its last tick, so only a time in the past is sure to change. */
    struct timespec times[2] = { { .tv_nsec = UTIME_OMIT }, { clock_wall_ms() / SECOND - 1, 0 } };

    draft->idle_mtime = futimens(draft->fd, times) == 0 ? times[1] : (struct timespec){ 0 };
}

bool draft_continue(struct draft *draft, struct error *err)
{
    struct stat st;

    if (fstat(draft->fd, &st) < 0 || st.st_mtim.tv_sec != draft->idle_mtime.tv_sec ||
        st.st_mtim.tv_nsec != draft->idle_mtime.tv_nsec)
        draft->unverified = true;
    return draft_check_file(draft, err);
}

static bool park(struct draft *draft)
{
    struct error ignored;

    if (!draft_check_file(draft, &ignored) || ftruncate(draft->fd, (off_t)draft->held) < 0)
        return false;
    write_mark(draft, true);
    return !draft->spent;
}

void resumable_close(struct draft *draft)
{
    bool keep = draft->kind == DRAFT_UPLOAD ? draft->keep && draft->marked
                                            : draft->held >= SMALLEST_PARKED_DOWNLOAD;
    bool parked = keep && park(draft);

    drop_fd(&draft->fd);
    if (!parked && !draft->digest.algorithm)
        remove_files(draft->store, draft->name);
    unclaim(draft->store, draft->name, draft->charge, parked ? &draft->mark : NULL);
}

void draft_park(struct draft **draft)
{
    if (*draft)
        (*draft)->keep = true;
    draft_drop(draft);
}

bool drafts_adopt(struct store *store, const char *file)
{
    struct mark mark = { 0 }, here = { 0 };
    char name[DRAFT_NAME_SIZE];
    struct resumable entry;
    struct stat st;

    TEXT_COPY(name, file);
    const char *suffix = file + strlen(name);
    if (!text_equal(suffix, PART_SUFFIX) && !text_equal(suffix, MARK_SUFFIX))
        return false;
    if (table_get(&store->drafts, name))
        return true;

    AUTO(drop_fd)
    int mark_fd =
        openat(store->folder_fd, draft_path(name, MARK_SUFFIX).text, O_RDONLY | O_CLOEXEC);
    AUTO(drop_fd)
    int fd = openat(store->folder_fd, draft_path(name, PART_SUFFIX).text, O_WRONLY | O_CLOEXEC);
    if (fd < 0 || mark_fd < 0 || fstat(fd, &st) < 0)
        return false;
    if (!file_read_at(mark_fd, &mark, sizeof mark, 0))
        mark = (struct mark){ 0 };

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
    char name[DRAFT_NAME_SIZE]; /* of the oldest that was parked by then */
    uint64_t charge;            /* of all */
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

uint64_t drafts_parked_charge(struct store *store, enum parked_kind kind)
{
    struct parked_search search = { kind == PARKED_UPLOADS };

    LOCKED(&store->lock);
    table_filter(&store->drafts, search_parked, &search);
    return search.charge;
}

bool drafts_discard_parked(struct store *store, enum parked_kind kind, int64_t idle)
{
    struct parked_search search = { kind == PARKED_UPLOADS, .before = clock_ms() - idle };
    struct resumable entry;

    pthread_mutex_lock(&store->lock);
    table_filter(&store->drafts, search_parked, &search);
    pthread_mutex_unlock(&store->lock);

    if (!search.name[0] || !claim(store, search.name, 0, &entry))
        return false;
    remove_files(store, search.name);
    unclaim(store, search.name, parked_charge(&entry), NULL);
    return true;
}
