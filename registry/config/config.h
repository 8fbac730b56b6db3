/* The settings, validated and complete: defaults are filled in and paths are absolute.
 *
 * Ownership: reference counted, so that a reload leaves running transfers their old settings.
 * Threads: immutable once loaded. Strings are NULL when unset; durations are milliseconds. */
#pragma once

#include "common/error.h"
#include "common/log.h"
#include "common/oci/reference.h"
#include "common/text.h"

/* These are bit flags, combined in an unsigned. */
enum right { RIGHT_PULL = 1, RIGHT_PUSH = 2, RIGHT_DELETE = 4, RIGHT_ADMIN = 8, RIGHT_IMPORT = 16 };

enum anonymous {
    ANONYMOUS_DEFAULT, /* no `auth` at all: anyone pulls, loopback does everything */
    ANONYMOUS_NONE,
    ANONYMOUS_PULL,
    ANONYMOUS_PUSH,
};

enum client_auth {
    CLIENT_AUTH_OPTIONAL,      /* a certificate is one way to log in */
    CLIENT_AUTH_REQUIRED,      /* every client needs one, and it is a login */
    CLIENT_AUTH_WITH_PASSWORD, /* every client needs one, but it is not a login */
};

/* As `issuer`, this means that of the Kubernetes cluster in which the server runs. */
#define OWN_CLUSTER "kubernetes"

struct config_issuer {
    char *name;
    char *issuer; /* a token's `iss`, or OWN_CLUSTER */
    char *audience;
    char *jwks_url, *jwks_file; /* at most one; with neither, the issuer says where its keys are */
    char *ca_file;
    char *proxy; /* a URL, "none", or NULL to follow the environment */
    int64_t keys_ttl;
    int64_t leeway; /* how long a token is still accepted after it has expired */
};

struct config_claim {
    struct strings path;     /* the claim's name, after those of the objects that hold it */
    struct strings patterns; /* one of which must match */
};

#define MATCH_ID_LENGTH 16

struct config_rule {
    struct strings users;        /* names, or "*" for every user of htpasswd */
    struct strings certificates; /* patterns over the names in client certificates */
    char *issuer;                /* the name of one, whose tokens must have all of `claims` */
    struct config_claim *claims;
    size_t claim_count;
    char match_id[MATCH_ID_LENGTH + 1]; /* a hash of the issuer and the claims, or "" */
    struct strings repositories;        /* patterns over "name" and "host/name"; "*" by default */
    unsigned allow;                     /* rights */
};

struct config_immutable {
    struct strings repositories, tags; /* patterns */
};

struct config_quota {
    struct strings repositories; /* patterns; all that match share the quota */
    uint64_t max_size;
};

struct config_upstream {
    char *name;      /* a host as host_normalize() spells it, or a pattern */
    bool is_pattern; /* the name holds a `*` */
    char *url;       /* without a trailing "/" or "/v2"; NULL only for a pattern */
    char *prefix;    /* path parts that go before each name there, without outer slashes */
    char *username, *password, *password_file;
    char *docker_config;     /* path of a config.json or a mounted imagePullSecret */
    char *credential_helper; /* a path, or the X of docker-credential-X */
    bool passthrough;
    char *proxy;                 /* a URL, "none", or NULL to follow the environment */
    struct strings repositories; /* patterns; empty allows all */
    struct strings resolve;      /* IP addresses, without brackets */
    char *ca_file, *client_cert, *client_key;
    bool skip_verify;
    unsigned connections;
    int64_t tag_ttl;
    bool zstd; /* also set by split_layers */
    bool split_layers;
    bool complete_images; /* fetch the layers of a pulled platform that the client left out */
};

struct config_tls {
    char *cert, *key;       /* both or neither */
    char *ca_cert, *ca_key; /* a CA to issue from, shared by replicas; both or neither */
    struct strings names;   /* lowercase host names, and IP addresses without brackets */
    bool required;
    struct strings client_cas; /* paths; empty if clients are not asked for certificates */
    enum client_auth client_auth;
};

struct config_auth {
    char *htpasswd;
    struct config_issuer *issuers;
    size_t issuer_count;
    enum anonymous anonymous;
    char *token_key_file; /* shared by replicas; otherwise a key is kept in the data folder */
    int64_t token_ttl;
    struct config_rule *rules; /* with none, every user has every right */
    size_t rule_count;
};

