#include "registry/node/setup.h"

#include <libgen.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/file.h"
#include "registry/node/block.h"

#define MAX_BACKUPS 1000

struct change *setup_open(struct setup *setup, const char *path)
{
    struct error err;
    AUTO(drop_str) char *real = setup->root ? root_resolve(setup->root, path, &err) : NULL;

    for (size_t i = 0; i < setup->count; i++)
        if (real ? text_equal(setup->changes[i]->real, real)
                 : text_equal(setup->changes[i]->path, path))
            return NULL;

    struct change *change = xalloc(sizeof *change);
    change->path = xstrdup(path);
    change->real = TAKE(real);
    setup->changes = xresize(setup->changes, setup->count + 1, sizeof(struct change *));
    setup->changes[setup->count++] = change;
    if (!root_read(setup->root, path, &change->before, &err)) {
        change_refuse(change, "%s", err.text);
        return NULL;
    }
    change->after = xstrdup(change->before);
    change->is_ours = change->before && block_is_all(change->before);
    return change;
}

struct change *setup_put(struct setup *setup, const char *path, const char *text)
{
    struct change *change = setup_open(setup, path);

    if (change) {
        change_set(change, xstrdup(text));
        change->lines = xstrdup(text);
        change->is_ours = true;
    }
    return change;
}

void setup_note(struct setup *setup, const char *fmt, ...)
{
    struct error note;
    va_list args;

    va_start(args, fmt);
    vsnprintf(note.text, sizeof note.text, fmt, args);
    va_end(args);
    if (!strings_contain(&setup->notes, note.text))
        strings_add(&setup->notes, note.text);
}

bool setup_is_refused(const struct setup *setup)
{
    for (size_t i = 0; i < setup->count; i++)
        if (setup->changes[i]->refusal)
            return true;
    return false;
}

bool change_read_toml(struct change *change, struct toml *out)
{
    const char *text = change->before ? change->before : "";
    struct error err;
    AUTO(drop_str) char *theirs = block_strip(text, &err);

    /* The whole file is parsed too, so that an error has the line that an editor shows. */
    if (theirs && toml_parse(theirs, out, &err))
        return true;
    if (theirs)
        toml_parse(text, out, &err);
    change_refuse(change, "%s", err.text);
    return false;
}

void change_set(struct change *change, char *after)
{
    free(change->after);
    change->after = after;
}

void change_refuse(struct change *change, const char *fmt, ...)
{
    struct error why;
    va_list args;

    va_start(args, fmt);
    vsnprintf(why.text, sizeof why.text, fmt, args);
    va_end(args);
    if (!change->refusal)
        change->refusal = xstrdup(why.text);
}

bool change_is_needed(const struct change *change)
{
    return !text_equal(change->before, change->after);
}

/* `like` gives the mode and the owner. */
static bool write_like(const char *path, const char *text, const struct stat *like,
                       struct error *err)
{
    if (!file_replace(path, text, strlen(text), like->st_mode & 07777, err))
        return false;
    return (like->st_uid == geteuid() && like->st_gid == getegid()) ||
           chown(path, like->st_uid, like->st_gid) == 0 ||
           fail_errno(err, "keeping the owner of %s", path);
}

/* An earlier backup is never overwritten: the first is the file as the user left it. */
static bool back_up(struct change *change, const struct stat *like, struct error *err)
{
    for (unsigned i = 1; i <= MAX_BACKUPS; i++) {
        AUTO(drop_str)
        char *path = i == 1 ? xformat("%s" BACKUP_SUFFIX, change->real)
                            : xformat("%s" BACKUP_SUFFIX ".%u", change->real, i);
        struct stat taken;

        if (lstat(path, &taken) == 0)
            continue;
        change->backup = TAKE(path);
        return write_like(change->backup, change->before, like, err);
    }
    return fail(err, ERR_IO, "%s has %d backups; remove some", change->real, MAX_BACKUPS);
}

static bool make_parents(const char *path, struct strings *made, struct error *err)
{
    AUTO(drop_str) char *copy = xstrdup(path);
    const char *parent = dirname(copy);

    if (access(parent, F_OK) == 0)
        return true;
    if (!make_parents(parent, made, err))
        return false;
    strings_add(made, parent);
    return (mkdir(parent, 0755) == 0 && chmod(parent, 0755) == 0) ||
           fail_errno(err, "creating folder %s", parent);
}

static bool apply(struct change *change, struct stat *like, struct strings *made, struct error *err)
{
    if (stat(change->real, like) < 0)
        *like = (struct stat){ .st_mode = 0644, .st_uid = geteuid(), .st_gid = getegid() };
    if (change->before && !change->is_ours && !back_up(change, like, err))
        return false;
    if (!change->after)
        return unlink(change->real) == 0 || fail_errno(err, "removing %s", change->real);
    return make_parents(change->real, made, err) &&
           write_like(change->real, change->after, like, err);
}

static void take_back(struct change *change, const struct stat *like, struct error *err)
{
    AUTO(buf_drop) struct buf now = { 0 };
    struct error why;

    if (!change->before) {
        unlink(change->real);
        return;
    }
    if (!(file_read(change->real, ROOT_MAX_FILE_SIZE, &now, &why) &&
          text_equal(now.data ? now.data : "", change->before)) &&
        !write_like(change->real, change->before, like, &why))
        error_prefix(err, "%s could not be restored after this", change->real);
    else if (change->backup)
        unlink(change->backup);
}

/* To containerd, even an empty folder hides _default. */
static void remove_empty_folders(const struct setup *setup)
{
    for (size_t i = 0; i < setup->count; i++) {
        AUTO(drop_str) char *path = xstrdup(setup->changes[i]->real);

        if (setup->changes[i]->before && !setup->changes[i]->after)
            rmdir(dirname(path));
    }
}

bool setup_apply(struct setup *setup, struct error *err)
{
    AUTO(drop_mem) struct stat *likes = xalloc((setup->count + 1) * sizeof *likes);
    AUTO(strings_drop) struct strings made = { 0 };
    size_t begun = 0;
    bool ok = true;

    for (; ok && begun < setup->count; begun++)
        ok = !change_is_needed(setup->changes[begun]) ||
             apply(setup->changes[begun], &likes[begun], &made, err);
    if (ok) {
        remove_empty_folders(setup);
        return true;
    }
    while (begun--)
        if (change_is_needed(setup->changes[begun]))
            take_back(setup->changes[begun], &likes[begun], err);
    for (size_t i = made.count; i--;)
        rmdir(made.items[i]);
    return false;
}

void setup_drop(struct setup *setup)
{
    for (size_t i = 0; i < setup->count; i++) {
        struct change *change = setup->changes[i];

        free(change->path);
        free(change->real);
        drop_secret(&change->before);
        drop_secret(&change->after);
        free(change->lines);
        free(change->refusal);
        free(change->backup);
        free(change);
    }
    free(setup->changes);
    strings_drop(&setup->notes);
    *setup = (struct setup){ 0 };
}
