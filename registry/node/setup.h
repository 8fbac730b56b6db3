/* The changes that would set a node up. They are gathered first, so that all are made or none.
 *
 * Ownership: start from { .root = ... }, which is borrowed; setup_drop suits AUTO.
 * Threads: one at a time. */
#pragma once

#include "registry/node/root.h"
#include "registry/node/toml.h"

#define BACKUP_SUFFIX ".stowage-backup"

struct change {
    char *path;           /* as the node spells it */
    char *real;           /* on this machine; NULL without a root */
    char *before, *after; /* NULL for no file */
    char *lines;          /* our part of it, which holds none of the user's secrets; or NULL */
    char *refusal;        /* why it cannot be merged safely, or NULL */
    char *backup;         /* where setup_apply kept `before`, or NULL */
    bool needs_restart;
    bool is_ours; /* nobody else writes it, so it needs no backup */
};

struct setup {
    const char *root;
    struct change **changes; /* in the order in which they are to be made */
    size_t count;
    struct strings notes; /* for the operator */
};

/* Starts a change that leaves the file as it is. NULL if it cannot be read, which is then refused,
 * or if it has a change already, as when two paths are links to one file. */
struct change *setup_open(struct setup *setup, const char *path);

/* Makes `text` the whole of a file of our own; NULL removes it. */
struct change *setup_put(struct setup *setup, const char *path, const char *text);

void setup_note(struct setup *setup, const char *fmt, ...) PRINTF(2, 3);
bool setup_is_refused(const struct setup *setup);

/* Makes the changes, or on failure takes back those made. Nothing may have been refused. */
bool setup_apply(struct setup *setup, struct error *err);
void setup_drop(struct setup *setup);

/* Parses the file less our blocks, or refuses it. A missing file is empty. */
bool change_read_toml(struct change *change, struct toml *out);

void change_set(struct change *change, char *after); /* takes */
void change_refuse(struct change *change, const char *fmt, ...) PRINTF(2, 3);
bool change_is_needed(const struct change *change);
