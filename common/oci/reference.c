#include "common/oci/reference.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "common/text.h"

#define LOWER_AND_DIGITS "abcdefghijklmnopqrstuvwxyz0123456789"
#define UPPER "ABCDEFGHIJKLMNOPQRSTUVWXYZ"

static size_t separator_length(const char *at)
{
    if (*at == '-')
        return strspn(at, "-");
    if (text_after(at, "__"))
        return 2;
    return *at == '.' || *at == '_' || *at == '/';
}

static const char *name_mistake(const char *name)
{
    if (!*name)
        return "is empty";
    if (strlen(name) > NAME_MAX_LENGTH)
        return "is longer than 255 characters";
    if (strpbrk(name, UPPER))
        return "has uppercase letters; write it in lowercase";
    if (strchr(name, ':'))
        return "has a colon; in a path, write a registry's port as host_5000";
    if (strchr(name, '@'))
        return "has an @; a digest is written once, after the name, as name@sha256:<hex>";
    if (name[strspn(name, LOWER_AND_DIGITS "._-/")])
        return "may hold only a-z, 0-9, '.', '_', '-' and '/'";

    for (const char *at = name;; at += separator_length(at)) {
        size_t run = strspn(at, LOWER_AND_DIGITS);

        if (run == 0)
            return "needs a letter or digit on both sides of each '/', '.', '_' and '-'";
        at += run;
        if (!*at)
            return NULL;
    }
}

bool name_check(const char *name, struct error *err)
{
    const char *mistake = name_mistake(name);

    return !mistake || fail(err, ERR_INVALID, "repository name \"%.260s\" %s", name, mistake);
}

static const char *tag_mistake(const char *tag)
{
    if (!*tag)
        return "is empty";
    if (strlen(tag) > TAG_MAX_LENGTH)
        return "is longer than 128 characters";
    if (*tag == '.' || *tag == '-')
        return "must start with a letter, a digit or '_'";
    if (tag[strspn(tag, LOWER_AND_DIGITS UPPER "._-")])
        return "may hold only letters, digits, '.', '_' and '-'";
    return NULL;
}

bool tag_check(const char *tag, struct error *err)
{
    const char *mistake = tag_mistake(tag);

    return !mistake || fail(err, ERR_INVALID, "tag \"%.140s\" %s", tag, mistake);
}

/* The length of the bracketed IPv6 address or the name that `host` starts with; 0 for neither. */
static size_t hostname_length(const char *host)
{
    char inner[INET6_ADDRSTRLEN] = "";
    struct in6_addr address;

    if (*host != '[') {
        bool has_valid_dots = isalnum((unsigned char)*host) && !strstr(host, "..");

        return has_valid_dots ? strspn(host, LOWER_AND_DIGITS ".-_") : 0;
    }

    size_t length = strcspn(host + 1, "]");
    if (length >= sizeof inner || host[length + 1] != ']')
        return 0;
    memcpy(inner, host + 1, length);
    return inet_pton(AF_INET6, inner, &address) == 1 ? length + 2 : 0;
}

bool host_normalize(const char *host, char out[NAME_MAX_LENGTH + 1], struct error *err)
{
    char lower[NAME_MAX_LENGTH + 1];
    uint64_t port = 443;
    bool fits = TEXT_COPY(lower, host);

    text_lower(lower);
    size_t length = hostname_length(lower);
    char *rest = lower + length;

    if (!fits || length == 0 || (*rest && *rest != ':'))
        return fail(err, ERR_INVALID,
                    "\"%.260s\" is not a registry host" FIX
                    "write it like ghcr.io or registry.lan:5000",
                    host);
    if (*rest && (!text_to_number(rest + 1, &port) || rest[1] == '0' || port > 65535))
        return fail(err, ERR_INVALID, "the port of \"%.260s\" must be a number from 1 to 65535",
                    host);
    if (port == 443)
        *rest = '\0';

    bool hub = text_equal(lower, "index.docker.io") || text_equal(lower, "registry-1.docker.io") ||
               text_equal(lower, "registry.hub.docker.com");
    text_copy(out, NAME_MAX_LENGTH + 1, hub ? DOCKER_HUB : lower);
    return true;
}

bool repo_make(const char *host, const char *name, struct repo *out, struct error *err)
{
    struct repo repo = { 0 };

    if ((*host && !host_normalize(host, repo.host, err)) || !name_check(name, err))
        return false;

    const char *prefix = text_equal(repo.host, DOCKER_HUB) && !strchr(name, '/') ? "library/" : "";
    if (*host && strlen(repo.host) + 1 + strlen(prefix) + strlen(name) > NAME_MAX_LENGTH)
        return fail(err, ERR_INVALID, "\"%s/%s\" is longer than 255 characters", repo.host, name);
    snprintf(repo.name, sizeof repo.name, "%s%s", prefix, name);
    *out = repo;
    return true;
}

