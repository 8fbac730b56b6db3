#include "registry/archive/distribution.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/file.h"
#include "common/oci/storage_folder.h"

/* A folder that is missing is empty. */
static bool list(const char *path, struct strings *out, struct error *err)
{
    return file_list_folder(path, out, err) || err->kind == ERR_NOT_FOUND;
}

/* A repository may have others below it. A name's limit also ends a loop of links. */
/* NOLINTNEXTLINE(misc-no-recursion) */
static bool add_repositories(const char *folder, const char *name, struct strings *out,
                             struct error *err)
{
    AUTO(drop_str) char *path = xformat("%s/repositories/%s", folder, name);
    AUTO(strings_drop) struct strings children = { 0 };

    if (!list(path, &children, err))
        return false;
    if (strings_contain(&children, "_manifests"))
        strings_add(out, name);
    for (size_t i = 0; i < children.count && strlen(name) <= NAME_MAX_LENGTH; i++) {
        AUTO(drop_str) char *child = xformat("%s%s%s", name, *name ? "/" : "", children.items[i]);

        if (*children.items[i] != '_' && !add_repositories(folder, child, out, err))
            return false;
    }
    return true;
}

bool distribution_repositories(const char *folder, struct strings *out, struct error *err)
{
    return add_repositories(folder, "", out, err);
}

static bool read_link(const char *path, struct distribution_link *out, struct error *err)
{
    AUTO(drop_fd) int fd = file_open_untouched(AT_FDCWD, path, O_NONBLOCK);
    char text[2 * sizeof(struct digest_text)] = "";
    struct stat st;

    if (fd < 0 && (errno == ENOENT || errno == ENOTDIR))
        return fail(err, ERR_NOT_FOUND, "it was deleted");
    if (fd < 0 || fstat(fd, &st) < 0 || read(fd, text, sizeof text - 1) < 0)
        return fail_errno(err, "reading %s", path);
    out->written_ns = st.st_mtim.tv_sec * 1000000000 + st.st_mtim.tv_nsec;
    return digest_parse(text_trim(text), &out->reference.digest, err) ||
           fail(err, ERR_DIGEST, "%s does not hold a digest", path);
}

/* A file that may not be read counts, so that importing it gives the reason. */
static bool may_exist(const char *path)
{
    return access(path, F_OK) == 0 || errno != ENOENT;
}

static bool has_link(const char *folder, const char *name, const char *kind,
                     const struct digest *digest)
{
    struct digest_text text = digest_text(digest);

    *strchr(text.text, ':') = '/';

    AUTO(drop_str)
    char *link = xformat("%s/repositories/%s/_manifests/%s/%s/link", folder, name, kind, text.text);
    return may_exist(link);
}

bool distribution_has_blob(const char *folder, const struct digest *digest)
{
    AUTO(drop_str) char *blob = storage_folder_blob(folder, digest);

    return may_exist(blob);
}

bool distribution_has_manifest(const char *folder, const char *name, const struct digest *digest)
{
    return has_link(folder, name, "revisions", digest) && distribution_has_blob(folder, digest);
}

bool distribution_tag_had(const char *folder, const char *name, const char *tag,
                          const struct digest *digest)
{
    AUTO(drop_str) char *history = xformat("tags/%s/index", tag);

    return has_link(folder, name, history, digest);
}

struct link_lister {
    const char *folder, *name;
    struct distribution_links *links;
    struct strings *damaged;
};

static int compare_ages(const void *a, const void *b)
{
    const struct distribution_link *first = a, *second = b;

    if (first->written_ns == second->written_ns)
        return strcmp(first->reference.tag, second->reference.tag);
    return first->written_ns < second->written_ns ? -1 : 1;
}

static void add_link(const struct link_lister *lister, const char *path, const char *tag)
{
    struct distribution_links *links = lister->links;
    struct distribution_link link = { 0 };
    struct error err;

    if (!read_link(path, &link, &err) || (tag && !tag_check(tag, &err))) {
        if (err.kind != ERR_NOT_FOUND)
            strings_add(lister->damaged, err.cause);
        return;
    }
    /* A tag whose manifest is missing is listed, so that its loss is reported. */
    if (!tag && !distribution_has_manifest(lister->folder, lister->name, &link.reference.digest))
        return;
    TEXT_COPY(link.reference.tag, tag ?: "");
    links->items = xresize(links->items, links->count + 1, sizeof link);
    links->items[links->count++] = link;
}

static bool add_links(const struct link_lister *lister, const char *kind, bool are_tags,
                      struct error *err)
{
    AUTO(drop_str)
    char *folder = xformat("%s/repositories/%s/_manifests/%s", lister->folder, lister->name, kind);
    AUTO(strings_drop) struct strings names = { 0 };
    struct distribution_links *links = lister->links;
    size_t first = links->count;

    if (!list(folder, &names, err))
        return false;
    for (size_t i = 0; i < names.count; i++) {
        AUTO(drop_str)
        char *path = xformat("%s/%s/%slink", folder, names.items[i], are_tags ? "current/" : "");

        add_link(lister, path, are_tags ? names.items[i] : NULL);
    }
    if (links->count > first)
        qsort(links->items + first, links->count - first, sizeof *links->items, compare_ages);
    return true;
}

bool distribution_list(const char *folder, const char *name, struct distribution_links *out,
                       struct strings *damaged, struct error *err)
{
    struct link_lister lister = { folder, name, out, damaged };

    return add_links(&lister, "revisions/sha256", false, err) &&
           add_links(&lister, "revisions/sha512", false, err) &&
           add_links(&lister, "tags", true, err);
}

void distribution_links_drop(struct distribution_links *links)
{
    drop_mem(&links->items);
    links->count = 0;
}

int distribution_open_blob(const char *folder, const struct digest *digest, uint64_t *size,
                           struct error *err)
{
    AUTO(drop_str) char *path = storage_folder_blob(folder, digest);
    AUTO(drop_fd) int fd = file_open_untouched(AT_FDCWD, path, O_NONBLOCK);
    struct stat st;

    if (fd < 0 && errno == ENOENT) {
        error_set(err, ERR_NOT_FOUND, "the folder lacks its file");
    } else if (fd < 0 || fstat(fd, &st) < 0) {
        error_set_errno(err, "opening %s", path);
    } else {
        *size = (uint64_t)st.st_size;
        return take_fd(&fd);
    }
    return -1;
}
