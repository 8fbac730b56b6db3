/* An S3 client for the objects under one prefix of one bucket. Keys are relative to that prefix.
 *
 * A missing object or multipart upload is ERR_NOT_FOUND. Every other failure is ERR_UNAVAILABLE,
 * names the bucket and the setting to check, and has the reply's status in `upstream_status`.
 * A request that may be repeated is tried three times. None ends early when a client hangs up.
 * Ownership: s3_new keeps a reference to the config. Threads: any function, any thread. */
#pragma once

#include "registry/client/http.h"
#include "registry/config/config.h"

#define S3_MAX_PARTS 10000
#define S3_MAX_PART_SIZE (5 * GIB)

struct s3;

/* `root` follows the config's prefix, and ends in a slash. `stop` ends all waiting. */
struct s3 *s3_new(struct config *config, const char *root, struct latch *stop);
void s3_drop(struct s3 **s3); /* accepts NULL; suits AUTO */

/* How long to keep trying. A caller that has an older answer at hand is brief. */
enum s3_patience { S3_PATIENT, S3_BRIEF };

/* Appends the object to `out`. ERR_TOO_LARGE past `limit`. */
bool s3_get(struct s3 *s3, const char *key, size_t limit, enum s3_patience patience,
            struct buf *out, struct error *err);
bool s3_size(struct s3 *s3, const char *key, enum s3_patience patience, uint64_t *size,
             struct error *err);

/* For s3_read and http_close. `range` is a Range header's value, or NULL; one that is past the end
 * is ERR_RANGE. `stop` may be NULL. */
struct http_stream *s3_open(struct s3 *s3, const char *key, const char *range, struct latch *stop,
                            struct error *err);
ssize_t s3_read(struct s3 *s3, struct http_stream *stream, void *bytes, size_t size,
                struct latch *stop, struct error *err);

bool s3_put(struct s3 *s3, const char *key, struct http_upload body, struct error *err);
bool s3_put_text(struct s3 *s3, const char *key, const char *text, struct error *err);
bool s3_copy(struct s3 *s3, const char *from, const char *to, struct error *err);

/* Succeeds for a missing object too. */
bool s3_delete(struct s3 *s3, const char *key, struct error *err);

/* The same for tidying up: it is brief, works after `stop` too, and reports nothing. */
void s3_discard(struct s3 *s3, const char *key);

/* A deletion that the store refuses once its own clock has passed `from` + `lifetime`. It is sent
 * once, and after a failure it may still take effect until then. */
bool s3_delete_within(struct s3 *s3, const char *key, int64_t from, int64_t lifetime,
                      struct error *err);

struct s3_entry {
    const char *name; /* what follows the listing's prefix; a folder's ends in a slash */
    uint64_t size;
    int64_t written;         /* on the store's clock, in whole seconds, as clock_wall_ms() */
    int64_t written_exactly; /* with its milliseconds, if the store gives them */
    int64_t age;             /* on the store's clock; never more than the true age */
};

struct s3_listing {
    const char *prefix;
    bool folders;  /* gives only the folders directly under the prefix */
    size_t enough; /* if not 0, the listing may end after this many entries */
    enum s3_patience patience;
    bool (*visit)(void *arg, const struct s3_entry *entry, struct error *err); /* false fails it */
    void *arg;
};

bool s3_list(struct s3 *s3, const struct s3_listing *listing, struct error *err);

/* Multipart uploads. Parts are numbered from 1. The caller frees the returned ids and ETags. */
struct s3_multipart {
    char *key, *id;
};

char *s3_multipart_begin(struct s3 *s3, const char *key, struct error *err);
char *s3_multipart_put(struct s3 *s3, const struct s3_multipart *upload, size_t number,
                       struct http_upload body, struct error *err);
char *s3_multipart_copy(struct s3 *s3, const struct s3_multipart *upload, size_t number,
                        const char *from, uint64_t offset, uint64_t length, struct error *err);

/* Fails if a part no longer has its ETag. */
bool s3_multipart_complete(struct s3 *s3, const struct s3_multipart *upload,
                           const struct strings *etags, struct error *err);
bool s3_multipart_abort(struct s3 *s3, const struct s3_multipart *upload, struct error *err);
