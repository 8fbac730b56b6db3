#include "registry/auth/oidc.h"

#include <string.h>

#include "common/clock.h"
#include "common/encoding.h"
#include "registry/auth/jwks.h"

/* How far the issuer's clock may be ahead of ours. */
#define MAX_CLOCK_LEAD MINUTE

#define MAX_SUBJECT_LENGTH 512
#define MAX_MATCHES 64

bool oidc_check_config(const struct config *config, struct error *err)
{
    for (size_t i = 0; i < config->auth.issuer_count; i++) {
        AUTO(drop_str) char *url = jwks_issuer_url(&config->auth.issuers[i], err);

        if (!url)
            return fail_context(err, "auth.oidc");
    }
    return true;
}

static bool claims_to_be_from(const struct jwt *jwt, const struct config_issuer *issuer)
{
    AUTO(drop_str) char *url = jwks_issuer_url(issuer, &(struct error){ 0 });

    return url && text_equal(url, json_member(jwt->claims, "iss"));
}

bool oidc_recognize(const struct config *config, const char *text, struct jwt *out)
{
    if (!config->auth.issuer_count || !jwt_parse(text, out))
        return false;
    for (size_t i = 0; i < config->auth.issuer_count; i++)
        if (claims_to_be_from(out, &config->auth.issuers[i]))
            return true;
    return false;
}

/* A claim that is a list stands for each of its items. */
static size_t item_count(const json_t *claim)
{
    return json_is_array(claim) ? json_array_size(claim) : 1;
}

static const json_t *item_at(const json_t *claim, size_t index)
{
    return json_is_array(claim) ? json_array_get(claim, index) : claim;
}

static bool check_audience(const struct jwt *jwt, const struct config_issuer *issuer,
                           struct error *err)
{
    const json_t *audience = json_object_get(jwt->claims, "aud");

    for (size_t i = 0; i < item_count(audience); i++)
        if (text_equal(json_string_value(item_at(audience, i)), issuer->audience))
            return true;
    return fail(err, ERR_UNAUTHORIZED,
                "the token is for another audience" FIX "ask for one with the audience %s",
                issuer->audience);
}

/* As clock_wall_ms(); 0 if the claim is missing. */
static int64_t time_claim(const struct jwt *jwt, const char *name)
{
    double seconds = json_number_value(json_object_get(jwt->claims, name));

    return (int64_t)MIN(MAX(seconds, 0), 1e12) * SECOND;
}

static bool check_times(const struct jwt *jwt, const struct config_issuer *issuer,
                        struct error *err)
{
    int64_t now = clock_wall_ms(), expires = time_claim(jwt, "exp");

    if (!expires)
        return fail(err, ERR_UNAUTHORIZED, "the token has no expiry" FIX "use one that expires");
    if (now >= expires + issuer->leeway)
        return fail(err, ERR_UNAUTHORIZED,
                    "the token expired %lld seconds ago" FIX
                    "log in again with a new one, or for long pushes raise the issuer's leeway",
                    (long long)((now - expires) / SECOND));
    return now + MAX_CLOCK_LEAD >= time_claim(jwt, "nbf") ||
           fail(err, ERR_UNAUTHORIZED, "the token is not valid yet" FIX "check the server's clock");
}

static bool value_matches(const json_t *value, const struct strings *patterns)
{
    if (json_is_string(value))
        return text_matches_any(patterns, json_string_value(value));
    if (!json_is_boolean(value) && !json_is_integer(value))
        return false;

    AUTO(drop_str) char *text = must(json_dumps(value, JSON_ENCODE_ANY));
    return text_matches_any(patterns, text);
}

static bool has_claim(const struct jwt *jwt, const struct config_claim *claim)
{
    const json_t *value = jwt->claims;

    for (size_t i = 0; i < claim->path.count; i++)
        value = json_object_get(value, claim->path.items[i]);
    for (size_t i = 0; i < item_count(value); i++)
        if (value_matches(item_at(value, i), &claim->patterns))
            return true;
    return false;
}

static bool has_claims(const struct jwt *jwt, const struct config_rule *rule)
{
    for (size_t i = 0; i < rule->claim_count; i++)
        if (!has_claim(jwt, &rule->claims[i]))
            return false;
    return true;
}

/* The match_id of each rule that the token meets, with a space after it; or NULL. */
static char *find_matches(const struct config_auth *auth, const struct config_issuer *issuer,
                          const struct jwt *jwt)
{
    struct buf matches = { 0 };
    size_t count = 0;

    for (size_t i = 0; i < auth->rule_count && count < MAX_MATCHES; i++) {
        const struct config_rule *rule = &auth->rules[i];

        if (text_equal(rule->issuer, issuer->name) && has_claims(jwt, rule) &&
            !(count && strstr(matches.data, rule->match_id))) {
            buf_printf(&matches, "%s ", rule->match_id);
            count++;
        }
    }
    return matches.data;
}

static bool accept_signed(const struct config *config, const struct config_issuer *issuer,
                          const struct jwt *jwt, struct claims *out, struct error *err)
{
    const char *subject = json_member(jwt->claims, "sub");

    if (!check_audience(jwt, issuer, err) || !check_times(jwt, issuer, err))
        return false;
    if (!subject || strlen(subject) > MAX_SUBJECT_LENGTH)
        return fail(err, ERR_UNAUTHORIZED, "the token needs a sub of at most %d bytes",
                    MAX_SUBJECT_LENGTH);
    out->matches = find_matches(&config->auth, issuer, jwt);
    if (!out->matches)
        return fail(err, ERR_UNAUTHORIZED,
                    "the token of %s:%s is valid, but its claims meet no rule" FIX
                    "add one to auth.rules",
                    issuer->name, subject);
    out->user = xformat("%s:%s", issuer->name, subject);
    out->login_expires = time_claim(jwt, "exp") + issuer->leeway;
    return true;
}

/* Several items may have one `iss`: with two audiences, or as two clusters with default names. */
bool oidc_log_in(struct key_cache *keys, const struct config *config, const struct jwt *jwt,
                 struct claims *out, struct error *err)
{
    struct error of_signed = { 0 };

    error_set(err, ERR_UNAUTHORIZED, "the token's issuer is not in auth.oidc");
    for (size_t i = 0; i < config->auth.issuer_count; i++) {
        const struct config_issuer *issuer = &config->auth.issuers[i];

        if (!claims_to_be_from(jwt, issuer))
            continue;

        json_auto_t *known = key_cache_get(keys, config->data_dir, issuer, jwt, err);
        if (known && jwt_verify(jwt, known, err) &&
            accept_signed(config, issuer, jwt, out, &of_signed))
            return true;
    }
    if (of_signed.kind)
        *err = of_signed;
    return false;
}

bool oidc_meets_rule(const struct claims *caller, const struct config_rule *rule)
{
    return rule->issuer && strstr(caller->matches, rule->match_id);
}

bool oidc_is_current(const struct config *config, const struct claims *caller)
{
    const struct config_auth *auth = &config->auth;

    for (const char *id = caller->matches; *id; id += MATCH_ID_LENGTH + 1) {
        size_t i = 0;

        while (i < auth->rule_count && strncmp(auth->rules[i].match_id, id, MATCH_ID_LENGTH) != 0)
            i++;
        if (i == auth->rule_count)
            return false;
    }
    return clock_wall_ms() < caller->login_expires;
}
