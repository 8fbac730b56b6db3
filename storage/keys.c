/* Builds and parses the keys of the index. */
#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "common/text.h"
#include "storage/index.h"

struct key key_bytes(const struct key *key, const void *bytes, size_t length)
{
    struct key out;

    out.length = key ? key->length : 0;
    assert(out.length + length <= sizeof out.bytes);
    if (key)
        memcpy(out.bytes, key->bytes, key->length);
    memcpy(out.bytes + out.length, bytes, length);
    out.length += length;
    return out;
}

struct key key_text(const struct key *key, const char *text)
{
    return key_bytes(key, text, strlen(text));
}

struct key key_repo(const struct key *key, const struct repo *repo)
{
    char text[sizeof *repo];
    const char *end = stpcpy(stpcpy(stpcpy(text, repo->host), "/"), repo->name);

    return key_bytes(key, text, (size_t)(end - text) + 1);
}

struct key key_digest(const struct key *key, const struct digest *digest)
{
    return key_bytes(key, digest, 1 + digest_size(digest->algorithm));
}

struct key link_key(const struct repo *repo, const struct digest *digest)
{
    struct key key = key_repo(NULL, repo);

    return key_digest(&key, digest);
}

struct key holder_key(const struct digest *digest, const struct repo *repo)
{
    struct key key = key_digest(NULL, digest);

    return key_repo(&key, repo);
}

struct key name_key(const struct repo *repo, const char *name)
{
    struct key key = key_repo(NULL, repo);

    return key_text(&key, name);
}

void key_read_text(const struct key *key, size_t offset, char *out, size_t size)
{
    size_t length = offset < key->length ? MIN(key->length - offset, size - 1) : 0;

    if (length)
        memcpy(out, key->bytes + offset, length);
    out[length] = '\0';
}

size_t key_read_repo(const struct key *key, size_t offset, struct repo *out)
{
    char text[sizeof *out];

    key_read_text(key, offset, text, sizeof text);
    size_t slash = strcspn(text, "/");
    text_copy(out->host, MIN(slash + 1, sizeof out->host), text);
    TEXT_COPY(out->name, text + slash + (text[slash] == '/'));
    return offset + strlen(text) + 1;
}

size_t key_read_digest(const struct key *key, size_t offset, struct digest *out)
{
    size_t length = offset < key->length ? 1 + digest_size(key->bytes[offset]) : 0;

    *out = (struct digest){ 0 };
    if (length > 1 && offset + length <= key->length)
        memcpy(out, key->bytes + offset, length);
    return offset + length;
}

struct link_name link_name(const struct repo *repo, const struct digest *digest)
{
    struct link_name name;

    snprintf(name.text, sizeof name.text, "%s/%s@%s", repo->host, repo->name,
             digest_text(digest).text);
    return name;
}
