/* dockerd: daemon.json, which can name a mirror for Docker Hub alone.
 *
 * With the containerd image store, the default from Docker 29, dockerd takes a mirror's CA only
 * from Docker Hub's own folder. A hosts.toml there trusts the CA for the mirror and for nothing
 * else. */
#include <string.h>

#include "common/encoding.h"
#include "registry/client/address.h"
#include "registry/node/daemon_socket.h"
#include "registry/node/hosts_file.h"

#define DAEMON_FILE "/etc/docker/daemon.json"
#define CERTS_FOLDER "/etc/docker/certs.d"
#define HUB_HOSTS_FILE CERTS_FOLDER "/" DOCKER_HUB "/hosts.toml"
#define SOCKET "/run/docker.sock"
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

static bool lists(const json_t *list, const char *wanted)
{
    const json_t *item;
    size_t i;

    json_array_foreach (list, i, item)
        if (is_same(json_string_value(item), wanted))
            return true;
    return false;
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

/* Takes `item`, which may be NULL, out of a list unless `original` has it there. A list that is
 * then empty is spelled as in `original`, or left out. */
static void remove_item(json_t *settings, const json_t *original, const char *key, const char *item)
{
    json_t *old = json_object_get(original, key);

    if (!lists(old, item))
        replace_item(settings, key, item, NULL);
    if (!json_object_get(settings, key) || json_array_size(json_object_get(settings, key)))
        return;
    if (old && !json_array_size(old))
        json_object_set(settings, key, old);
    else
        json_object_del(settings, key);
}

static void remove_mirror(json_t *settings, const json_t *original, const char *url)
{
    remove_item(settings, original, MIRRORS, url);
    remove_item(settings, original, INSECURE, text_after(url, "http://"));
}

static bool is_all_ours(const json_t *settings, const char *url)
{
    json_auto_t *rest = json_deep_copy(settings);

    remove_mirror(rest, NULL, url);
    return json_object_size(settings) && !json_object_size(rest);
}

/* dockerd does not start if a setting is given both in daemon.json and as a flag. */
static bool check_flags(const char *root, const json_t *settings, struct error *err)
{
    static const char *const flags[][2] = { { MIRRORS, "--registry-mirror" },
                                            { INSECURE, "--insecure-registry" } };

    for (size_t i = 0; i < LENGTH(flags); i++) {
        AUTO(drop_str)
        char *file = json_object_get(settings, flags[i][0])
                         ? runtime_flag_file(&docker_runtime, root, flags[i][1])
                         : NULL;

        if (file)
            return fail(err, ERR_MISCONFIGURED,
                        "%s passes %s, and dockerd does not start with \"%s\" in daemon.json too",
                        file, flags[i][1], flags[i][0]);
    }
    return true;
}

static void plan_daemon_file(const struct mirror *mirror, const char *root, const char *old_url,
                             struct file_change *change)
{
    struct error err;
    json_auto_t *ours = json_object(), *before = parse_settings(change->before, &err);
    json_auto_t *after = json_deep_copy(before);

    add_mirror(ours, mirror, NULL);
    change->lines = settings_text(ours);
    change->needs_restart = true;
    if (!before) {
        change_refuse(change, "%s", error_message(&err).text);
        return;
    }
    add_mirror(after, mirror, old_url);
    if (!check_flags(root, after, &err))
        change_refuse(change, "%s; move the flag's values into daemon.json",
                      error_message(&err).text);
    change->is_ours = old_url && is_all_ours(before, old_url);
    if (!json_equal(before, after))
        change_set(change, settings_text(after));
}

/* Once hosts.toml lists a mirror, the containerd store ignores those in daemon.json. So they are
 * repeated there, with the trust that they had. */
static char *other_mirrors(const struct mirror *mirror, const char *root, const json_t *settings)
{
    AUTO(drop_str) char *certificates = hosts_loose_certificates(root, HUB_HOSTS_FILE);
    AUTO(strings_drop) struct strings seen = { 0 };
    struct buf lines = { 0 };
    const json_t *item;
    size_t i;

    json_array_foreach (json_object_get(settings, MIRRORS), i, item) {
        const char *text = json_string_value(item);
        AUTO(url_drop) struct url url = { 0 };
        struct error ignored;

        if (!text || is_same(text, mirror->url) || !url_parse(NULL, text, &url, &ignored) ||
            strings_contain(&seen, url.text))
            continue;
        strings_add(&seen, url.text);
        buf_add_str(&lines, "[host.");
        quote_encode(&lines, url.text);
        buf_printf(&lines, "]\ncapabilities = [\"pull\", \"resolve\"]\n%s%s", certificates,
                   url.secure && is_insecure(settings, &url) ? "skip_verify = true\n" : "");
    }
    return buf_take(&lines);
}

static void plan_hosts_file(const struct mirror *mirror, struct setup *setup, const char *daemon)
{
    struct error ignored;
    json_auto_t *settings = parse_settings(daemon, &ignored);
    AUTO(drop_str) char *others = other_mirrors(mirror, setup->root, settings);
    AUTO(drop_str) char *ca_path = xformat("../%s/" CA_FILE_NAME, mirror->address);

    hosts_plan(mirror, setup,
               (struct hosts_entry){ HUB_HOSTS_FILE, ca_path, .more_hosts = others });
}

static bool plan(UNUSED const struct runtime *runtime, const struct mirror *mirror,
                 struct setup *setup, struct error *err)
{
    AUTO(drop_str) char *old_url = NULL;
    AUTO(drop_str) char *record = xformat("%s\n", mirror->url);

    if (!text_equal(mirror->default_upstream, DOCKER_HUB))
        return fail(err, ERR_MISCONFIGURED,
                    "dockerd does not tell a mirror that it means Docker Hub" FIX
                    "set `default_upstream: docker.io` in the server's config, and run this again");
    if (!root_read(setup->root, RECORD_FILE, &old_url, err))
        return false;
    plan_certs_folder(mirror, setup, CERTS_FOLDER);

    struct file_change *change = setup_open(setup, DAEMON_FILE);
    if (change)
        plan_daemon_file(mirror, setup->root, old_url ? text_trim(old_url) : NULL, change);
    plan_hosts_file(mirror, setup, change ? change->after : NULL);

    /* A mirror that the user listed is not recorded as ours, so an undo keeps it. */
    if (old_url || !change || change_is_needed(change))
        setup_put(setup, RECORD_FILE, record);
    if (mirror->hosts.count + mirror->patterns.count > 1)
        setup_note(setup, "dockerd mirrors only Docker Hub; pull other images as %s/HOST/NAME",
                   mirror->address);
    return true;
}

static void undo_daemon_file(struct file_change *change, const char *url)
{
    AUTO(strings_drop) struct strings backups = { 0 };
    struct error err;
    json_auto_t *before = parse_settings(change->before, &err), *after = json_deep_copy(before);

    change->needs_restart = true;
    if (!before) {
        change_refuse(change, "%s", error_message(&err).text);
        return;
    }
    change_read_backups(change, &backups);

    const char *first = backups.count ? backups.items[backups.count - 1] : NULL;
    json_auto_t *original = parse_settings(first, &err);
    remove_mirror(after, original, url);

    /* We reformatted the file, so prefer a backup that has the same settings. */
    for (size_t i = 0; i < backups.count; i++) {
        json_auto_t *earlier = parse_settings(backups.items[i], &err);

        if (json_equal(earlier, after)) {
            change_restore(change, xstrdup(backups.items[i]));
            return;
        }
    }
    change_restore(change, json_equal(before, after) ? xstrdup(change->before)
                           : json_object_size(after) ? settings_text(after)
                                                     : NULL);
}

static void undo(UNUSED const struct runtime *runtime, struct setup *setup)
{
    AUTO(drop_str) char *url = root_text(setup->root, RECORD_FILE);
    struct file_change *change = url ? setup_open(setup, DAEMON_FILE) : NULL;

    if (change && change->before)
        undo_daemon_file(change, text_trim(url));
    hosts_plan_removal(setup, HUB_HOSTS_FILE);
    undo_own_files(setup, RECORD_FILE);
    undo_own_files(setup, CERTS_FOLDER "/*/" CA_FILE_NAME);
}

/* What `docker info` shows, for the caller to json_decref; NULL, with the `state` that explains it.
 */
static json_t *fetch_info(const char *root, enum running *state, struct error *why)
{
    AUTO(buf_drop) struct buf reply = { 0 };

    *state = root_has(root, SOCKET)
                 ? daemon_call((struct daemon_request){ root, SOCKET, "/info" }, &reply, why)
                 : RUNNING_UNKNOWN;
    return *state == RUNNING_CURRENT ? json_decode(reply.data, reply.length, 0, NULL) : NULL;
}

static bool has_containerd_store(const json_t *info)
{
    const json_t *pair;
    size_t i;

    json_array_foreach (json_object_get(info, "DriverStatus"), i, pair)
        if (lists(pair, "io.containerd.snapshotter.v1"))
            return true;
    return false;
}

static enum running ask(UNUSED const struct runtime *runtime, struct running_query query,
                        struct error *why)
{
    enum running state;
    json_auto_t *info = fetch_info(query.root, &state, why);

    if (state != RUNNING_CURRENT || !strings_contain(query.hosts, DOCKER_HUB) ||
        (has_containerd_store(info) && hosts_has_mirrors(query.root, HUB_HOSTS_FILE)) ||
        lists(json_object_get(json_object_get(info, "RegistryConfig"), "Mirrors"), query.url))
        return state;
    error_set(why, ERR_MISCONFIGURED,
              "the running dockerd has not read the mirror in " DAEMON_FILE
              ", so pulls bypass the cache");
    return RUNNING_STALE;
}

static bool uses_containerd_store(const char *root, const json_t *settings)
{
    enum running state;
    struct error ignored;
    json_auto_t *info = fetch_info(root, &state, &ignored);

    return info ? has_containerd_store(info)
                : json_is_true(json_object_get(json_object_get(settings, "features"),
                                               "containerd-snapshotter"));
}

static struct endpoint *add_endpoint(struct inspection *inspection, const json_t *settings,
                                     const char *address, const char *certs_host)
{
    struct endpoint *endpoint = inspection_add(inspection, DAEMON_FILE, address);
    AUTO(drop_str)
    char *folder =
        endpoint ? xformat(CERTS_FOLDER "/%s", certs_host ?: endpoint->url.authority) : NULL;

    if (!endpoint || !inspection_trust_all(inspection, endpoint, folder))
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
                               "dockerd cannot load " DAEMON_FILE ": %s", error_message(&err).text);
    if (!check_flags(inspection->root, settings, &err))
        return inspection_fail(inspection, "move the flag's values into daemon.json", "%s",
                               error_message(&err).text);

    const char *host = inspection->repo->host;
    bool reads_hosts_files = uses_containerd_store(inspection->root, settings);
    AUTO(drop_str) char *hosts_file = hosts_file_path(inspection->root, CERTS_FOLDER, host);

    if (reads_hosts_files && hosts_has_mirrors(inspection->root, hosts_file))
        return hosts_inspect(inspection, hosts_file);
    if (!text_equal(host, DOCKER_HUB))
        return add_endpoint(inspection, settings, host, NULL);
    json_array_foreach (json_object_get(settings, MIRRORS), i, item) {
        const char *url = json_is_string(item) ? json_string_value(item) : "";
        struct endpoint *endpoint =
            add_endpoint(inspection, settings, url, reads_hosts_files ? host : NULL);

        if (!endpoint)
            return false;
        endpoint->is_ours = is_same(url, text_trim(record));
    }
    return true;
}

const struct runtime docker_runtime = {
    .name = "docker",
    .restart = "systemctl reload docker",
    .markers = { "/etc/docker" },
    .services = { "docker" },
    .start_file = SOCKET,
    .plan = plan,
    .undo = undo,
    .inspect = inspect,
    .ask = ask,
};