struct config_limits {
    unsigned connections;          /* from clients */
    unsigned upstream_connections; /* for blobs, to each upstream */
    unsigned uploads;              /* open at once */
    int64_t header_timeout;        /* each of: first byte, TLS handshake, request headers */
    int64_t idle_timeout;          /* of a client, within and between requests */
    int64_t upstream_timeout;      /* of an upstream that sends nothing */
    int64_t upload_timeout;        /* of an idle upload, and of a blob that no manifest names */
    int64_t drain_timeout;         /* after SIGTERM */
    uint64_t scrub_rate;           /* bytes per second; 0 turns the background scrub off */
    uint64_t min_part_size;        /* of the parts that split_layers aims for, unpacked */
};

struct config_preload {
    char *image;              /* as it was written; image_parse() accepts it */
    struct strings platforms; /* as platform_parse() spells them; empty for this machine's */
};

/* A number that is 0 is not set. */
struct config_retention {
    struct strings repositories, keep_tags; /* patterns */
    unsigned keep_last;
    int64_t keep_used_within, untagged_after;
};

struct config_kubernetes {
    bool keep_pod_images;
    int64_t interval;
    char *url; /* of the API server; NULL for the cluster that this process runs in */
    char *token_file, *ca_file;
};

struct config_peers {
    struct strings members; /* "host" or "host:port"; empty if there are no peers */
    char *key_file;
    char *address; /* by which the others reach this server, if it is translated on the way */
    char *zone;
    bool tls;
    char *ca_file;
    int64_t tag_ttl;
};

struct config_s3 {
    char *bucket;   /* NULL if pushed images stay in the data folder */
    char *endpoint; /* NULL for AWS; without a trailing "/" */
    char *region;
    char *prefix; /* "/a/b", or "" */
    bool path_style;
    char *access_key, *secret_key, *session_token;
    bool instance_role;
    char *ca_file;
    bool skip_verify;
    bool encrypt;
    char *kms_key, *storage_class;
    int64_t tag_ttl;
    int64_t gc_interval; /* 0 for never */
};

struct config {
    _Atomic unsigned references;
    char *path;               /* of the file, if there is one */
    char *listen_host;        /* a name or an address without brackets; NULL for all addresses */
    uint16_t listen_port;     /* 0 lets the kernel choose */
    char *external_url;       /* how clients reach this server through a proxy; no trailing "/" */
    char *node_url;           /* how nodes reach it, for the status page to offer; may be NULL */
    char *path_prefix;        /* such as "/registry", under which every route also answers, or "" */
    unsigned disabled_rights; /* for all users; set only by registry:2's variables */
    char *data_dir;
    uint64_t max_size; /* 0: grow while 10% of the filesystem stays free */
    enum log_format log_format;
    enum log_level log_level;
    struct config_tls tls;
    struct config_auth auth;
    struct config_immutable *immutable_tags;
    size_t immutable_count;
    struct config_quota *quotas;
    size_t quota_count;
    struct config_limits limits;
    bool zstd_pushed; /* also set by split_layers_pushed */
    bool split_layers_pushed;
    char *default_upstream;
    struct config_upstream *upstreams;
    size_t upstream_count;
    struct config_preload *preload;
    size_t preload_count;
    int64_t preload_interval;
    struct config_retention *retention;
    size_t retention_count;
    int64_t retention_interval; /* 0 for never */
    struct config_kubernetes kubernetes;
    struct config_peers peers;
    struct config_s3 s3;
    struct strings warnings; /* for the caller to log; they hold no secret */
};

/* The flags, which win over the environment, which wins over the file. Any may be NULL. */
struct config_source {
    const char *path; /* NULL: $STOWAGE_CONFIG, or no file */
    const char *listen;
    const char *data_dir;
};

/* NULL with "FILE:LINE: cause; fix" in `err`, or a flag or variable in place of FILE:LINE. */
struct config *config_load(const struct config_source *source, struct error *err);

struct config *config_ref(struct config *config);
void config_drop(struct config **config); /* accepts NULL; suits AUTO */

/* Whether any kind of login is configured. Loopback clients then have no rights of their own. */
bool config_has_logins(const struct config *config);
bool config_has_certificate_logins(const struct config *config);

/* Whether immutable_tags covers this tag of a pushed repository; with NULL, any of its tags. */
bool config_tag_is_immutable(const struct config *config, const struct repo *repo, const char *tag);

bool config_s3_equal(const struct config_s3 *a, const struct config_s3 *b);

/* Finds the entry for a normalized host: an exact match, else the longest pattern, else NULL. */
const struct config_upstream *config_find_upstream(const struct config *config, const char *host);
