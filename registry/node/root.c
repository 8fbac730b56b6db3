#include "registry/node/root.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/file.h"

#define MAX_LINKS 40

static void cut_to(struct buf *path, size_t length)
{
    path->data[path->length = length] = '\0';
}

/* Steps from `path` to the first name in `*rest`, never above the first `floor` bytes. */
static void descend(struct buf *path, size_t floor, const char **rest)
{
    const char *name = *rest + strspn(*rest, "/");
    size_t length = strcspn(name, "/");

    *rest = name + length;
    if (length == 2 && text_after(name, "..")) {
        if (path->length > floor)
            cut_to(path, (size_t)(strrchr(path->data, '/') - path->data));
    } else if (length > 1 || (length && *name != '.')) {
        buf_printf(path, "/%.*s", (int)length, name);
    }
}

char *root_resolve(const char *root, const char *path, struct error *err)
{
    AUTO(buf_drop) struct buf real = { 0 };
    AUTO(drop_str) char *pending = NULL;
    size_t floor = text_equal(root, "/") ? 0 : strlen(root);
    char target[PATH_MAX];
    unsigned links = 0;

    buf_add(&real, root, floor);
    for (const char *rest = path; *rest;) {
        size_t parent = real.length;

        descend(&real, floor, &rest);
        ssize_t length = real.length > parent ? readlink(real.data, target, sizeof target) : -1;
        if (length <= 0)
            continue;
        if (++links > MAX_LINKS) {
            error_set(err, ERR_IO, "%s leads through a loop of symbolic links", path);
            return NULL;
        }
        cut_to(&real, *target == '/' ? floor : parent);

        char *joined = xformat("%.*s%s", (int)length, target, rest);
        free(pending);
        rest = pending = joined;
    }
    return real.length ? buf_take(&real) : xstrdup("/");
}

int root_lock(const char *root)
{
    int fd = root ? open(root, O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;

    /* On a filesystem without locks, the work goes on unlocked. */
    if (fd >= 0)
        flock(fd, LOCK_EX);
    return fd;
}

bool root_has(const char *root, const char *path)
{
    struct error ignored;
    AUTO(drop_str) char *real = root ? root_resolve(root, path, &ignored) : NULL;

    return real && access(real, F_OK) == 0;
}

bool root_read(const char *root, const char *path, char **text, struct error *err)
{
    AUTO(buf_drop) struct buf content = { 0 };
    AUTO(drop_str) char *real = root ? root_resolve(root, path, err) : NULL;
    struct stat st;

    drop_str(text);
    if (!real)
        return !root;
    if (stat(real, &st) < 0)
        return errno == ENOENT || errno == ENOTDIR || fail_errno(err, "reading %s", real);
    if (!S_ISREG(st.st_mode))
        return fail(err, ERR_INVALID, "%s is not a regular file", real);
    if (!file_read(real, ROOT_MAX_FILE_SIZE, &content, err))
        return false;
    if (content.length && strlen(content.data) != content.length)
        return fail(err, ERR_INVALID, "%s is not text", real);
    *text = buf_take(&content);
    return true;
}

char *root_text(const char *root, const char *path)
{
    struct error ignored;
    char *text = NULL;

    root_read(root, path, &text, &ignored);
    return text;
}

void root_list(const char *root, const char *folder, const char *pattern, struct strings *out)
{
    struct error ignored;
    AUTO(drop_str) char *real = root ? root_resolve(root, folder, &ignored) : NULL;
    struct dirent **names = NULL;
    int count = real ? scandir(real, &names, NULL, alphasort) : 0;

    for (int i = 0; i < count; i++) {
        AUTO(drop_str) char *path = xformat("%s/%s", folder, names[i]->d_name);

        if (!text_ends_with(path, "/.") && !text_ends_with(path, "/..") &&
            fnmatch(pattern, names[i]->d_name, 0) == 0)
            strings_add(out, path);
        free(names[i]);
    }
    free(names);
}

void root_glob(const char *root, const char *pattern, struct strings *out)
{
    AUTO(drop_str) char *folder = xstrdup(pattern);
    AUTO(strings_drop) struct strings folders = { 0 };
    char *name = strrchr(folder, '/');

    if (!name || strlen(pattern) >= PATH_MAX)
        return;
    *name++ = '\0';
    if (strchr(folder, '*'))
        root_glob(root, folder, &folders);
    else
        strings_add(&folders, folder);
    for (size_t i = 0; i < folders.count; i++)
        root_list(root, folders.items[i], name, out);
}

char *path_beside(const char *file, const char *path)
{
    AUTO(drop_str) char *joined = *path == '/' ? xstrdup(path) : xformat("%s/../%s", file, path);
    struct buf clean = { 0 };

    for (const char *rest = joined; *rest;)
        descend(&clean, 0, &rest);
    return buf_take(&clean);
}
