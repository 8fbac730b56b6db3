#include "registry/origin/upstream/reply.h"

#include <ctype.h>
#include <curl/curl.h>
#include <string.h>

#include "common/clock.h"
#include "common/encoding.h"

#define WORD_MAX_LENGTH 80 /* a digest fits; most tokens do not */

static bool skip(const char **cursor, char expected)
{
    if (**cursor != expected)
        return false;
    ++*cursor;
    return true;
}

bool reply_content_range(const char *header, struct content_range *out)
{
    const char *at = header ? text_after_nocase(header, "bytes ") : NULL;
    uint64_t first, last, total = SIZE_UNKNOWN;

    if (!at || !text_scan_number(&at, &first) || !skip(&at, '-') || !text_scan_number(&at, &last) ||
        !skip(&at, '/') || !(text_equal(at, "*") || text_to_number(at, &total)))
        return false;
    if (first > last || last >= total)
        return false;
    *out = (struct content_range){ first, last - first + 1, total };
    return true;
}

int64_t reply_retry_after(const char *header, int64_t now_wall_ms, int64_t longest)
{
    uint64_t seconds;

    if (!header)
        return -1;
    if (text_to_number(header, &seconds))
        return seconds > (uint64_t)(longest / SECOND) ? longest : (int64_t)seconds * SECOND;

    int64_t date = curl_getdate(header, NULL);
    if (date < 0)
        return -1;
    if (date > (now_wall_ms + longest) / SECOND)
        return longest;
    return MAX(date * SECOND - now_wall_ms, 0);
}

int64_t reply_rate_limit(const char *header)
{
    uint64_t count;

    return header && text_scan_number(&header, &count) ? (int64_t)count : -1;
}

bool reply_quota_is_spent(const char *header)
{
    const char *window = header ? text_after(header, "0;w=") : NULL;
    uint64_t seconds;

    return window && text_scan_number(&window, &seconds) && seconds > MINUTE / SECOND;
}

static char *query_without_ns(char *target)
{
    AUTO(buf_drop) struct buf query = { 0 };

    for (const char *at = target; *at; at++)
        if (!isgraph((unsigned char)*at) || *at == '"' || *at == '<')
            return NULL;
    target[strcspn(target, "#")] = '\0';
    strsep(&target, "?");
    while (target) {
        const char *pair = strsep(&target, "&");

        if (*pair && !text_after(pair, "ns="))
            buf_printf(&query, "%s%s", query.length ? "&" : "", pair);
    }
    return query.length ? buf_take(&query) : NULL;
}

char *reply_next_query(const char *header)
{
    AUTO(drop_str) char *copy = xstrdup(header);
    char *rest = copy;

    strsep(&rest, "<");
    while (rest) {
        char *target = strsep(&rest, ">");
        const char *parameters = strsep(&rest, "<");

        if (parameters &&
            (strcasestr(parameters, "rel=\"next\"") || strcasestr(parameters, "rel=next")))
            return query_without_ns(target);
    }
    return NULL;
}

static const char *json_message(const json_t *root)
{
    static const char *const keys[] = { "message", "details", "error_description", "error",
                                        "code" };
    const json_t *first = json_array_get(json_object_get(root, "errors"), 0);

    for (size_t i = 0; i < LENGTH(keys); i++) {
        const char *text = json_member(first ? first : root, keys[i]);

        if (text && *text)
            return text;
    }
    return "";
}

static char *extract_message(const char *body)
{
    json_auto_t *root = json_decode(body, strlen(body), 0, NULL);
    const char *code = strstr(body, "<Code>");

    if (root)
        return xstrdup(json_message(root));
    /* The rest of an object store's XML repeats the signed request. */
    if (code)
        return must(strndup(code + strlen("<Code>"), strcspn(code + strlen("<Code>"), "<")));
    return must(strndup(body, strpbrk(body, "<{") ? 0 : strcspn(body, "\r\n")));
}

static bool may_be_secret(const char *word)
{
    return strlen(word) > WORD_MAX_LENGTH || strchr(word, '=') || text_matches("*[?]?*", word) ||
           text_matches("*://*@*", word);
}

struct reply_message reply_message(const char *body, const struct strings *secrets)
{
    AUTO(drop_str) char *message = extract_message(body);
    AUTO(buf_drop) struct buf line = { 0 };
    struct reply_message out = { "" };

    for (size_t i = 0; secrets && i < secrets->count; i++)
        if (*secrets->items[i] && strstr(message, secrets->items[i]))
            return out;
    for (char *at = message; *at; at++)
        if (!isgraph((unsigned char)*at))
            *at = ' ';
    for (char *rest = message; rest && line.length < sizeof out.text;) {
        const char *word = strsep(&rest, " ");

        if (*word)
            buf_printf(&line, "%s%s", line.length ? " " : "", may_be_secret(word) ? "..." : word);
    }
    TEXT_COPY(out.text, line.length ? line.data : "");
    return out;
}
