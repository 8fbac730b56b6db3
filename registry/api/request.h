/* One HTTP request, as handlers see it, and the ways to answer it. Private to api/.
 *
 * Ownership: a request and all that it points to live until its reply has been sent or cut off.
 * Threads: its connection's. */
#pragma once

#include <microhttpd.h>

#include "common/params.h"
#include "registry/api/api.h"
#include "registry/api/body.h"
#include "registry/api/forwarded.h"
#include "registry/api/path.h"
#include "registry/auth/htpasswd.h"
#include "registry/auth/oidc.h"
#include "registry/auth/throttle.h"
#include "registry/auth/token.h"
#include "registry/pull/blob_reader.h"
#include "registry/push/push.h"

struct api {
    struct cache *cache;
    struct fleet fleet;
    struct net *net;
    char via[32];    /* this process's name in the Via header */
    int64_t started; /* clock_wall_ms() */
    struct htpasswd users;
    struct throttle guesses;
    struct key_cache issuer_keys;

    pthread_mutex_t lock; /* guards the rest */
    struct config *config;
    struct seal_key token_key, admin_key;
};

enum method { GET = 1, HEAD = 2, POST = 4, PUT = 8, PATCH = 16, DELETE = 32 };

struct request;

/* Sets the reply with one of the reply_ functions, or fails, and request.c sends the error. */
typedef bool handler(struct request *request, struct error *err);

/* What a route asks of the client. Where the path has a repository, it is the right to that. */
enum access {
    ACCESS_OPEN,   /* nothing, not even TLS */
    ACCESS_ANYONE, /* the handler looks at credentials itself */
    ACCESS_VIEW,   /* a login, unless anonymous clients may pull; the handler filters by rights */
    ACCESS_PULL,
    ACCESS_PUSH,
    ACCESS_DELETE,
    ACCESS_COMMAND, /* a user or an admin, but no web page; the handler checks the right */
    ACCESS_ADMIN,
};

struct route {
    unsigned methods;
    enum path_kind kind;
    const char *text; /* of a PATH_OTHER, as a shell-style pattern */
    enum access access;
    handler *serve;    /* once the body has arrived */
    size_t body_limit; /* how much of a body is gathered in request->body; with 0 it is ignored */
    handler *begin;    /* optional, before the body: may set request->upload to receive it */
};

struct request {
    struct api *api;
    struct MHD_Connection *connection;
    struct net_conn *conn;
    struct config *config;
    int64_t started; /* clock_us() */

    bool begun; /* the headers have arrived */
    bool is_http_1_0;
    enum method method; /* 0 for any other */
    char *url;          /* the path as it came, without its query and path_prefix */
    bool has_prefix;    /* it came under path_prefix */
    const char *query;
    struct path path;
    struct params params;
    const struct route *route;
    uint64_t body_length; /* as declared, or SIZE_UNKNOWN */

    struct claims caller;
    bool has_credentials; /* even an anonymous token */
    bool bad_token;
    bool by_certificate; /* the caller's login is the connection's client certificate */
    bool is_local_admin; /* the caller has shown that it can read the data folder */
    bool is_import;      /* an admin has sent it with `import` in the query */
    struct target target;
    bool asked_upstream; /* the caller was admitted, so any refusal is the upstream's */
    char *via;

    struct buf body;
    struct reservation memory; /* of a large manifest, in the request or in the reply */
    uint64_t received;
    bool body_pending; /* some of it has not been read */
    struct upload *upload;

    unsigned status;
    struct MHD_Response *response;
    struct reply_body reply_body;
    struct strings headers; /* name, value, name, ... */
    uint64_t length;        /* of the reply's body, or SIZE_UNKNOWN */
    uint64_t streamed;      /* how much of it has been streamed */
    bool queued;            /* libmicrohttpd has the reply */
    bool delivered;         /* the whole reply has been sent without libmicrohttpd */
    bool abandoned;         /* the client had hung up when the handler or the body failed */
    enum outcome outcome;
    struct meter meter;        /* of a blob's reply */
    struct transfer *transfer; /* that reply in the activity log, or NULL */
    struct error error;        /* for the log; its kind is 0 if all went well */
};

/* request.c */

const char *request_header(const struct request *request, const char *name); /* or NULL */
const char *request_param(const struct request *request, const char *name);  /* or NULL */
struct store *request_store(const struct request *request);
const char *method_name(enum method method);

/* The steps of a request's life, for server.c. */
struct request *request_new(struct api *api, struct MHD_Connection *connection,
                            struct net_conn *conn, const char *uri);
bool request_advance(struct request *request, const char *method, const char *version,
                     const char *bytes, size_t length); /* false closes the connection */
void request_end(struct request *request, bool sent);

/* framing.c: refuses what a proxy and libmicrohttpd could read differently, and what is too big. */
bool framing_check(struct request *request, const char *version, struct error *err);

/* urls.c: reverse proxies. A `path` starts at the server's root; the caller frees the URLs. */

struct outer_address request_outer_address(const struct request *request);
bool request_names_another_client(const struct request *request);
bool request_is_forwarded(const struct request *request);
void request_strip_prefix(struct request *request);
char *url_absolute(const struct request *request, const char *path); /* NULL without a host */
char *url_of_token_service(const struct request *request);           /* likewise */
char *url_for_reply(const struct request *request, const char *path);

/* routes.c: finds the route and the target, and checks the caller's right to them. */
bool route_request(struct request *request, struct error *err);

