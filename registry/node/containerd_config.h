/* containerd's config.toml and its imports: whether, and where, it looks for hosts.toml files.
 * Private to node/. */
#pragma once

#include "registry/node/runtime.h"

#define CONTAINERD_MAIN_FILE "/etc/containerd/config.toml"
#define DEFAULT_HOSTS_FOLDER "/etc/containerd/certs.d"
#define DEFAULT_SOCKET "/run/containerd/containerd.sock"

/* Our file that overrides a generated import NAME.toml is NAME_stowage.toml, which sorts next. */
#define DROP_IN_SUFFIX "_stowage.toml"

/* From 2.1, the CRI plugin splits a list in config_path only with this key set. */
#define LOCAL_PULL_TABLE "plugins" DOT "io.containerd.cri.v1.images"
#define LOCAL_PULL_KEY "use_local_image_pull"

#define NEWEST_CONFIG_VERSION 4

struct containerd_config {
    bool skips_drop_ins; /* set by the caller: read the config as it would be without ours */

    char *file; /* the one in which config_path takes effect on every version of containerd */
    unsigned file_version;
    bool file_is_generated;
    char *table;   /* the TOML path of the table that it belongs in */
    char *setting; /* config_path, or NULL */
    char *setting_file;
    char *mirrors_file;   /* that has the deprecated `mirrors`, or NULL */
    char *tls_file;       /* that has the deprecated `configs.HOST.tls`, or NULL */
    char *misplaced_file; /* that has config_path in another version's table, or NULL */
    char *socket;         /* NULL for the default */
    unsigned version;
    bool lacks_version;   /* its tables are named as in version 2, but it does not say so */
    bool lacks_new_table; /* it has version 1, and no config_path in the table of version 3 */
    bool is_blank;
    bool main_is_generated;
    bool cri_disabled;
    bool pulls_locally;
    bool imports_anything; /* a pattern that a backup would match too */
    struct strings files;  /* all of them, in the order in which they are read */
    struct strings import_patterns;
};

/* Start from { 0 }, and drop it either way. On failure `file` is the one at fault. */
bool containerd_config_read(const char *root, struct containerd_config *out, struct error *err);
void containerd_config_drop(struct containerd_config *config);

/* The TOML path of the table of the plugin that pulls for Kubernetes, in a config version. */
const char *containerd_cri_table(unsigned version);

/* The TOML path of the `registry` table in a config version, for the caller to free. */
char *containerd_registry_table(unsigned version);

/* Adds the folders that config_path lists, or else the one that we would set. */
void containerd_config_folders(const struct containerd_config *config, struct strings *out);

/* False if an old setting keeps the CRI plugin from loading beside config_path. `fix` is static. */
bool containerd_config_allows_path(const struct containerd_config *config, struct error *why,
                                   const char **fix);

bool containerd_config_check(const struct containerd_config *config, struct inspection *inspection);

/* In containerd_edit.c. `problem` is why containerd_config_read failed, or NULL. */
void containerd_config_plan(const struct containerd_config *config, const struct error *problem,
                            struct setup *setup);
void containerd_config_undo(const struct containerd_config *config, struct setup *setup);

/* In containerd_unpack.c. The plan comes after containerd_config_plan, and adds to its change. */
void containerd_unpack_plan(const struct containerd_config *config, struct setup *setup);

/* Takes our setting out of a file with these backups, the newest first. False if it had none. */
bool containerd_unpack_revert(struct toml *toml, const struct strings *backups);

/* What a version of containerd does with max_concurrent_unpacks. */
enum unpack_support { UNPACK_UNKNOWN, UNPACK_MISSING, UNPACK_BROKEN, UNPACK_WORKS };
enum unpack_support containerd_unpack_support(const char *version);

/* In containerd_probe.c. */
enum running containerd_ask(const struct runtime *runtime, struct running_query query,
                            struct error *why);
