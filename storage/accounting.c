#include <stdlib.h>

#include "storage/accounting.h"

#define BLOCK (4 * KIB)

struct readers {
    unsigned count;
    uint64_t unlinked; /* the charge for deleted files that the readers may have open */
};

uint64_t space_charge(uint64_t size)
{
    /* Count whole blocks, the extent tree of a large file, and a directory entry. */
    return roundup(size, BLOCK) + size / (64 * MIB) * BLOCK + 256;
}

void readers_enter(struct store *store, const struct digest *digest)
{
    struct digest_text key = digest_text(digest);

    LOCKED(&store->lock);
    struct readers *readers = table_get_or_add(&store->readers, key.text, sizeof *readers);
    readers->count++;
}

void readers_leave(struct store *store, const struct digest *digest)
{
    struct digest_text key = digest_text(digest);

    LOCKED(&store->lock);
    struct readers *readers = table_get(&store->readers, key.text);
    if (--readers->count > 0)
        return;
    store->reserved -= readers->unlinked;
    free(table_remove(&store->readers, key.text));
}

void readers_keep_charge(struct store *store, const struct digest *digest, uint64_t charge)
{
    struct readers *readers = table_get(&store->readers, digest_text(digest).text);

    if (!readers)
        return;
    readers->unlinked += charge;
    store->reserved += charge;
}

uint64_t file_charge(struct store *store, const char *path)
{
    struct stat st;

    return fstatat(store->folder_fd, path, &st, 0) == 0 ? space_charge((uint64_t)st.st_size) : 0;
}
