#include "registry/api/path.h"

#include <string.h>

#include "common/encoding.h"
#include "common/text.h"

/* Cuts `suffix` off `text`, if it is there. */
static bool cut(char *text, const char *suffix)
{
    if (!text_ends_with(text, suffix))
        return false;
    text[strlen(text) - strlen(suffix)] = '\0';
    return true;
}

/* Parses from the right, since a name may have a part such as "blobs". Leaves the name in
 * `text`. */
static enum path_kind split(char *text, const char **last)
{
    static const struct {
        const char *before_last;
        enum path_kind kind;
    } forms[] = {
        { "/manifests", PATH_MANIFEST },
        { "/blobs", PATH_BLOB },
        { "/referrers", PATH_REFERRERS },
        { "/blobs/uploads", PATH_UPLOAD },
    };

    *last = "";
    if (cut(text, "/tags/list"))
        return PATH_TAGS;
    if (cut(text, "/blobs/uploads/") || cut(text, "/blobs/uploads"))
        return PATH_UPLOADS;

    char *slash = strrchr(text, '/');
    if (!slash)
        return PATH_OTHER;
    *slash = '\0';
    *last = slash + 1;
    for (size_t i = 0; i < LENGTH(forms); i++)
        if (cut(text, forms[i].before_last))
            return forms[i].kind;
    return PATH_OTHER;
}

/* name@sha256@sha256:<hex> is split at one @ or the other, depending on the client. */
static bool check_doubled_digest(const char *name, const char *last, struct error *err)
{
    struct reference reference;
    struct repo repo;

    if (!strchr(last, ':') || (!strchr(name, '@') && !strchr(last, '@')))
        return true;

    AUTO(drop_str) char *image = xformat("%s@%s", name, last);
    return image_parse(image, &repo, &reference, err) || err->kind != ERR_DIGEST;
}

static bool parse_repository_path(char *name, struct path *out, struct error *err)
{
    const char *last;

    out->kind = split(name, &last);
    if (out->kind == PATH_OTHER)
        return fail(err, ERR_NOT_FOUND,
                    "no such route" FIX "after /v2/NAME/ come manifests/REFERENCE, blobs/DIGEST, "
                    "blobs/uploads/, tags/list or referrers/DIGEST");
    if (!check_doubled_digest(name, last, err) || !name_check(name, err))
        return false;
    TEXT_COPY(out->name, name);

    if (out->kind == PATH_MANIFEST)
        return reference_parse(last, &out->reference, err);
    if (out->kind == PATH_BLOB || out->kind == PATH_REFERRERS)
        return digest_parse(last, &out->reference.digest, err);
    return TEXT_COPY(out->upload, last) || fail(err, ERR_NOT_FOUND, "no upload has so long an id");
}

bool path_parse(const char *encoded, struct path *out, struct error *err)
{
    const char *rest = text_equal(encoded, "/v2") ? "" : text_after(encoded, "/v2/");

    *out = (struct path){ 0 };
    if (!rest || text_equal(rest, "token"))
        return true;

    /* A reverse proxy could split such a path differently than we do. */
    if (strcasestr(rest, "%2f") || strcasestr(rest, "%5c"))
        return fail(err, ERR_INVALID,
                    "the path has an encoded slash or backslash" FIX "write / as it is");

    AUTO(drop_str) char *text = xstrdup(rest);
    if (!percent_decode(text))
        return fail(err, ERR_INVALID, "the path has a broken %% escape, or an encoded NUL");
    if (*text && !text_equal(text, "_catalog"))
        return parse_repository_path(text, out, err);
    out->kind = *text ? PATH_CATALOG : PATH_PING;
    return true;
}

enum upstream_resource path_resource(const struct path *path)
{
    return path->kind == PATH_MANIFEST    ? UPSTREAM_MANIFEST
           : path->kind == PATH_TAGS      ? UPSTREAM_TAGS
           : path->kind == PATH_REFERRERS ? UPSTREAM_REFERRERS
                                          : UPSTREAM_BLOB;
}
