/* containerd's config.toml and its imports: whether, and where, it looks for hosts.toml files.
 * Private to node/. */
#pragma once

#include "registry/node/runtime.h"

#define DEFAULT_HOSTS_FOLDER "/etc/containerd/certs.d"

struct containerd_config {
    char *file;    /* the one in which config_path takes effect on every version of containerd */
    char *table;   /* the TOML path of the table that it belongs in */
    char *setting; /* config_path, or NULL */
    char *setting_file;
    char *mirrors_file;   /* that has the deprecated `mirrors`, or NULL */
    char *misplaced_file; /* that has config_path in another version's table, or NULL */
    unsigned version;
    bool lacks_version; /* its tables are named as in version 2, but it does not say so */
    bool is_blank;
    bool cri_disabled;
    bool imports_anything; /* a pattern that a backup would match too */
};

/* Start from { 0 }, and drop it either way. On failure `file` is the one at fault. */
bool containerd_config_read(const char *root, struct containerd_config *out, struct error *err);
void containerd_config_drop(struct containerd_config *config);

/* The one folder that hosts.toml files should go in, for the caller to free. */
char *containerd_config_folder(const char *root, const struct containerd_config *config);

/* `problem` is why containerd_config_read failed, or NULL. */
void containerd_config_plan(const struct containerd_config *config, const struct error *problem,
                            struct setup *setup);
bool containerd_config_check(const struct containerd_config *config, struct inspection *inspection);
