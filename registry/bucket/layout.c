/* Where things are in the bucket, below docker/registry/v2/. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/encoding.h"
#include "registry/bucket/private.h"

#define MAX_LINK_SIZE 256

struct object_key object_key(const char *fmt, ...)
{
    struct object_key key;
    va_list args;

    va_start(args, fmt);
    AUTO(drop_str) char *text = xvformat(fmt, args);
    va_end(args);
    TEXT_COPY(key.text, text);
    return key;
}

struct object_key unique_key(const char *prefix)
{
    uint8_t bytes[16];
    char hex[2 * sizeof bytes + 1];

    random_bytes(bytes, sizeof bytes);
    hex_encode(hex, bytes, sizeof bytes);
    return object_key("%s%s", prefix, hex);
}

/* "<algorithm>/<hex>" */
static struct digest_text digest_path(const struct digest *digest)
{
    struct digest_text path = digest_text(digest);

    *strchr(path.text, ':') = '/';
    return path;
}

bool digest_from_path(const char *path, const char *suffix, struct digest *out)
{
    struct digest_text name;
    struct error ignored;

    if (!text_ends_with(path, suffix) || strlen(path) - strlen(suffix) >= sizeof name.text)
        return false;
    text_copy(name.text, strlen(path) - strlen(suffix) + 1, path);

    char *slash = strchr(name.text, '/');
    if (slash)
        *slash = ':';
    return slash && digest_parse(name.text, out, &ignored);
}

struct object_key blob_key(const struct digest *digest)
{
    struct digest_text name = digest_text(digest);
    const char *hex = strchr(name.text, ':') + 1;

    return object_key("blobs/%s/%.2s/%s/data", digest_algorithm_name(digest->algorithm), hex, hex);
}

bool digest_from_blob_path(const char *path, struct digest *out)
{
    const char *first = strchr(path, '/'), *second = first ? strchr(first + 1, '/') : NULL;

    return second &&
           digest_from_path(object_key("%.*s%s", (int)(first - path), path, second).text, "/data",
                            out) &&
           text_equal(blob_key(out).text + strlen("blobs/"), path);
}

struct object_key hold_key(const struct digest *digest)
{
    return object_key(HOLDS "%s", digest_path(digest).text);
}

static struct object_key link_in(struct object_key folder, const struct digest *digest)
{
    return digest ? object_key("%s%s/link", folder.text, digest_path(digest).text) : folder;
}

struct object_key layer_key(const struct repo *repo, const struct digest *digest)
{
    return link_in(object_key("repositories/%s/_layers/", repo->name), digest);
}

struct object_key revision_key(const struct repo *repo, const struct digest *digest)
{
    return link_in(object_key("repositories/%s/_manifests/revisions/", repo->name), digest);
}

struct object_key tag_folder(const struct repo *repo, const char *tag)
{
    return object_key("repositories/%s/_manifests/tags/%s%s", repo->name, tag ?: "",
                      tag ? "/" : "");
}

struct object_key tag_key(const struct repo *repo, const char *tag)
{
    return object_key("%scurrent/link", tag_folder(repo, tag).text);
}

struct object_key tag_history_key(const struct repo *repo, const char *tag,
                                  const struct digest *digest)
{
    return link_in(object_key("%sindex/", tag_folder(repo, tag).text), digest);
}

struct object_key referrer_key(const struct repo *repo, const struct digest *subject,
                               const struct digest *referrer)
{
    return link_in(
        object_key(OWN "referrers/%s/_subjects/%s/", repo->name, digest_path(subject).text),
        referrer);
}

struct object_key variant_folder(const struct repo *repo, const struct digest *source)
{
    struct object_key all = object_key(OWN "variants/%s/_sources/", repo->name);

    return source ? object_key("%s%s/", all.text, digest_path(source).text) : all;
}

struct object_key variant_key(const struct repo *repo, const struct variant_link *link)
{
    return link_in(
        object_key("%s%" PRIu64 "/", variant_folder(repo, &link->source).text, link->part_size),
        &link->digest);
}

bool link_read(struct bucket *bucket, const char *key, enum s3_patience patience,
               struct digest *out, struct error *err)
{
    AUTO(buf_drop) struct buf text = { 0 };

    if (!s3_get(bucket->s3, key, MAX_LINK_SIZE, patience, &text, err) && err->kind != ERR_TOO_LARGE)
        return false;
    return (text.data && digest_parse(text_trim(text.data), out, err)) ||
           fail(err, ERR_IO, "%s in the bucket does not hold a digest" FIX "push the image again",
                key);
}

bool link_write(struct bucket *bucket, const char *key, const struct digest *digest,
                struct error *err)
{
    return s3_put_text(bucket->s3, key, digest_text(digest).text, err);
}
