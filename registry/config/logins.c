#include "registry/config/logins.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/buf.h"
#include "common/encoding.h"
#include "common/oci/digest.h"
#include "registry/client/url.h"
#include "registry/config/values.h"

#define MAX_ISSUERS 64
#define MAX_ISSUER_NAME_LENGTH 63

static char *parse_issuer_name(const char *text, struct error *err)
{
    if (strlen(text) <= MAX_ISSUER_NAME_LENGTH &&
        !text[strspn(text, "abcdefghijklmnopqrstuvwxyz0123456789-_.")])
        return xstrdup(text);
    error_set(err, ERR_INVALID,
              "\"%s\" is not a name for an issuer" FIX
              "write up to %d lowercase letters, digits and -_., like github",
              value_shown(text).text, MAX_ISSUER_NAME_LENGTH);
    return NULL;
}

/* The text is kept as it was written, because a token's `iss` must equal it. */
static char *parse_https_url(const char *text, struct error *err)
{
    AUTO(url_drop) struct url url = { 0 };

    if (!strchr(text, '@') && url_parse(NULL, text, &url, err) && url.secure)
        return xstrdup(text);
    error_set(err, ERR_INVALID,
              "it must be an https URL without a login" FIX "write it like https://gitlab.com");
    return NULL;
}

static char *parse_issuer(const char *text, struct error *err)
{
    return text_equal(text, OWN_CLUSTER) ? xstrdup(text) : parse_https_url(text, err);
}

static char *parse_any_text(const char *text, UNUSED struct error *err)
{
    return xstrdup(text);
}

static bool finish_issuer(struct config_reader *reader, const struct node *node, void *target)
{
    const struct config_issuer *issuer = target;

    if (!issuer->name || !issuer->issuer)
        return fail_at(reader->err, node,
                       "an item of oidc needs a name and an issuer" FIX
                       "write it like {name: gitlab, issuer: https://gitlab.com, audience: ...}");
    if (!issuer->audience)
        return fail_at(reader->err, node,
                       "%s has no audience, so tokens for any other service would log in" FIX
                       "set it to this registry's host name, and ask for tokens with that audience",
                       issuer->name);
    if (issuer->jwks_url && issuer->jwks_file)
        return fail_at(reader->err, node_get(node, "jwks_file"),
                       "jwks_file cannot be used with jwks_url" FIX "keep one of the two");
    return true;
}

static bool read_patterns(struct config_reader *reader, struct node *node, struct strings *out)
{
    bool is_list = node->kind == NODE_LIST;
    struct node *item = is_list ? node->first : node;

    do {
        if (!item || item->kind != NODE_TEXT || !*text_trim(item->text))
            return fail_at(reader->err, node,
                           "the claim %s has no value" FIX "give it a pattern, or a list of them",
                           value_shown(node->key).text);

        const char *pattern = text_trim(item->text);
        bool truth;

        /* YAML has other words for true and false than a token does. */
        strings_add(out, pattern);
        if (strlen(pattern) > 1 && value_bool(pattern, &truth, &(struct error){ 0 }))
            strings_add(out, truth ? "true" : "false");
    } while (is_list && (item = item->next));
    return true;
}

/* The tree bounds the depth. */
static bool read_claims(struct config_reader *reader, /* NOLINT(misc-no-recursion) */
                        struct node *map, const struct strings *path, struct config_rule *rule)
{
    for (struct node *member = map->first; member; member = member->next) {
        AUTO(strings_drop) struct strings longer = { 0 };

        for (size_t i = 0; i < path->count; i++)
            strings_add(&longer, path->items[i]);
        strings_add(&longer, member->key);
        if (member->kind == NODE_MAP && member->first) {
            if (!read_claims(reader, member, &longer, rule))
                return false;
            continue;
        }
        rule->claims = xresize(rule->claims, rule->claim_count + 1, sizeof *rule->claims);

        struct config_claim *claim = &rule->claims[rule->claim_count++];
        *claim = (struct config_claim){ longer };
        longer = (struct strings){ 0 };
        if (!read_patterns(reader, member, &claim->patterns))
            return false;
    }
    return true;
}

bool logins_read_claims(struct config_reader *reader, struct node *node, struct config_rule *rule)
{
    if (node->kind != NODE_MAP)
        return fail_at(reader->err, node,
                       "claims takes keys" FIX "write it like {repository: acme/app}");
    return read_claims(reader, node, &(struct strings){ 0 }, rule);
}

void logins_release_claims(struct config_rule *rule)
{
    for (size_t i = 0; i < rule->claim_count; i++) {
        strings_drop(&rule->claims[i].path);
        strings_drop(&rule->claims[i].patterns);
    }
    drop_mem(&rule->claims);
}

