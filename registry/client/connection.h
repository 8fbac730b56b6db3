/* One connection to one server by one route, and the pool of idle ones. Private to http.c.
 *
 * libcurl cannot share connections between threads, so each has a multi handle to itself, and the
 * whole pair passes from thread to thread.
 * Ownership: the taker's, until connection_keep or connection_drop. Threads: one at a time. */
#pragma once

#include <curl/curl.h>
#include <sys/queue.h>

#include "common/oci/digest.h"
#include "registry/client/dial.h"
#include "registry/client/http.h"

/* The most that libcurl takes from the socket at once. */
#define RECEIVE_SIZE (128 * KIB)

struct connection {
    CURLM *multi;
    CURL *easy;
    struct curl_slist *addresses, *connect_to;
    struct dial dial;
    int tls_failure; /* OpenSSL's SSL_R_ code, or 0 */
    char detail[CURL_ERROR_SIZE];

    struct digest identity; /* of the server and the route */
    int64_t idle_since;
    TAILQ_ENTRY(connection) link;
};

/* Returns a matching idle connection or a new one, set up with the addresses it may dial. */
struct connection *connection_take(struct http_pool *pool, const struct http_request *request,
                                   enum http_fault *fault, struct error *err);

void connection_keep(struct http_pool *pool, struct connection *connection);
void connection_drop(struct connection **connection); /* accepts NULL; suits AUTO */
