/* dockerd: daemon.json, which can name a mirror for Docker Hub alone. */
#include <stdlib.h>
#include <string.h>

#include "common/encoding.h"
#include "registry/node/runtime.h"
#include "registry/upstream/address.h"

#define DAEMON_FILE "/etc/docker/daemon.json"
#define CERTS_FOLDER "/etc/docker/certs.d"
#define MIRRORS "registry-mirrors"
#define INSECURE "insecure-registries"

/* JSON has no comments and dockerd allows no unknown key, so our URL is noted beside the file. */
#define RECORD_FILE "/etc/docker/stowage-mirror"

static json_t *parse_settings(const char *text, struct error *err)
{
    static const char *const lists[] = { MIRRORS, INSECURE };
    json_error_t problem;

    if (!text || !text[strspn(text, " \t\r\n")])
        return must(json_object());

    json_auto_t *settings = json_decode(text, strlen(text), JSON_REJECT_DUPLICATES, &problem);
    if (!json_is_object(settings)) {
        /* jansson goes on to quote the text, which may be a proxy's password. */
        char *quoted = settings ? NULL : strstr(problem.text, " near ");

        if (quoted)
            *quoted = '\0';
        error_set(err, ERR_INVALID, "line %d: %s", settings ? 1 : problem.line,
                  settings ? "it is not a JSON object" : problem.text);
        return NULL;
    }
    for (size_t i = 0; i < LENGTH(lists); i++) {
        const json_t *list = json_object_get(settings, lists[i]);

        if (list && !json_is_array(list) && !json_is_null(list)) {
            error_set(err, ERR_INVALID, "\"%s\" is not a list", lists[i]);
            return NULL;
        }
    }
    return TAKE(settings);
}

static bool is_same(const char *item, const char *wanted)
{
    const char *rest = item && wanted ? text_after(item, wanted) : NULL;

    return text_equal(rest, "") || text_equal(rest, "/");
}

/* Takes `old` out of a list and puts `item` first. Either may be NULL. */
static void replace_item(json_t *settings, const char *key, const char *old, const char *item)
{
    json_t *list = json_object_get(settings, key);

    if (!json_is_array(list) && item)
        json_object_set_new(settings, key, list = json_array());
    for (size_t i = json_array_size(list); i--;) {
        const char *text = json_string_value(json_array_get(list, i));

        if (is_same(text, old) || is_same(text, item))
            json_array_remove(list, i);
    }
    if (item)
        json_array_insert_new(list, 0, json_string(item));
}

static void add_mirror(json_t *settings, const struct mirror *mirror, const char *old_url)
{
    replace_item(settings, MIRRORS, old_url, mirror->url);
    replace_item(settings, INSECURE, old_url ? text_after(old_url, "http://") : NULL,
                 mirror->secure ? NULL : mirror->address);
}

static char *settings_text(const json_t *settings)
{
    AUTO(drop_secret) char *text = must(json_dumps(settings, JSON_INDENT(2)));

    return xformat("%s\n", text);
}

static void plan_daemon_file(const struct mirror *mirror, const char *old_url,
                             struct change *change)
{
    struct error err;
    json_auto_t *ours = json_object(), *before = parse_settings(change->before, &err);
    json_auto_t *after = json_deep_copy(before);

    add_mirror(ours, mirror, NULL);
    change->lines = settings_text(ours);
    change->needs_restart = true;
    if (!before) {
        change_refuse(change, "%s", err.text);
        return;
    }
    add_mirror(after, mirror, old_url);
    if (!json_equal(before, after))
        change_set(change, settings_text(after));
}

static bool plan(UNUSED const struct runtime *runtime, const struct mirror *mirror,
                 struct setup *setup, struct error *err)
{
    AUTO(drop_str) char *old_url = NULL;
    AUTO(drop_str) char *record = xformat("%s\n", mirror->url);

    if (!text_equal(mirror->default_upstream, DOCKER_HUB))
        return fail(err, ERR_MISCONFIGURED,
                    "dockerd does not tell a mirror that it means Docker Hub; set "
                    "`default_upstream: docker.io` in the server's config, and run this again");
    if (!root_read(setup->root, RECORD_FILE, &old_url, err))
        return false;
    plan_certs_folder(mirror, setup, CERTS_FOLDER);

    struct change *change = setup_open(setup, DAEMON_FILE);
    if (change)
        plan_daemon_file(mirror, old_url ? text_trim(old_url) : NULL, change);
    setup_put(setup, RECORD_FILE, record);
    if (mirror->hosts.count + mirror->patterns.count > 1)
        setup_note(setup, "dockerd mirrors only Docker Hub; pull other images as %s/HOST/NAME",
                   mirror->address);
    return true;
}

static bool is_insecure(const json_t *settings, const struct url *url)
{
    struct address address;
    bool is_address = address_parse(url->host, &address);
    const json_t *item;
    size_t i;

    json_array_foreach (json_object_get(settings, INSECURE), i, item) {
        const char *text = json_is_string(item) ? json_string_value(item) : "";
        const char *scheme_end = strstr(text, "://");

        if (is_same(scheme_end ? scheme_end + 3 : text, url->authority) ||
            (is_address && address_in_network(&address, text)))
            return true;
    }
    return is_address ? address_is_loopback(&address) : text_equal(url->host, "localhost");
}

static struct endpoint *add_endpoint(struct inspection *inspection, const json_t *settings,
                                     const char *address)
{
    struct endpoint *endpoint = inspection_add(inspection, DAEMON_FILE, address);

    if (!endpoint || !inspection_trust_folder(inspection, endpoint, CERTS_FOLDER))
        return NULL;
    endpoint->skip_verify = is_insecure(settings, &endpoint->url);
    endpoint->may_use_http = endpoint->skip_verify && !strstr(address, "://");
    return endpoint;
}

static bool inspect(UNUSED const struct runtime *runtime, struct inspection *inspection)
{
    AUTO(drop_secret) char *text = NULL;
    AUTO(drop_str) char *record = NULL;
    struct error err;

    if (!inspection_read(inspection, DAEMON_FILE, &text) ||
        !inspection_read(inspection, RECORD_FILE, &record))
        return false;

    json_auto_t *settings = parse_settings(text, &err);
    const json_t *item;
    size_t i;

    if (!settings)
        return inspection_fail(inspection, "correct that file",
                               "dockerd cannot load " DAEMON_FILE ": %s", err.text);
    if (!text_equal(inspection->repo->host, DOCKER_HUB))
        return add_endpoint(inspection, settings, inspection->repo->host);
    json_array_foreach (json_object_get(settings, MIRRORS), i, item) {
        const char *url = json_is_string(item) ? json_string_value(item) : "";
        struct endpoint *endpoint = add_endpoint(inspection, settings, url);

        if (!endpoint)
            return false;
        endpoint->is_ours = is_same(url, text_trim(record));
    }
    return true;
}

const struct runtime docker_runtime = {
    .name = "docker",
    .restart = "systemctl reload docker",
    .signs = { "/etc/docker" },
    .services = { "docker" },
    .plan = plan,
    .inspect = inspect,
};