static bool finish_rule(struct config_reader *reader, const struct node *node, void *target)
{
    const struct config_rule *rule = target;

    if (rule->claim_count && !rule->issuer)
        return fail_at(reader->err, node,
                       "the rule has claims but no issuer" FIX "add the name of an item of oidc");
    if (rule->issuer && !rule->claim_count)
        return fail_at(reader->err, node,
                       "the rule has an issuer but no claims" FIX
                       "say whose tokens it is for, like claims: {sub: ...}");
    if (!rule->users.count && !rule->certificates.count && !rule->issuer)
        return fail_at(reader->err, node,
                       "the rule has no users" FIX
                       "list them, or \"*\" for all; or give it certificates, or an issuer");
    if (rule->allow == 0)
        return fail_at(reader->err, node, "the rule allows nothing" FIX "add, say, allow: [pull]");
    return true;
}

/* Whether each pattern spells out the account that owns the job, as "acme/app-?" and
 * "repo:acme/app:*" do. A stranger's job can have our user as its actor, and can call our workflow,
 * so those claims do not count. */
static bool names_an_owner(const struct config_claim *claim)
{
    static const char owner_claims[] =
        "|sub|repository|repository_id|repository_owner|repository_owner_id|workflow_ref|"
        "enterprise|enterprise_id|namespace_id|namespace_path|project_id|project_path|";
    AUTO(drop_str) char *name = xformat("|%s|", claim->path.items[0]);

    for (size_t i = 0; i < claim->patterns.count; i++)
        if (strcspn(claim->patterns.items[i], "*?[") < strcspn(claim->patterns.items[i], "/"))
            return false;
    return strstr(owner_claims, name);
}

/* Anyone can open an account with these issuers, and get a token for any audience and branch. */
static bool is_open_to_strangers(const struct config_issuer *issuer, const struct config_rule *rule)
{
    for (size_t i = 0; i < rule->claim_count; i++)
        if (names_an_owner(&rule->claims[i]))
            return false;
    return text_equal(issuer->issuer, "https://token.actions.githubusercontent.com") ||
           text_equal(issuer->issuer, "https://gitlab.com");
}

static void add_texts(struct buf *out, const struct strings *list)
{
    for (size_t i = 0; i < list->count; i++)
        quote_encode(out, list->items[i]);
    buf_add_str(out, "\n");
}

static void set_match_id(const struct config_issuer *issuer, struct config_rule *rule)
{
    AUTO(buf_drop) struct buf text = { 0 };

    buf_printf(&text, "%s\n%s\n%s\n", issuer->name, issuer->issuer, issuer->audience);
    for (size_t i = 0; i < rule->claim_count; i++) {
        add_texts(&text, &rule->claims[i].path);
        add_texts(&text, &rule->claims[i].patterns);
    }

    struct digest digest = digest_of(DIGEST_SHA256, text.data, text.length);
    hex_encode(rule->match_id, digest.bytes, MATCH_ID_LENGTH / 2);
}

static const struct config_issuer *find_issuer(const struct config_auth *auth, const char *name)
{
    for (size_t i = 0; i < auth->issuer_count; i++)
        if (text_equal(auth->issuers[i].name, name))
            return &auth->issuers[i];
    return NULL;
}

static bool link_rule(struct config_reader *reader, const struct node *node,
                      struct config_rule *rule)
{
    const struct config_issuer *issuer = find_issuer(&reader->config->auth, rule->issuer);

    if (rule->certificates.count && !config_has_certificate_logins(reader->config))
        return fail_at(reader->err, node,
                       "the rule has certificates, but they are not logins" FIX
                       "set tls.client_cas, with a client_auth of optional or required");
    if (!rule->issuer)
        return true;
    if (!issuer)
        return fail_at(reader->err, node, "no item of oidc has the name %s" FIX "add one",
                       rule->issuer);
    if (is_open_to_strangers(issuer, rule))
        return fail_at(reader->err, node,
                       "anyone with an account at %s could meet these claims" FIX
                       "add one that spells out your organization, like repository: \"acme/*\" or "
                       "project_path: \"acme/*\"",
                       issuer->issuer);
    set_match_id(issuer, rule);
    return true;
}

static bool check_issuer(struct config_reader *reader, const struct node *node,
                         const struct config_issuer *issuer)
{
    const struct config_auth *auth = &reader->config->auth;

    if (find_issuer(auth, issuer->name) != issuer)
        return fail_at(reader->err, node, "two issuers have the name %s" FIX "rename one",
                       issuer->name);
    for (size_t i = 0; i < auth->rule_count; i++)
        if (text_equal(auth->rules[i].issuer, issuer->name))
            return true;
    return fail_at(reader->err, node,
                   "no rule is for the issuer %s, so its tokens could do nothing" FIX
                   "add to auth.rules, say, {issuer: %s, claims: {sub: ...}, allow: [pull]}",
                   issuer->name, issuer->name);
}

/* A template that lost its value must not open the server without a word. */
static void warn_if_empty(struct config_reader *reader, const struct node *section, const char *key)
{
    AUTO(drop_str)
    char *warning = xformat("%s is empty, so anyone may pull; fill it in, or remove the key", key);

    if (node_get(section, key))
        reader_warn(reader, node_get(section, key), warning);
}

