/* What a URL's path names. Pure; a path is a plain value. */
#pragma once

#include "registry/origin/upstream/upstream.h"

enum path_kind {
    PATH_OTHER, /* outside the distribution protocol: routed by its text */
    PATH_PING,
    PATH_CATALOG,
    PATH_MANIFEST,
    PATH_BLOB,
    PATH_UPLOADS,
    PATH_UPLOAD,
    PATH_TAGS,
    PATH_REFERRERS,
};

struct path {
    enum path_kind kind;
    char name[NAME_MAX_LENGTH + 1]; /* of the repository, as written */
    struct reference reference;     /* of a manifest; the digest of a blob or a subject */
    char upload[65];
};

/* `encoded` is as it came, without its query. On failure `out->kind` is set if it is known, and
 * `out->name` if that was valid. */
bool path_parse(const char *encoded, struct path *out, struct error *err);

/* What a pull of this path asks for. */
enum upstream_resource path_resource(const struct path *path);
