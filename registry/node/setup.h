/* The changes that would set a node up. They are gathered first, so that all are made or none.
 *
 * Ownership: start from { .root = ... }, which is borrowed; setup_drop suits AUTO.
 * Threads: one at a time. */
#pragma once

#include "registry/node/root.h"
#include "registry/node/toml.h"

#define BACKUP_SUFFIX ".stowage-backup"

/* Marks a folder that was there, empty, before we wrote into it, so that undoing leaves it. */
#define KEEP_FILE_NAME ".stowage-keep"

struct file_change {
    char *path;           /* as the node spells it */
    char *real;           /* on this machine; NULL without a root */
    char *before, *after; /* NULL for no file */
    char *lines;          /* Stowage's lines, without any of the user's secrets; or NULL */
    char *refusal;        /* why it cannot be merged safely, or NULL */
    char *backup;         /* where setup_apply kept `before`, or NULL */
    bool needs_restart;
    bool is_unverifiable; /* the running runtime cannot be asked whether it has read this */
    bool is_ours;         /* nobody else writes it, so it needs no backup */
    bool is_private;      /* if new, only its owner may read it */
    bool is_restored;     /* it has no Stowage lines left, so its backups are deleted */
};

struct setup {
    const char *root;
    struct file_change **changes; /* in the order in which they are to be made */
    size_t count;
    struct strings notes; /* for the operator */
    bool repairs;         /* replace a file that the runtime ignores as broken; do not refuse it */
    bool is_undo;         /* remove everything that Stowage wrote */
};

/* Starts a change that leaves the file as it is. NULL if it cannot be read, which is then refused,
 * or if it has a change already, as when two paths are links to one file. */
struct file_change *setup_open(struct setup *setup, const char *path);

/* Makes `text` the whole of a file of our own; NULL removes it. */
struct file_change *setup_put(struct setup *setup, const char *path, const char *text);

void setup_note(struct setup *setup, const char *fmt, ...) PRINTF(2, 3);
bool setup_is_refused(const struct setup *setup);

/* Applies the changes that were not refused. On failure it rolls them back. */
bool setup_apply(struct setup *setup, struct error *err);
void setup_drop(struct setup *setup);

/* Parses the file without our blocks, or refuses it. A missing file is empty. */
bool change_read_toml(struct file_change *change, struct toml *out);

/* Adds the texts of the file's backups, the newest first. */
void change_read_backups(const struct file_change *change, struct strings *out);

/* Restores a file to `theirs`, its text without our lines, and takes ownership of that. A backup
 * that differs only in white space is restored exactly. A file that is left blank is removed. */
void change_restore(struct file_change *change, char *theirs);

void change_set(struct file_change *change, char *after); /* takes */
void change_refuse(struct file_change *change, const char *fmt, ...) PRINTF(2, 3);
bool change_is_needed(const struct file_change *change);
const char *change_action(const struct file_change *change); /* "created", "changed" or "removed" */
