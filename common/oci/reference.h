/* The grammar of hosts, repository names, tags and image references.
 *
 * Failures are ERR_INVALID or ERR_DIGEST, with a message that names the mistake.
 * Ownership: plain values. Threads: all are reentrant. */
#pragma once

#include "common/oci/digest.h"

/* Clients allow 255 bytes for a host and a name together; that also keeps index keys short. */
#define NAME_MAX_LENGTH 255
#define TAG_MAX_LENGTH 128

#define DOCKER_HUB "docker.io"

/* A repository: an upstream's, or with an empty host one that is pushed here. */
struct repo {
    char host[NAME_MAX_LENGTH + 1];
    char name[NAME_MAX_LENGTH + 1];
};

/* What follows the name. A digest, if there is one, decides; the tag may then be empty. */
struct reference {
    char tag[TAG_MAX_LENGTH + 1];
    struct digest digest;
};

/* "host/name", or "name" for a local repository. By value: repo_text(&repo).text. */
struct repo_text {
    char text[2 * (NAME_MAX_LENGTH + 1)];
};

bool name_check(const char *name, struct error *err);
bool tag_check(const char *tag, struct error *err);

/* Checks "host" or "host:port", and gives its canonical form: lowercase, without :443, and
 * docker.io for Docker Hub's other names. */
bool host_normalize(const char *host, char out[NAME_MAX_LENGTH + 1], struct error *err);

/* Checks both parts and adds Docker Hub's "library/". `host` is "" for a local repository. */
bool repo_make(const char *host, const char *name, struct repo *out, struct error *err);
struct repo_text repo_text(const struct repo *repo);
bool repo_is_local(const struct repo *repo);
bool repo_equal(const struct repo *a, const struct repo *b);

/* Images that are imported under an upstream's name are kept in a local repository whose name is
 * this prefix, the host and the name. No client can use that name: repo_text and repo_shown give
 * the upstream's. */
#define IMPORTED_PREFIX "imported.stowage/"

bool repo_imported(const struct repo *upstream, struct repo *out, struct error *err);
bool repo_is_imported(const struct repo *repo);
struct repo repo_shown(const struct repo *repo); /* any other repository stays as it is */

/* A tag or a digest, as in a manifest's URL. */
bool reference_parse(const char *text, struct reference *out, struct error *err);
struct digest_text reference_text(const struct reference *reference);

/* "REPOSITORY:TAG", or "REPOSITORY@DIGEST" if there is no tag. By value, as repo_text. */
struct image_text {
    char text[sizeof(struct repo_text) + sizeof(struct digest_text)];
};
struct image_text image_text(const struct repo *repo, const struct reference *reference);

/* An image as people type it. `ubuntu` is docker.io/library/ubuntu:latest. */
bool image_parse(const char *text, struct repo *repo, struct reference *reference,
                 struct error *err);
