#include "registry/origin/upstream/credentials.h"

#include <stdlib.h>
#include <string.h>

#include "common/encoding.h"
#include "common/file.h"
#include "registry/client/program.h"

#define PASSWORD_MAX_SIZE (64 * KIB)
#define DOCKER_CONFIG_MAX_SIZE MIB
#define HELPER_MAX_OUTPUT (64 * KIB)
#define HELPER_TIMEOUT (10 * SECOND)
#define HELPER_ANSWER_LIFETIME (5 * MINUTE)

#define DOCKER_HUB_KEY "https://index.docker.io/v1/"
/* The user names by which Docker's helpers and Azure mark a secret as a refresh token. */
#define REFRESH_USER "<token>"
#define AZURE_REFRESH_USER "00000000-0000-0000-0000-000000000000"

struct credentials {
    const struct config_upstream *config;
    char *host;

    pthread_mutex_t lock;
    pthread_cond_t helper_finished;
    bool helper_running;
    struct login answer;
    int64_t answered_at;  /* clock_us(); 0 for never */
    struct error failure; /* of the helper's last run; its kind is 0 if it answered */
};

static struct login login_make(const char *username, const char *secret)
{
    if (!secret)
        return (struct login){ 0 };
    return (struct login){
        .username = xstrdup(username ? username : ""),
        .secret = xstrdup(secret),
        .is_refresh_token =
            text_equal(username, REFRESH_USER) || text_equal(username, AZURE_REFRESH_USER),
    };
}

bool login_parse(const char *pair, struct login *out)
{
    const char *colon = strchr(pair, ':');

    if (!colon)
        return false;

    AUTO(drop_str) char *username = must(strndup(pair, (size_t)(colon - pair)));
    *out = login_make(username, colon + 1);
    return true;
}

void login_drop(struct login *login)
{
    drop_str(&login->username);
    drop_secret(&login->secret);
}

struct credentials *credentials_new(const struct config_upstream *config, const char *host)
{
    struct credentials *self = xalloc(sizeof *self);

    self->config = config;
    self->host = xstrdup(host);
    return self;
}

void credentials_drop(struct credentials **credentials)
{
    AUTO(drop_mem) struct credentials *self = TAKE(*credentials);

    if (!self)
        return;
    login_drop(&self->answer);
    free(self->host);
}

/* The file's text, for the caller to wipe and free, or NULL. */
static char *read_secret(const char *setting, const char *path, size_t limit, struct error *err)
{
    AUTO(buf_drop) struct buf text = { 0 };

    if (file_read_text(path, limit, &text, err))
        return buf_take(&text);
    error_wrap(err, ERR_MISCONFIGURED, "cannot read `%s`: %s", setting, err->cause);
    return NULL;
}

static bool from_password_file(const struct config_upstream *config, struct login *out,
                               struct error *err)
{
    AUTO(drop_secret)
    char *text = read_secret("password_file", config->password_file, PASSWORD_MAX_SIZE, err);

    if (!text)
        return false;
    /* Trim only the end, because a Google service account's key has many lines. */
    for (size_t n = strlen(text); n > 0 && strchr("\r\n", text[n - 1]); n--)
        text[n - 1] = '\0';
    *out = login_make(config->username, text);
    return true;
}

/* Nothing that the helper printed is quoted in an error: any of it could be the secret. */
static bool run_helper(const char *helper, const char *host, struct deadline deadline,
                       struct login *out, struct error *err)
{
    bool complete = strchr(helper, '/') || text_after(helper, "docker-credential-");
    AUTO(drop_str) char *program = xformat("%s%s", complete ? "" : "docker-credential-", helper);
    AUTO(drop_str)
    char *input = xformat("%s\n", text_equal(host, DOCKER_HUB) ? DOCKER_HUB_KEY : host);
    struct buf output = { 0 };
    int status = 0;
    bool ran = program_run((const char *[]){ program, "get", NULL }, input, HELPER_MAX_OUTPUT,
                           deadline_within(deadline, HELPER_TIMEOUT), &output, &status, err);
    AUTO(drop_secret) char *text = buf_take(&output);

    if (!ran)
        return fail_context(err, "credential helper");
    if (status != 0 && text_after(text, "credentials not found"))
        return true;
    if (status != 0)
        return fail(err, ERR_UPSTREAM,
                    "the credential helper exited with status %d" FIX
                    "to see why, run: echo %s | %s get",
                    status, text_trim(input), program);

    json_auto_t *answer = json_decode(text, strlen(text), 0, NULL);
    const char *secret = json_member(answer, "Secret");
    if (!secret)
        return fail(err, ERR_UPSTREAM,
                    "the credential helper %s did not print JSON with a Username and a Secret",
                    program);
    *out = login_make(json_member(answer, "Username"), *secret ? secret : NULL);
    return true;
}

static bool from_helper(struct credentials *self, const char *helper, int64_t not_before,
                        struct deadline deadline, struct login *out, struct error *err)
{
    LOCKED(&self->lock);
    for (bool waited = false;
         self->answered_at <= MAX(not_before, clock_us() - HELPER_ANSWER_LIFETIME * 1000);
         waited = true) {
        struct login answer = { 0 };

        if (self->helper_running) {
            if (!deadline_wait(deadline, &self->helper_finished, &self->lock,
                               "the credential helper", err))
                return false;
            continue;
        }
        /* Otherwise a thousand waiting requests would run a broken helper a thousand times. */
        if (waited && self->failure.kind && self->failure.kind != ERR_BUSY) {
            *err = self->failure;
            return false;
        }
        self->helper_running = true;
        pthread_mutex_unlock(&self->lock);
        bool answered = run_helper(helper, self->host, deadline, &answer, err);
        pthread_mutex_lock(&self->lock);
        self->helper_running = false;
        pthread_cond_broadcast(&self->helper_finished);
        self->failure = answered ? (struct error){ 0 } : *err;
        if (!answered)
            return false;
        login_drop(&self->answer);
        self->answer = answer;
        self->answered_at = clock_us();
    }
    *out = login_make(self->answer.username, self->answer.secret);
    return true;
}

