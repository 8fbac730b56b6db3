/* What upstreams say: challenges, Link, Retry-After, rate limits and error bodies. */
#include "registry/origin/upstream/reply.h"

#include "registry/origin/upstream/challenge.h"
#include "tests/fuzz/fuzz.h"

static void add_parameter(struct buf *header, const char *name, const char *value)
{
    if (!value)
        return;
    assert(*value);
    buf_printf(header, " %s=\"", name);
    for (; *value; value++)
        buf_printf(header, "\\%c", *value);
    buf_add_str(header, "\",");
}

static void check_challenge(const char *text)
{
    AUTO(challenge_drop) struct challenge found = { 0 }, again = { 0 }, predicted = { 0 };
    AUTO(buf_drop) struct buf spelled = { 0 };

    challenge_parse(text, &found);
    if (found.scheme != CHALLENGE_BEARER)
        return;
    buf_add_str(&spelled, "Basic realm=x, Bearer");
    add_parameter(&spelled, "scope", found.scope);
    add_parameter(&spelled, "service", found.service);
    add_parameter(&spelled, "realm", found.realm);
    challenge_parse(spelled.data, &again);
    assert(found.realm && again.scheme == CHALLENGE_BEARER && text_equal(found.realm, again.realm));
    assert(text_equal(found.service, again.service) && text_equal(found.scope, again.scope));

    challenge_cover(&found, "a/b");
    predicted = challenge_predict(&found, "a/b", "other");
    assert(found.scope && (!strstr(found.scope, "repository:") ||
                           (strstr(found.scope, "a/b:") && strstr(predicted.scope, "other:"))));
}

void fuzz(char *input, UNUSED size_t length)
{
    AUTO(strings_drop) struct strings secrets = { 0 };
    AUTO(drop_str) char *query = reply_next_query(input);
    int64_t pause = reply_retry_after(input, 1700000000000, 60000);

    check_challenge(input);
    assert(!query || is_plain(query, "#"));
    assert(pause >= -1 && pause <= 60000 && reply_rate_limit(input) >= -1);

    strings_add(&secrets, "hunter2");
    struct reply_message message = reply_message(input, &secrets);
    assert(!strstr(message.text, "hunter2"));
    for (const char *at = message.text; *at; at++)
        assert((unsigned char)*at >= ' ' && *at != 0x7f);
}