bool repo_imported(const struct repo *upstream, struct repo *out, struct error *err)
{
    AUTO(drop_str) char *name = xformat(IMPORTED_PREFIX "%s/%s", upstream->host, upstream->name);
    char *colon = strchr(name, ':');

    if (colon)
        *colon = '_';
    return repo_make("", name, out, err) ||
           fail(err, ERR_INVALID,
                "nothing can be imported as %s" FIX
                "use a name of at most %zu characters whose host is not an IPv6 address",
                repo_text(upstream).text, NAME_MAX_LENGTH - strlen(IMPORTED_PREFIX));
}

bool repo_is_imported(const struct repo *repo)
{
    return repo_is_local(repo) && text_after(repo->name, IMPORTED_PREFIX);
}

struct repo repo_shown(const struct repo *repo)
{
    const char *host = repo_is_imported(repo) ? repo->name + strlen(IMPORTED_PREFIX) : "";
    const char *slash = strchr(host, '/');
    struct repo out = { 0 };

    if (!slash)
        return *repo;
    text_copy(out.host, (size_t)(slash - host) + 1, host);
    TEXT_COPY(out.name, slash + 1);

    char *underscore = strrchr(out.host, '_');
    if (underscore && text_to_number(underscore + 1, &(uint64_t){ 0 }))
        *underscore = ':';
    return out;
}

struct repo_text repo_text(const struct repo *repo)
{
    struct repo shown = repo_shown(repo);
    struct repo_text out;

    stpcpy(stpcpy(stpcpy(out.text, shown.host), repo_is_local(&shown) ? "" : "/"), shown.name);
    return out;
}

struct image_text image_text(const struct repo *repo, const struct reference *reference)
{
    struct image_text out;
    char *end = stpcpy(out.text, repo_text(repo).text);

    if (*reference->tag)
        stpcpy(stpcpy(end, ":"), reference->tag);
    else
        stpcpy(stpcpy(end, "@"), digest_text(&reference->digest).text);
    return out;
}

bool repo_is_local(const struct repo *repo)
{
    return !repo->host[0];
}

bool repo_equal(const struct repo *a, const struct repo *b)
{
    return text_equal(a->host, b->host) && text_equal(a->name, b->name);
}

bool reference_parse(const char *text, struct reference *out, struct error *err)
{
    *out = (struct reference){ 0 };
    if (strchr(text, ':'))
        return digest_parse(text, &out->digest, err);
    return tag_check(text, err) && TEXT_COPY(out->tag, text);
}

struct digest_text reference_text(const struct reference *reference)
{
    struct digest_text out;

    if (reference->digest.algorithm)
        return digest_text(&reference->digest);
    TEXT_COPY(out.text, reference->tag);
    return out;
}

/* Cuts "@digest" off `image`, showing the whole corrected reference for a doubled algorithm. */
static bool split_digest(char *image, struct digest *out, struct error *err)
{
    char *at = strchr(image, '@');
    struct error ignored;
    struct digest meant;

    if (!at)
        return true;
    *at++ = '\0';
    if (digest_parse(at, out, err))
        return true;

    const char *last = text_after(at, "sha") ? strstr(at + 1, "sha") : NULL;
    if (last && digest_parse(last, &meant, &ignored))
        return fail(err, ERR_DIGEST,
                    "the digest has its algorithm twice (\"%.*s\")" FIX "write %s@%s",
                    (int)(strchr(last, ':') - at + 1), at, image, last);
    return false;
}

bool image_parse(const char *text, struct repo *repo, struct reference *reference,
                 struct error *err)
{
    AUTO(drop_str) char *image = xstrdup(text);
    const char *scheme_end = strstr(text, "://");

    *reference = (struct reference){ 0 };
    if (scheme_end)
        return fail(err, ERR_INVALID, "an image reference has no scheme" FIX "write %.400s",
                    scheme_end + 3);
    if (!split_digest(image, &reference->digest, err))
        return false;

    char *colon = strrchr(image, ':');
    if (colon && !strchr(colon, '/')) {
        *colon = '\0';
        if (!tag_check(colon + 1, err))
            return false;
        TEXT_COPY(reference->tag, colon + 1);
    } else if (!reference->digest.algorithm) {
        TEXT_COPY(reference->tag, "latest");
    }

    /* Docker's rule: the first part is a host only if it could not be a Hub account. */
    size_t first = strcspn(image, "/");
    if (!image[first] || (strcspn(image, ".:") > first && !text_after(image, "localhost/")))
        return repo_make(DOCKER_HUB, image, repo, err);
    image[first] = '\0';
    return repo_make(image, image + first + 1, repo, err);
}
