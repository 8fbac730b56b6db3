/* Tokens and the encodings under them: only what was sealed opens, and it opens unchanged. */
#include "registry/auth/token.h"

#include "common/encoding.h"
#include "tests/fuzz/fuzz.h"

static void check_encodings(const char *input, size_t length)
{
    AUTO(buf_drop) struct buf base64 = { 0 }, bytes = { 0 }, percent = { 0 }, quoted = { 0 };

    base64_encode(&base64, input, length);
    assert(base64_decode(&bytes, base64.data) && bytes.length == length);
    assert(memcmp(bytes.data, input, length) == 0);

    percent_encode(&percent, input);
    assert(is_plain(percent.data, "/?&=#") && percent_decode(percent.data));
    assert(text_equal(percent.data, input));

    quote_encode(&quoted, input);
    json_auto_t *string = json_loads(quoted.data, JSON_DECODE_ANY, NULL);
    assert(json_string_length(string) == strlen(input) && !strpbrk(quoted.data, "\r\n"));
}

void fuzz(char *input, size_t length)
{
    static const struct seal_key key = { { 1 } }, other_key = { { 2 } };
    AUTO(claims_drop) struct claims opened = { 0 };

    assert(!token_open(&key, input, &opened));
    if (!*input)
        return;
    check_encodings(input, length);

    char *user = next_line(&input);
    struct claims claims = { .expires = (int64_t)length,
                             .version = ~length,
                             .user = *user ? user : NULL,
                             .login = *input ? input : NULL,
                             .scopes = *user ? user : NULL };
    AUTO(drop_str) char *token = token_seal(&key, &claims);

    assert(!token_open(&other_key, token, &opened) && token_open(&key, token, &opened));
    assert(opened.expires == claims.expires && opened.version == claims.version);
    assert(text_equal(opened.user, claims.user) && text_equal(opened.login, claims.login));
    assert(text_equal(opened.scopes, claims.scopes));

    /* The last characters hold padding bits. */
    char *changed = token + length * 7 % (strlen(token) - 4);
    *changed = *changed == 'A' ? 'B' : 'A';
    assert(!token_open(&key, token, &opened));
}
