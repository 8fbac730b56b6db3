#include "registry/origin/upstream/challenge.h"

#include <stdlib.h>
#include <string.h>

#include "common/buf.h"
#include "common/text.h"

#define BLANKS " \t"

void challenge_drop(struct challenge *challenge)
{
    free(challenge->realm);
    free(challenge->service);
    free(challenge->scope);
    *challenge = (struct challenge){ 0 };
}

/* A quoted string or a bare word. NULL if it is empty, or its quote is never closed. */
static char *scan_value(const char **cursor)
{
    AUTO(buf_drop) struct buf value = { 0 };
    const char *at = *cursor;

    if (*at != '"') {
        *cursor += strcspn(at, "," BLANKS);
        return *cursor > at ? must(strndup(at, (size_t)(*cursor - at))) : NULL;
    }
    for (at++; *at && *at != '"'; at++) {
        if (*at == '\\' && at[1])
            at++;
        buf_add(&value, at, 1);
    }
    *cursor = *at ? at + 1 : at;
    return *at && value.length ? buf_take(&value) : NULL;
}

static char **parameter(struct challenge *challenge, const char *name)
{
    if (text_equal(name, "realm"))
        return &challenge->realm;
    if (text_equal(name, "service"))
        return &challenge->service;
    return text_equal(name, "scope") ? &challenge->scope : NULL;
}

static enum challenge_scheme scheme_named(const char *name)
{
    if (text_equal(name, "bearer"))
        return CHALLENGE_BEARER;
    return text_equal(name, "basic") ? CHALLENGE_BASIC : CHALLENGE_NONE;
}

/* Consumes `candidate`. */
static void consider(struct challenge *candidate, struct challenge *best)
{
    bool usable = candidate->scheme != CHALLENGE_BEARER || candidate->realm;

    if (usable && candidate->scheme > best->scheme) {
        challenge_drop(best);
        *best = *candidate;
        *candidate = (struct challenge){ 0 };
    }
    challenge_drop(candidate);
}

void challenge_parse(const char *header, struct challenge *best)
{
    struct challenge current = { 0 };

    /* Commas separate challenges and parameters. A word is a scheme unless "=" follows it. */
    for (const char *at = header; *(at += strspn(at, "," BLANKS));) {
        size_t length = strcspn(at, "=," BLANKS);
        AUTO(drop_str) char *word = must(strndup(at, length));

        text_lower(word);
        at += length + strspn(at + length, BLANKS);
        if (*at != '=') {
            consider(&current, best);
            current.scheme = scheme_named(word);
            continue;
        }
        at += 1 + strspn(at + 1, BLANKS);

        AUTO(drop_str) char *value = scan_value(&at);
        char **slot = parameter(&current, word);
        if (slot && !*slot)
            *slot = TAKE(value);
    }
    consider(&current, best);
}

/* Where a scope names the repository, as in "repository:NAME:pull", or with a prefix before it. */
static const char *find_name(const char *scope, const char *name)
{
    size_t length = strlen(name);

    for (const char *at = scope; at && *at && (at = strstr(at + 1, name));)
        if ((at[-1] == ':' || at[-1] == '/') && at[length] == ':')
            return at;
    return NULL;
}

void challenge_cover(struct challenge *challenge, const char *name)
{
    /* A scope of another form, such as public ECR's "aws", is left as it is. */
    if (challenge->scope &&
        (!strstr(challenge->scope, "repository:") || find_name(challenge->scope, name)))
        return;

    AUTO(drop_str) char *given = challenge->scope;
    challenge->scope =
        xformat("repository:%s:pull%s%s", name, given ? " " : "", given ? given : "");
}

struct challenge challenge_predict(const struct challenge *known, const char *known_name,
                                   const char *name)
{
    const char *at = find_name(known->scope, known_name);

    return (struct challenge){
        .scheme = known->scheme,
        .realm = xstrdup(known->realm),
        .service = xstrdup(known->service),
        .scope = at ? xformat("%.*s%s%s", (int)(at - known->scope), known->scope, name,
                              at + strlen(known_name))
                    : xstrdup(known->scope),
    };
}
