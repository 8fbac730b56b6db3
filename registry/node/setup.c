#include "registry/node/setup.h"

#include <ctype.h>
#include <libgen.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/file.h"
#include "registry/node/block.h"

#define MAX_BACKUPS 100

struct file_change *setup_open(struct setup *setup, const char *path)
{
    struct error err;
    AUTO(drop_str) char *real = setup->root ? root_resolve(setup->root, path, &err) : NULL;

    for (size_t i = 0; i < setup->count; i++)
        if (real ? text_equal(setup->changes[i]->real, real)
                 : text_equal(setup->changes[i]->path, path))
            return NULL;

    struct file_change *change = xalloc(sizeof *change);
    change->path = xstrdup(path);
    change->real = TAKE(real);
    setup->changes = xresize(setup->changes, setup->count + 1, sizeof(struct file_change *));
    setup->changes[setup->count++] = change;
    if (!root_read(setup->root, path, &change->before, &err)) {
        change_refuse(change, "%s", error_message(&err).text);
        return NULL;
    }
    change->after = xstrdup(change->before);
    change->is_ours = change->before && block_is_all(change->before);
    return change;
}

struct file_change *setup_put(struct setup *setup, const char *path, const char *text)
{
    struct file_change *change = setup_open(setup, path);

    if (change) {
        change_set(change, xstrdup(text));
        change->lines = xstrdup(text);
        change->is_ours = true;
    }
    return change;
}

