/* Parsers for single values. They use no files, environment or network.
 *
 * Failures are ERR_INVALID. Messages quote input only through value_shown, and never quote URLs.
 * Ownership: the caller frees returned strings. Threads: all are reentrant. */
#pragma once

#include "common/error.h"

#define DOCKER_HUB_URL "https://registry-1.docker.io"

/* Text that is safe in a message: short, on one line, and with possible credentials removed. It is
 * returned by value, so that a call can be an argument: value_shown(text).text. */
struct value_shown {
    char text[100];
};
struct value_shown value_shown(const char *text);

/* true, yes, on, 1 and their opposites, in any case. */
bool value_bool(const char *text, bool *out, struct error *err);

/* Each result is at most INT64_MAX. */
bool value_count(const char *text, uint64_t *out, struct error *err);
bool value_size(const char *text, uint64_t *bytes, struct error *err);  /* 200G, 1.5 TiB */
bool value_duration(const char *text, uint64_t *ms, struct error *err); /* 500ms, 1h30m */

/* 5000, :5000, host:5000 or [::1]:5000. `*host` is NULL for all addresses. */
bool value_listen(const char *text, char **host, uint16_t *port, struct error *err);

/* The rest return the normalized form that struct config documents, or NULL. */
char *value_address(const char *text, struct error *err);     /* IPv4 or IPv6 */
char *value_server_name(const char *text, struct error *err); /* a DNS name or an address */
char *value_url(const char *text, struct error *err);         /* of a registry; HTTPS unless said */
char *value_proxy(const char *text, struct error *err);       /* a URL or "none" */
char *value_host(const char *text, struct error *err);        /* of a registry; may have a scheme */
char *value_host_pattern(const char *text, struct error *err); /* the same, `*` allowed */
char *value_repositories(const char *text, struct error *err); /* a pattern */
char *value_tag_pattern(const char *text, struct error *err);
char *value_prefix(const char *text, struct error *err);      /* the first parts of a name */
char *value_path_prefix(const char *text, struct error *err); /* "/a/b", or "" for "/" */
char *value_member(const char *text, struct error *err);      /* "host" or "host:port" */
char *value_zone(const char *text, struct error *err);
char *value_image(const char *text, struct error *err);
char *value_platform(const char *text, struct error *err);
char *value_user(const char *text, struct error *err);
char *value_password(const char *text, struct error *err);