/* Whether a HEAD for a manifest only asks if it needs to be pushed. */
bool route_is_check_before_push(const struct request *request);

/* Whether "host" or "host:port" means this server. */
bool route_is_own_host(const struct request *request, const char *ns);

/* Resolves a repository name as the request's own was, without default_upstream. */
bool route_name(const struct request *request, const char *name, struct target *out,
                struct error *err);

/* The repository in default_upstream that has a local one's name, if the caller may pull it. */
bool route_default_upstream(const struct request *request, const struct repo *local,
                            struct target *out);

/* imports.c: images under an upstream's name. */

/* Follows route_name, whose result is `routed`, and may point the target at imported images. */
bool route_imports(struct request *request, bool routed, struct error *err);

/* The same for a pull whose target has become default_upstream's. */
void route_default_imports(struct request *request);

/* access_require for a target that is such a repository. */
bool imports_require(const struct request *request, enum right right, struct error *err);

/* login.c: who the caller is. */

bool logins_enabled(const struct config *config);
bool login_is_local_admin(const struct request *request);
bool login_require_certificate(const struct request *request,
                               struct error *err); /* if configured */
bool login_identify(struct request *request, struct error *err);
void login_challenge(struct request *request);

/* access.c: what the caller may do. */

/* With a NULL `repo`, the rights that do not depend on one: RIGHT_ADMIN, granted on "*". */
bool access_allows(const struct request *request, const struct repo *repo, enum right right);
bool access_require(const struct request *request, const struct repo *repo, enum right right,
                    struct error *err);
bool access_require_viewer(const struct request *request, struct error *err);

/* The two halves of access_allows: the caller's rights, and the scopes of its token. */
bool access_is_granted(const struct request *request, const struct repo *repo, enum right right);
bool access_is_in_scope(const struct request *request, const struct repo *repo, enum right right);

/* For ACCESS_VIEW routes. A token that is limited to some repositories is refused. */
bool access_require_overview(const struct request *request, struct error *err);

/* Whether a list may reveal `repo` to the caller; `request` is a const struct request. */
bool access_may_see(const struct repo *repo, const void *request);

/* operator.c: requires the admin right, and refuses web pages in the operator's browser. */

bool operator_require(const struct request *request,
                      struct error *err); /* for ACCESS_ADMIN and _COMMAND */
bool operator_require_removal(const struct request *request, const struct repo *repo,
                              struct error *err);
bool operator_is_caller(const struct request *request); /* for what a reply may reveal */

/* pull_log.c: tells the activity log of the requests that are part of a pull. */

/* The client's address, or the one that a proxy names. It is a label, and proves nothing. */
const char *request_node(const struct request *request);
void pull_log_begin_blob(struct request *request);

/* Both are for every request. The first precedes the reply, after which the layers may be asked for
 * on other connections at once. */
void pull_log_note_manifest(const struct request *request);
void pull_log_end(struct request *request, bool sent);

/* admin/page.c */

/* Answers a person at a browser with request->error as a page. False for any other client. */
bool page_reply_error(struct request *request);

/* admin/metrics.c */

void metrics_count_request(const struct request *request); /* once it has ended */

/* reply.c. Headers may be added before or after the reply is set, and are sent with errors too.
 * A Location or Link that starts at the root is rewritten by url_for_reply. */

void reply_header(struct request *request, const char *name, const char *fmt, ...) PRINTF(3, 4);
bool reply_with(struct request *request, unsigned status, struct MHD_Response *response,
                uint64_t length); /* takes ownership; these all return true */
bool reply_empty(struct request *request, unsigned status);
bool reply_buf(struct request *request, unsigned status, const char *type,
               struct buf *body); /* takes ownership */
bool reply_text(struct request *request, unsigned status, const char *text);
bool reply_json(struct request *request, unsigned status, const char *type,
                json_t *value); /* takes ownership */
void reply_error(struct request *request, const struct error *err);
bool reply_send(struct request *request); /* false if the connection must end */

/* Sends an error in the middle of a body, which libmicrohttpd cannot. The connection must end. */
void reply_interrupt(struct request *request, const struct error *err);

#define TYPE_JSON "application/json"

/* The handlers. Their files are in v2/ and admin/, except for login.c. */

handler serve_ping, serve_token;                     /* login.c */
handler serve_manifest, serve_blob, serve_blob_head; /* pull.c */
handler serve_tags, serve_referrers, serve_catalog;  /* lists.c */
handler begin_upload, begin_chunk, serve_chunk;      /* push.c */
handler serve_upload_status, serve_upload_cancel, serve_manifest_put, serve_delete;
handler serve_health, serve_ready, serve_ca; /* health.c */
handler serve_node_report;                   /* activity.c */
handler serve_doctor;                        /* doctor.c */
handler serve_info;                          /* info.c */
handler serve_images, serve_image;           /* image_list.c */
handler serve_remove, serve_unpin;           /* images.c */
handler serve_warm, serve_pin, serve_verify; /* jobs.c */
handler serve_move;                          /* jobs.c */
handler serve_prune;                         /* jobs.c */
handler serve_prune_summary;                 /* prune.c */
handler serve_usage;                         /* usage.c */
handler serve_page;                          /* page.c */
handler serve_setup;                         /* setup.c */
handler serve_status;                        /* status.c */
handler serve_peer;                          /* peers.c */
handler serve_metrics;                       /* metrics.c */