void setup_note(struct setup *setup, const char *fmt, ...)
{
    struct error_message note;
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

bool change_read_toml(struct file_change *change, struct toml *out)
{
    const char *text = change->before ? change->before : "";
    struct error err;
    AUTO(drop_str) char *theirs = block_strip(text, &err);

    /* The whole file is parsed too, so that an error has the line that an editor shows. */
    if (theirs && toml_parse(theirs, out, &err))
        return true;
    if (theirs)
        toml_parse(text, out, &err);
    change_refuse(change, "%s", error_message(&err).text);
    return false;
}

static char *backup_path(const struct file_change *change, size_t number)
{
    return number == 1 ? xformat("%s" BACKUP_SUFFIX, change->real)
                       : xformat("%s" BACKUP_SUFFIX ".%zu", change->real, number);
}

/* The number of the newest backup, or 0. Someone may have deleted older ones. */
static size_t last_backup(const struct file_change *change)
{
    for (size_t i = change->real ? MAX_BACKUPS : 0; i; i--) {
        AUTO(drop_str) char *path = backup_path(change, i);
        struct stat st;

        if (lstat(path, &st) == 0)
            return i;
    }
    return 0;
}

static char *read_backup(const struct file_change *change, size_t number)
{
    AUTO(drop_str) char *path = backup_path(change, number);
    struct stat st;

    return lstat(path, &st) == 0 && S_ISREG(st.st_mode) ? root_text("/", path) : NULL;
}

void change_read_backups(const struct file_change *change, struct strings *out)
{
    for (size_t i = last_backup(change); i; i--) {
        AUTO(drop_secret) char *text = read_backup(change, i);

        if (text)
            strings_add(out, text);
    }
}

static bool is_equal_but_for_spaces(const char *a, const char *b)
{
    for (;; a++, b++) {
        while (isspace((unsigned char)*a))
            a++;
        while (isspace((unsigned char)*b))
            b++;
        if (*a != *b || !*a)
            return *a == *b;
    }
}

void change_restore(struct file_change *change, char *theirs)
{
    AUTO(strings_drop) struct strings backups = { 0 };

    change->is_restored = true;
    change_set(change, theirs);
    if (!theirs || !change_is_needed(change))
        return;
    change_read_backups(change, &backups);
    for (size_t i = 0; i < backups.count; i++) {
        if (is_equal_but_for_spaces(backups.items[i], theirs)) {
            change_set(change, xstrdup(backups.items[i]));
            return;
        }
    }
    if (is_equal_but_for_spaces(theirs, ""))
        change_set(change, NULL);
}

void change_set(struct file_change *change, char *after)
{
    free(change->after);
    change->after = after;
}

void change_refuse(struct file_change *change, const char *fmt, ...)
{
    va_list args;

    va_start(args, fmt);
    if (!change->refusal)
        change->refusal = xvformat(fmt, args);
    va_end(args);
}

bool change_is_needed(const struct file_change *change)
{
    return !change->refusal && !text_equal(change->before, change->after);
}

const char *change_action(const struct file_change *change)
{
    return !change->before ? "created" : change->after ? "changed" : "removed";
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

/* The first backup is the file as the user left it, so only the last slot is ever reused. */
static bool back_up(struct file_change *change, const struct stat *like, struct error *err)
{
    size_t last = last_backup(change);
    AUTO(drop_secret) char *newest = last ? read_backup(change, last) : NULL;

    if (text_equal(newest, change->before))
        return true;
    change->backup = backup_path(change, MIN(last + 1, MAX_BACKUPS));
    return write_like(change->backup, change->before, like, err);
}

static bool mark_if_empty(const char *folder, struct strings *made, struct error *err)
{
    AUTO(strings_drop) struct strings names = { 0 };
    AUTO(drop_str) char *mark = xformat("%s/" KEEP_FILE_NAME, folder);

    root_list("/", folder, "*", &names);
    if (names.count)
        return true;
    strings_add(made, mark);
    return file_replace(mark, "", 0, 0644, err);
}

static bool make_parents(const char *root, const char *path, struct strings *made,
                         struct error *err)
{
    AUTO(drop_str) char *copy = xstrdup(path);
    const char *parent = dirname(copy);

    if (access(parent, F_OK) == 0)
        return text_equal(parent, root) || strings_contain(made, parent) ||
               mark_if_empty(parent, made, err);
    if (!make_parents(root, parent, made, err))
        return false;
    strings_add(made, parent);
    return (mkdir(parent, 0755) == 0 && chmod(parent, 0755) == 0) ||
           fail_errno(err, "creating folder %s", parent);
}

static bool apply(const char *root, struct file_change *change, struct stat *like,
                  struct strings *made, struct error *err)
{
    if (stat(change->real, like) < 0)
        *like = (struct stat){ .st_mode = change->is_private ? 0600 : 0644,
                               .st_uid = geteuid(),
                               .st_gid = getegid() };
    if (change->before && !change->is_ours && !change->is_restored && !back_up(change, like, err))
        return false;
    if (!change->after)
        return unlink(change->real) == 0 || fail_errno(err, "removing %s", change->real);
    return make_parents(root, change->real, made, err) &&
           write_like(change->real, change->after, like, err);
}

static void roll_back(struct file_change *change, const struct stat *like, struct error *err)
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

/* Removes a file's empty parent folders, up to one that is marked to be kept. In containerd, even
 * an empty host folder overrides _default. */
static void remove_empty_folders(const char *root, const char *file)
{
    AUTO(drop_str) char *folder = xstrdup(file);

    while (strlen(dirname(folder)) > strlen(root) && rmdir(folder) == 0)
        continue;
}

static void remove_keep_marks(const char *root, const char *file)
{
    AUTO(drop_str) char *folder = xstrdup(file);

    while (strlen(dirname(folder)) > strlen(root)) {
        AUTO(drop_str) char *mark = xformat("%s/" KEEP_FILE_NAME, folder);

        unlink(mark);
    }
}

static void clean_up(const struct setup *setup)
{
    for (size_t i = 0; i < setup->count; i++) {
        const struct file_change *change = setup->changes[i];

        for (size_t n = change->is_restored && !change->refusal ? last_backup(change) : 0; n; n--) {
            AUTO(drop_str) char *path = backup_path(change, n);

            unlink(path);
        }
        if (change_is_needed(change) && !change->after)
            remove_empty_folders(setup->root, change->real);
    }
    for (size_t i = 0; setup->is_undo && !setup_is_refused(setup) && i < setup->count; i++)
        remove_keep_marks(setup->root, setup->changes[i]->real);
}

bool setup_apply(struct setup *setup, struct error *err)
{
    AUTO(drop_mem) struct stat *likes = xalloc((setup->count + 1) * sizeof *likes);
    AUTO(strings_drop) struct strings made = { 0 };
    size_t begun = 0;
    bool ok = true;

    for (; ok && begun < setup->count; begun++)
        ok = !change_is_needed(setup->changes[begun]) ||
             apply(setup->root, setup->changes[begun], &likes[begun], &made, err);
    if (ok) {
        clean_up(setup);
        return true;
    }
    while (begun--)
        if (change_is_needed(setup->changes[begun]))
            roll_back(setup->changes[begun], &likes[begun], err);
    for (size_t i = made.count; i--;)
        remove(made.items[i]);
    return false;
}

void setup_drop(struct setup *setup)
{
    for (size_t i = 0; i < setup->count; i++) {
        struct file_change *change = setup->changes[i];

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
