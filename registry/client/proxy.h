/* Which proxy a request takes, by the rules of Go programs such as containerd and the kubelet.
 * libcurl's own rules differ in nearly every detail, so it is never left to choose.
 *
 * Threads: all are reentrant. */
#pragma once

#include "common/oci/reference.h"

/* Ownership: borrowed strings; NULL where unset. */
struct proxy_environment {
    const char *http, *https, *no_proxy;
};

/* HTTP_PROXY, HTTPS_PROXY and NO_PROXY, or else their lowercase forms. */
struct proxy_environment proxy_environment(void);

/* The environment's proxy for a lowercase host, or NULL to go direct, as loopback always does. */
const char *proxy_choose(const struct proxy_environment *environment, bool secure, const char *host,
                         uint16_t port);

enum proxy_kind { PROXY_NONE, PROXY_HTTP, PROXY_HTTPS, PROXY_SOCKS5 };

/* Ownership: start from { 0 }, which means no proxy; proxy_drop suits AUTO. */
struct proxy {
    enum proxy_kind kind;
    char host[NAME_MAX_LENGTH + 1];
    uint16_t port;
    char *username, *password; /* decoded; NULL if absent */
};

/* Without a scheme it is http. ERR_MISCONFIGURED never quotes `text`, which may hold a password. */
bool proxy_parse(const char *text, struct proxy *out, struct error *err);
void proxy_drop(struct proxy *proxy);

/* The canonical form of a configured proxy, for the caller to wipe and free; or NULL. It is
 * stricter than proxy_parse, which must take whatever Go takes. */
char *proxy_normalize(const char *text, struct error *err);
