/* How a command reaches the running server.
 *
 * Errors name the cause and the fix, and are fit for a terminal. So is every string of the JSON
 * that is returned: control characters have become '?'.
 * Ownership: start from { 0 }; client_drop suits AUTO. Threads: the main one. */
#pragma once

#include <jansson.h>

#include "registry/auth/token.h"
#include "registry/cli/command.h"
#include "registry/client/http.h"

struct client {
    const char *server, *ca_file; /* the flags; client_open falls back on the environment */
    struct url url;               /* url.authority is "host:port" as nodes would write it */
    char *origin;                 /* "scheme://host:port" */
    struct http_pool *pool;
    int64_t timeout; /* for a reply, or its next line; a caller may change it after client_open */
    struct latch *stop; /* ends every wait when it is raised; may be NULL */

    /* A command needs no login if it can read the data folder of a server on this machine. */
    bool is_local_admin;
    struct seal_key admin_key;
    char *own_server;

    /* How the last request went. */
    int status; /* 0 if no reply came */
    enum http_fault fault;
    bool
        skip_verify; /* for fetching a CA that is then checked by its fingerprint; sends no login */
};

/* The entries of a flag list that every such command has. */
/* clang-format off */
#define CLIENT_FLAGS(client) \
    { "server", "URL", "default: $STOWAGE_SERVER, or http://127.0.0.1:5000", &(client)->server }, \
    { "ca", "FILE", "a CA to trust for https (default: $STOWAGE_CA)", &(client)->ca_file }
/* clang-format on */

/* For a request that makes the server read a whole bucket before it answers. */
#define CLIENT_SCAN_TIMEOUT HOUR

#define CLIENT_LOGIN_HELP "To log in, set STOWAGE_USER and STOWAGE_PASSWORD."

/* After options_parse. It sends nothing, so a failure is wrong usage. */
bool client_open(struct client *client, struct error *err);
void client_drop(struct client *client);

/* The plain HTTP URL of a server on this machine that has these settings; the caller frees it. */
char *client_own_server(const struct config *config);

/* Each of these fails on a status other than 2xx. `path` starts with "/" and may have a query.
 * A `body` makes the request a POST, and is borrowed. */

struct client_request {
    const char *method; /* NULL for GET */
    const char *path;
    const char *header;               /* one more, as "Name: value"; or NULL */
    const char *body;                 /* text, or NULL */
    const struct http_upload *upload; /* instead of `body`; it is needed until http_close */
};

/* Returns the reply, for the caller to read until client_deadline and to close. */
struct http_stream *client_send(struct client *client, const struct client_request *call,
                                struct error *err);
struct deadline client_deadline(const struct client *client);

/* Whether every other request would fail as the last one did. */
bool client_is_unusable(const struct client *client, const struct error *err);

bool client_get(struct client *client, const char *path, size_t limit, struct buf *out,
                struct error *err);

/* Returns an object, for the caller to json_decref. */
json_t *client_call(struct client *client, const char *path, const json_t *body, struct error *err);

/* For a job that replies with one JSON object per line: lends each to `visit` as it arrives.
 * Returns the last for the caller to json_decref, or NULL unless its state is "done". */
typedef void client_visitor(void *arg, json_t *line);
json_t *client_stream(struct client *client, const char *path, const json_t *body,
                      client_visitor *visit, void *arg, struct error *err);

/* Replaces terminal control characters in place. Returns `text`. */
char *make_printable(char *text);