static bool check_without_logins(struct config_reader *reader, const struct node *node)
{
    const struct config_auth *auth = &reader->config->auth;

    if (auth->anonymous == ANONYMOUS_NONE)
        return fail_at(reader->err, node_get(node, "anonymous"),
                       "anonymous: none would lock everyone out" FIX
                       "add htpasswd, oidc or tls.client_cas, or use pull");
    if (auth->rule_count)
        return fail_at(reader->err, node_get(node, "rules"),
                       "rules needs htpasswd, oidc or tls.client_cas" FIX
                       "add one, or remove rules");
    warn_if_empty(reader, node, "htpasswd");
    warn_if_empty(reader, node, "oidc");
    warn_if_empty(reader, node_get(reader->tree->root, "tls"), "client_cas");
    return true;
}

/* `tls` has been read already. */
static bool finish_auth(struct config_reader *reader, const struct node *node, void *target)
{
    struct config_auth *auth = target;
    size_t i = 0;

    if (!config_has_logins(reader->config))
        return check_without_logins(reader, node);
    if (reader->config->tls.client_auth == CLIENT_AUTH_WITH_PASSWORD && !auth->htpasswd &&
        !auth->issuer_count)
        return fail_at(reader->err, node_get(node_get(reader->tree->root, "tls"), "client_auth"),
                       "client_auth: with_password needs auth.htpasswd or auth.oidc" FIX
                       "add one, or use required");
    if (auth->anonymous == ANONYMOUS_DEFAULT)
        auth->anonymous = ANONYMOUS_NONE;
    for (const struct node *item = auth->rule_count ? node_get(node, "rules")->first : NULL; item;
         item = item->next)
        if (!link_rule(reader, item, &auth->rules[i++]))
            return false;
    for (i = 0; i < auth->issuer_count; i++)
        if (!check_issuer(reader, node_get(node, "oidc"), &auth->issuers[i]))
            return false;
    return true;
}

static const struct choice anonymous_rights[] = {
    { "none", ANONYMOUS_NONE },
    { "pull", ANONYMOUS_PULL },
    { "push", ANONYMOUS_PUSH },
    { 0 },
};

static const struct choice rights[] = {
    { "pull", RIGHT_PULL },     { "push", RIGHT_PUSH },   { "delete", RIGHT_DELETE },
    { "import", RIGHT_IMPORT }, { "admin", RIGHT_ADMIN }, { 0 },
};

static const struct setting issuer_settings[] = {
    { KEY(config_issuer, name, TEXT), .parse = parse_issuer_name },
    { KEY(config_issuer, issuer, TEXT), .parse = parse_issuer, .known_as = "|url|iss|" },
    { KEY(config_issuer, audience, TEXT), .parse = parse_any_text,
      .known_as = "|aud|audiences|client_id|" },
    { KEY(config_issuer, jwks_url, TEXT), .parse = parse_https_url, .known_as = "|jwks_uri|" },
    { KEY(config_issuer, jwks_file, PATH) },
    { KEY(config_issuer, ca_file, PATH), .known_as = "|ca|" },
    { KEY(config_issuer, proxy, TEXT), .parse = value_proxy },
    { KEY(config_issuer, keys_ttl, DURATION), "10m", "100ms", "24h" },
    { KEY(config_issuer, leeway, DURATION), "1m", "0s", "24h" },
    { 0 },
};

static const struct setting rule_settings[] = {
    { KEY(config_rule, users, LIST), .parse = value_user },
    { KEY(config_rule, certificates, LIST), .parse = parse_any_text },
    { KEY(config_rule, issuer, TEXT), .parse = parse_issuer_name },
    { "claims", SETTING_CLAIMS },
    { KEY(config_rule, repositories, LIST), "*", .parse = value_repositories, .needs_items = true },
    { KEY(config_rule, allow, CHOICES), .choices = rights, .known_as = "|actions|" },
    { 0 },
};

static const struct section issuer_section = { "in an item of auth.oidc", issuer_settings,
                                               finish_issuer };
static const struct section rule_section = { "in an item of auth.rules", rule_settings,
                                             finish_rule };

static const struct setting auth_settings[] = {
    { KEY(config_auth, htpasswd, PATH) },
    { "oidc", ITEMS(config_auth, issuers, issuer_count, MAX_ISSUERS), .section = &issuer_section },
    { KEY(config_auth, anonymous, CHOICE), .choices = anonymous_rights },
    { KEY(config_auth, token_key_file, PATH) },
    { KEY(config_auth, token_ttl, DURATION), "1h", "1s", "24h" },
    { "rules", ITEMS(config_auth, rules, rule_count, CONFIG_MAX_RULES), .section = &rule_section },
    { 0 },
};

const struct section schema_auth = { "under auth", auth_settings, finish_auth };
