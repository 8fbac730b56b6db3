/* The container runtimes: how each is told to pull through Stowage, and how it would pull now.
 *
 * Threads: one at a time for each setup or inspection. */
#pragma once

#include <jansson.h>

#include "common/oci/reference.h"
#include "registry/client/url.h"
#include "registry/node/setup.h"

#define CA_FILE_NAME "stowage-ca.crt"

/* The mirror settings for a node. Every string is validated, and is safe in a path or in quotes. */
struct mirror {
    const char *url;     /* "https://cache.lan:5000" */
    const char *address; /* "cache.lan:5000" */
    bool secure;
    const char *ca; /* PEM; NULL for plain HTTP or the system's roots */
    struct strings hosts, patterns;
    const char *default_upstream; /* or NULL */
    bool parallel_unpack;         /* for containerd alone */

    /* Other addresses of the server, by which images may be named. They use HTTPS. */
    struct strings aliases;
    const char *alias_ca; /* PEM; NULL without aliases, or for the system's roots */
};

/* A registry or mirror that a runtime would ask for an image. */
struct endpoint {
    struct url url; /* its path is the repository's prefix, without /v2 */
    char *file;     /* the file that configures it */
    struct buf ca;  /* PEM */
    bool skip_verify;
    bool may_use_http; /* if HTTPS fails */
    bool is_ours;      /* node-config wrote it */
    bool sends_ns;
    bool digests_only;
};

/* How a node would pull one image. Set the first two; inspection_drop suits AUTO. */
struct inspection {
    const char *root;
    const struct repo *repo;
    struct endpoint *endpoints; /* in the order tried; none if nothing is configured for the host */
    size_t count;
    struct error problem; /* if the config is broken */
};

/* What is known of the runtime's process, as opposed to its files. */
enum running {
    RUNNING_UNKNOWN, /* it cannot be asked from here */
    RUNNING_CURRENT, /* it uses the files */
    RUNNING_STALE,   /* it will not until it is restarted */
    RUNNING_STOPPED,
    RUNNING_WITHOUT_CRI, /* its config disables the plugin */
    RUNNING_CRI_FAILED,
};

/* Whether the running runtime would ask `url` for images of `hosts`. */
struct running_query {
    const char *root, *url;
    const struct strings *hosts;
};

struct runtime {
    const char *name;
    const char *restart;     /* the command that makes it read its config; NULL if it needs none */
    const char *markers[3];  /* if any of these paths exists, the runtime is installed */
    const char *services[3]; /* its systemd units */
    const char *start_file;  /* a file that it recreates at each start; or NULL */

    /* Records unmergeable files in `setup`. Fails if this runtime cannot use the mirror at all. */
    bool (*plan)(const struct runtime *runtime, const struct mirror *mirror, struct setup *setup,
                 struct error *err);

    /* Plans the removal of everything that `plan` wrote, in this release or an earlier one. */
    void (*undo)(const struct runtime *runtime, struct setup *setup);

    /* Plans the removal of the mirror alone. NULL if that would need a restart to take effect. */
    void (*suspend)(struct setup *setup);

    /* False if the config is broken. */
    bool (*inspect)(const struct runtime *runtime, struct inspection *inspection);

    /* Called through runtime_ask. NULL if the runtime has no way to tell. */
    enum running (*ask)(const struct runtime *runtime, struct running_query query,
                        struct error *why);
};

extern const struct runtime containerd_runtime, crio_runtime, podman_runtime, docker_runtime,
    k3s_runtime, rke2_runtime, buildkit_runtime;

/* Ends with NULL. Runtimes that bundle containerd come before containerd. */
extern const struct runtime *const runtimes[];
#define RUNTIME_NAMES "containerd, crio, podman, docker, k3s, rke2 or buildkit"

const struct runtime *runtime_named(const char *name); /* or NULL */
bool runtime_is_on(const struct runtime *runtime, const char *root);

/* `why` explains any result but RUNNING_CURRENT. It is "" if there is no sign of a process. Do not
 * hold root_lock. */
enum running runtime_ask(const struct runtime *runtime, struct running_query query,
                         struct error *why);

/* The file that starts its service with `flag`, for the caller to free; or NULL. */
char *runtime_flag_file(const struct runtime *runtime, const char *root, const char *flag);

/* The file of its service's environment that sends requests for `url` to a proxy, or NULL. */
char *runtime_proxy_file(const struct runtime *runtime, const char *root, const struct url *url);

/* Adds the step "unpack" to doctor's findings, if containerd's config asks for parallel unpacking.
 */
void containerd_check_unpacking(const char *root, json_t *findings);

void inspection_drop(struct inspection *inspection);

/* Helpers for the implementations of struct runtime. */

/* `address` may lack a scheme, which is then https. NULL, with the problem set, if it is no URL. */
struct endpoint *inspection_add(struct inspection *inspection, const char *file,
                                const char *address);

/* Adds a CA file, which must exist; every *.crt in `folder`; or those in `folder`/ADDRESS. */
bool inspection_trust(struct inspection *inspection, struct endpoint *endpoint, const char *path);
bool inspection_trust_all(struct inspection *inspection, struct endpoint *endpoint,
                          const char *folder);
bool inspection_trust_folder(struct inspection *inspection, struct endpoint *endpoint,
                             const char *folder);

/* A missing file is empty. */
bool inspection_read(struct inspection *inspection, const char *path, char **text);
bool inspection_read_toml(struct inspection *inspection, const char *path, struct toml *out);

/* Sets the problem and returns false. A NULL `fix` means that node-config repairs it. */
bool inspection_fail(struct inspection *inspection, const char *fix, const char *fmt, ...)
    PRINTF(3, 4);

/* An alias as a mirror with no upstreams. The caller frees `*url`, which the result borrows. */
struct mirror mirror_alias(const struct mirror *mirror, size_t index, char **url);

/* The text of a CA file that the address and its aliases share; NULL if none needs it. */
const char *mirror_shared_ca(const struct mirror *mirror);

/* Puts the CA in `folder`/ADDRESS for each address, and removes those of earlier addresses. */
void plan_certs_folder(const struct mirror *mirror, struct setup *setup, const char *folder);

/* Removes the files that match, unless a file that may name them was refused. Call it last. */
void undo_own_files(struct setup *setup, const char *pattern);

/* A host as the first part of a name on Stowage: "registry.lan_5000". "" if it has no such form. */
struct repo_text host_as_prefix(const char *host);
