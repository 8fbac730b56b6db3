/* hosts.toml files, which containerd reads at each pull, and so does dockerd with the containerd
 * image store. Private to node/. Ownership: results are the caller's to free. */
#pragma once

#include "registry/node/runtime.h"

#define ANY_HOST_FOLDER "_default"

/* The subfolder of `folder` for `host`, if it exists, with or without a hosts.toml; or NULL. */
char *hosts_find_folder(const char *root, const char *folder, const char *host);

/* The hosts.toml for `host` in `folder`, whether or not it exists. */
char *hosts_file_path(const char *root, const char *folder, const char *host);

/* The `ca` and `client` lines for the certificates that lie beside `file`. */
char *hosts_loose_certificates(const char *root, const char *file);

struct hosts_entry {
    const char *file;
    const char *ca_path;    /* as the file names it */
    bool is_own;            /* the file is for Stowage's own address */
    const char *more_hosts; /* tables to put after ours if the file has none; or NULL */
};

/* Makes Stowage the first host in a file. */
void hosts_plan(const struct mirror *mirror, struct setup *setup, struct hosts_entry entry);

/* Takes our lines out of a file, unless it has a change already. */
void hosts_plan_removal(struct setup *setup, const char *file);

/* The same for every file in `folder`. `keeps_own` skips the one for Stowage's own address. */
void hosts_plan_removals(struct setup *setup, const char *folder, bool keeps_own);

/* Whether the file lists any [host."URL"]. */
bool hosts_has_mirrors(const char *root, const char *file);

bool hosts_inspect(struct inspection *inspection, const char *file);