/* Returns 0 if the key does not match. A longer path ranks higher, then an exact host. */
static size_t key_fit(const char *key, const char *host, const char *name)
{
    const char *scheme_end = strstr(key, "://");
    AUTO(drop_str) char *key_host = xstrdup(scheme_end ? scheme_end + 3 : key);
    char *path = key_host + strcspn(key_host, "/");
    char normal[NAME_MAX_LENGTH + 1];
    struct error ignored;

    if (*path)
        *path++ = '\0';
    if (text_ends_with(path, "/"))
        path[strlen(path) - 1] = '\0';
    if (text_equal(path, "v1") || text_equal(path, "v2"))
        *path = '\0';

    const char *below = text_after(name, path);
    if (*path && (!below || (*below && *below != '/')))
        return 0;
    if (host_normalize(key_host, normal, &ignored))
        return text_equal(normal, host) ? 2 * strlen(path) + 2 : 0;
    return text_matches(key_host, host) ? 2 * strlen(path) + 1 : 0;
}

json_t *credentials_match(json_t *entries, const char *host, const char *name)
{
    json_t *entry, *best = NULL;
    const char *key;
    size_t best_fit = 0;

    json_object_foreach (entries, key, entry) {
        size_t fit = key_fit(key, host, name);

        if (fit > best_fit) {
            best = entry;
            best_fit = fit;
        }
    }
    return best;
}

/* If the file has no entry for the host at `url`, it may have one for the upstream's name. */
static json_t *find_entry(const struct credentials *self, json_t *entries, const char *name)
{
    const char *prefix = self->config->prefix;
    AUTO(drop_str) char *prefixed = prefix ? xformat("%s/%s", prefix, name) : NULL;
    json_t *entry = credentials_match(entries, self->host, prefix ? prefixed : name);

    if (entry || self->config->is_pattern)
        return entry;
    return credentials_match(entries, self->config->name, name);
}

static bool from_auths_entry(const json_t *entry, struct login *out, struct error *err)
{
    const char *token = json_member(entry, "identitytoken"), *auth = json_member(entry, "auth");
    struct buf decoded = { 0 };

    if (token && *token) {
        *out = login_make(REFRESH_USER, token);
        return true;
    }
    if (!auth || !*auth) {
        *out = login_make(json_member(entry, "username"), json_member(entry, "password"));
        return true;
    }

    bool is_base64 = base64_decode(&decoded, auth);
    AUTO(drop_secret) char *pair = buf_take(&decoded);
    if (!is_base64 || !login_parse(pair, out))
        return fail(err, ERR_MISCONFIGURED,
                    "the \"auth\" in `docker_config` is not the base64 of user:password");
    return true;
}

static bool from_docker_config(struct credentials *self, const char *name, int64_t not_before,
                               struct deadline deadline, struct login *out, struct error *err)
{
    const char *path = self->config->docker_config;
    AUTO(drop_secret) char *text = read_secret("docker_config", path, DOCKER_CONFIG_MAX_SIZE, err);
    json_error_t problem;

    if (!text)
        return false;

    json_auto_t *root = json_decode(text, strlen(text), 0, &problem);
    if (!root) /* jansson's own message would quote the file */
        return fail(err, ERR_MISCONFIGURED, "%s:%d: `docker_config` is not valid JSON", path,
                    problem.line);

    json_t *auths = json_object_get(root, "auths"); /* a .dockercfg has its entries at the top */
    const char *helper =
        json_string_value(find_entry(self, json_object_get(root, "credHelpers"), name));

    if (!helper && !from_auths_entry(find_entry(self, auths ? auths : root, name), out, err))
        return false;
    if (!helper && !out->secret)
        helper = json_member(root, "credsStore");
    if (!helper || !*helper)
        return true;
    if (strchr(helper, '/'))
        return fail(err, ERR_MISCONFIGURED, "%s: a helper's name cannot be a path", path);
    return from_helper(self, helper, not_before, deadline, out, err);
}

struct digest_text credentials_version(const struct credentials *credentials)
{
    const struct config_upstream *config = credentials->config;
    const char *path = config->docker_config ? config->docker_config : config->password_file;
    struct error ignored;
    AUTO(drop_secret)
    char *text = path ? read_secret("", path, DOCKER_CONFIG_MAX_SIZE, &ignored) : NULL;
    const char *parts[] = { credentials->host, config->username, config->password,
                            config->credential_helper, text };

    return digest_of_texts("", 0, parts, LENGTH(parts));
}

bool credentials_get(struct credentials *credentials, const char *name, int64_t not_before,
                     struct deadline deadline, struct login *out, struct error *err)
{
    const struct config_upstream *config = credentials->config;

    if (config->credential_helper)
        return from_helper(credentials, config->credential_helper, not_before, deadline, out, err);
    if (config->docker_config)
        return from_docker_config(credentials, name, not_before, deadline, out, err);
    if (config->password_file)
        return from_password_file(config, out, err);
    *out = login_make(config->username, config->password);
    return true;
}
