#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "storage/partial_files.h"

void read_boot_id(struct progress_mark *mark)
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

uint64_t partial_file_charge(const struct partial_file *entry)
{
    return entry->parked ? resumable_charge(entry->held) : 0;
}

void partial_file_remove(struct store *store, const char *name)
{
    tmp_remove(store, name, MARK_SUFFIX);
    tmp_remove(store, name, PART_SUFFIX);
}

bool partial_file_claim(struct store *store, const char *name, int64_t max_wait,
                        struct partial_file *out)
{
    int64_t deadline = clock_ms() + max_wait;
    struct partial_file *entry;

    LOCKED(&store->lock);
    while ((entry = table_get(&store->partial_files, name)) && entry->open)
        if (!cond_wait_until(&store->writer_closed, &store->lock, deadline))
            return false;
    entry = table_get_or_add(&store->partial_files, name, sizeof *entry);
    *out = *entry;
    entry->open = true;
    return true;
}

void partial_file_release(struct store *store, const char *name, uint64_t charge,
                          const struct progress_mark *mark)
{
    LOCKED(&store->lock);
    pthread_cond_broadcast(&store->writer_closed);
    store->reserved -= charge;
    if (!mark) {
        free(table_remove(&store->partial_files, name));
        return;
    }
    struct partial_file *entry = table_get(&store->partial_files, name);
    *entry = (struct partial_file){ false, true, mark->written, mark->synced, clock_ms() };
    store->reserved += partial_file_charge(entry);
}

bool partial_files_adopt(struct store *store, const char *file)
{
    struct progress_mark mark = { 0 }, here = { 0 };
    char name[WRITER_NAME_SIZE];
    struct partial_file entry;
    struct stat st;

    TEXT_COPY(name, file);
    const char *suffix = file + strlen(name);
    if (!text_equal(suffix, PART_SUFFIX) && !text_equal(suffix, MARK_SUFFIX))
        return false;
    if (table_get(&store->partial_files, name))
        return true;

    AUTO(drop_fd) int mark_fd = tmp_open(store, name, MARK_SUFFIX, O_RDONLY);
    AUTO(drop_fd) int fd = tmp_open(store, name, PART_SUFFIX, O_WRONLY);
    if (fd < 0 || mark_fd < 0 || fstat(fd, &st) < 0)
        return false;
    if (!file_read_at(mark_fd, &mark, sizeof mark, 0))
        mark = (struct progress_mark){ 0 };

    read_boot_id(&here);
    if (!here.boot_id[0] || memcmp(here.boot_id, mark.boot_id, sizeof mark.boot_id) != 0)
        mark.written = mark.synced;
    if ((!mark.written && name[0] != UPLOAD_INITIAL) || mark.written > (uint64_t)st.st_size ||
        ftruncate(fd, (off_t)mark.written) < 0 || !partial_file_claim(store, name, 0, &entry))
        return false;
    partial_file_release(store, name, 0, &mark);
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
    const struct partial_file *entry = value;
    struct parked_search *search = arg;

    if (entry->open || (name[0] == UPLOAD_INITIAL) != search->uploads)
        return true;
    search->charge += partial_file_charge(entry);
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
    struct partial_file entry;

    pthread_mutex_lock(&store->lock);
    table_filter(&store->partial_files, search_parked, &search);
    pthread_mutex_unlock(&store->lock);

    if (!search.name[0] || !partial_file_claim(store, search.name, 0, &entry))
        return false;
    partial_file_remove(store, search.name);
    partial_file_release(store, search.name, partial_file_charge(&entry), NULL);
    return true;
}
