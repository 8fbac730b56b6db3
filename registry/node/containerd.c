/* containerd: a hosts.toml for each upstream, in the folder that config_path names. */
#include <stdlib.h>
#include <string.h>

#include "common/encoding.h"
#include "registry/node/block.h"
#include "registry/node/containerd_config.h"

#define ANY_HOST "_default"

/* Relative, so that `ctr --hosts-dir` finds it wherever the folder is mounted. */
#define CA_VALUE "\"../" CA_FILE_NAME "\""

/* containerd reads the first folder that exists, with or without a hosts.toml. NULL for none. */
static char *find_host_folder(const char *root, const char *folder, const char *host)
{
    const char *colon = strrchr(host, ':');
    AUTO(drop_str) char *plain = xformat("%s/%s", folder, host);
    AUTO(drop_str)
    char *portable =
        colon ? xformat("%s/%.*s_%s_", folder, (int)(colon - host), host, colon + 1) : NULL;

    if (portable && root_has(root, portable))
        return TAKE(portable);
    return root_has(root, plain) ? TAKE(plain) : NULL;
}

static char *hosts_file(const char *root, const char *folder, const char *host)
{
    AUTO(drop_str) char *found = find_host_folder(root, folder, host);

    return found ? xformat("%s/hosts.toml", found) : xformat("%s/%s/hosts.toml", folder, host);
}

/* The URL of a [host."URL"] header; NULL for any other entry. */
static const char *host_url(const struct toml_entry *entry)
{
    const char *url = entry->kind == TOML_TABLE ? text_after(entry->path, "host" DOT) : NULL;

    return url && !strstr(url, DOT) ? url : NULL;
}

/* Without a hosts.toml, containerd takes certificates from the folder as dockerd does. With one it
 * stops, so they have to be named. */
static char *loose_certificates(const char *root, const char *file)
{
    AUTO(drop_str) char *folder = path_beside(file, ".");
    AUTO(strings_drop) struct strings cas = { 0 };
    AUTO(strings_drop) struct strings clients = { 0 };
    struct buf lines = { 0 };

    root_list(root, folder, "*.crt", &cas);
    for (size_t i = 0; i < cas.count; i++) {
        buf_add_str(&lines, i ? ", " : "ca = [");
        quote_encode(&lines, strrchr(cas.items[i], '/') + 1);
    }
    buf_add_str(&lines, cas.count ? "]\n" : "");
    root_list(root, folder, "*.cert", &clients);
    for (size_t i = 0; i < clients.count; i++) {
        const char *cert = clients.items[i];
        AUTO(drop_str) char *key = must(xstrdup(cert));

        text_copy(key + strlen(key) - strlen("cert"), sizeof "key", "key");
        buf_add_str(&lines, i ? ", [" : "client = [[");
        quote_encode(&lines, strrchr(cert, '/') + 1);
        buf_add_str(&lines, ", ");
        quote_encode(&lines, strrchr(root_has(root, key) ? key : cert, '/') + 1);
        buf_add_str(&lines, "]");
    }
    buf_add_str(&lines, clients.count ? "]\n" : "");
    return buf_take(&lines);
}

/* Always with a [host] table: containerd 1.6 ignores a file that has none. Never with the
 * capability "referrers", for which containerd before 2.2 drops the file. */
static char *host_lines(const struct mirror *mirror, bool is_own, bool is_alone)
{
    const char *ca = mirror->ca ? "ca = " CA_VALUE "\n" : "";
    struct buf lines = { 0 };

    /* Or else a missing image would be reported as the fallback's certificate error. */
    if (is_own && is_alone)
        buf_printf(&lines, "server = \"%s\"\n%s", mirror->url, ca);
    buf_printf(&lines, "[host.\"%s\"]\ncapabilities = [\"pull\", \"resolve\"%s]\n%s", mirror->url,
               is_own ? ", \"push\"" : "", ca);
    return buf_take(&lines);
}

/* The user's own table for this address may hold a login, so it stays, and only gains the CA. */
static void adopt_table(const struct mirror *mirror, const struct toml *toml,
                        const struct toml_entry *table, struct setup *setup, struct change *change)
{
    bool lacks_ca = mirror->ca && !toml_member(toml, table, "ca");

    change_set(change,
               lacks_ca ? toml_set(toml, table->path, "ca", CA_VALUE) : xstrdup(toml->text));
    if (!change->after)
        change_refuse(change, "its `ca` for %s is a table", mirror->url);
    setup_note(setup, "%s has its own table for %s, which is kept", change->path, mirror->url);
}

static void plan_host(const struct mirror *mirror, struct setup *setup, const char *folder,
                      const char *host)
{
    AUTO(drop_str) char *file = hosts_file(setup->root, folder, host);
    AUTO(drop_str) char *table = xformat("host" DOT "%s", mirror->url);
    AUTO(toml_drop) struct toml toml = { 0 };
    struct change *change = setup_open(setup, file);
    struct error ignored;

    if (!change)
        return;

    bool is_read = change_read_toml(change, &toml);
    if (!change->before) {
        AUTO(drop_str) char *lines = loose_certificates(setup->root, file);

        toml_parse(lines, &toml, &ignored);
    }
    change->lines = host_lines(mirror, text_equal(host, mirror->address), is_read && !toml.count);
    if (!is_read)
        return;

    const struct toml_entry *theirs = toml_find(&toml, table);
    if (theirs && theirs->kind == TOML_TABLE)
        adopt_table(mirror, &toml, theirs, setup, change);
    else if (toml_can_open(&toml, table) && !toml_below(&toml, table))
        change_set(change, block_insert(toml.text, toml_table_end(&toml, NULL), change->lines));
    else
        change_refuse(change, "its `host` table is written inline or with dotted keys");
}

/* Takes our lines out of the files for upstreams, or for an address, that Stowage no longer has. */
static void plan_removals(struct setup *setup, const char *folder)
{
    AUTO(strings_drop) struct strings hosts = { 0 };

    root_list(setup->root, folder, "*", &hosts);
    for (size_t i = 0; i < hosts.count; i++) {
        AUTO(drop_str) char *file = xformat("%s/hosts.toml", hosts.items[i]);
        AUTO(drop_secret) char *text = NULL;
        struct error ignored;

        if (!root_read(setup->root, file, &text, &ignored) || !text)
            continue;

        AUTO(drop_secret) char *theirs = block_strip(text, &ignored);
        struct change *change =
            theirs && !text_equal(theirs, text) ? setup_open(setup, file) : NULL;
        if (change)
            change_set(change, *theirs ? TAKE(theirs) : NULL);
    }
}

static bool has_own_default(const char *root, const char *folder)
{
    AUTO(drop_str) char *file = hosts_file(root, folder, ANY_HOST);
    AUTO(drop_secret) char *text = NULL;
    struct error ignored;

    return root_read(root, file, &text, &ignored) && text && !block_is_all(text);
}

static bool plan(UNUSED const struct runtime *runtime, const struct mirror *mirror,
                 struct setup *setup, UNUSED struct error *err)
{
    AUTO(containerd_config_drop) struct containerd_config config = { 0 };
    struct error problem;
    bool is_read = containerd_config_read(setup->root, &config, &problem);
    AUTO(drop_str) char *folder = containerd_config_folder(setup->root, &config);
    AUTO(drop_str) char *ca_file = xformat("%s/" CA_FILE_NAME, folder);
    bool share_default = has_own_default(setup->root, folder);

    setup_put(setup, ca_file, mirror->ca);
    plan_host(mirror, setup, folder, mirror->address);
    for (size_t i = 0; i < mirror->hosts.count; i++) {
        const char *host = mirror->hosts.items[i];
        AUTO(drop_str) char *existing = find_host_folder(setup->root, folder, host);

        /* A new folder would hide the user's _default from this host. */
        plan_host(mirror, setup, folder, existing || !share_default ? host : ANY_HOST);
    }
    if (mirror->patterns.count) {
        plan_host(mirror, setup, folder, ANY_HOST);
        setup_note(setup,
                   "Patterns such as %s go through " ANY_HOST ", which needs containerd "
                   "1.6.17; Stowage is asked for other hosts too, and declines at once",
                   mirror->patterns.items[0]);
    }
    plan_removals(setup, folder);
    containerd_config_plan(&config, is_read ? NULL : &problem, setup);
    return true;
}

static bool check_capabilities(struct inspection *inspection, const char *file,
                               const struct toml_entry *list)
{
    for (size_t i = 0; list && i < list->values.count; i++) {
        char *name = list->values.items[i];

        text_lower(name);
        if (!text_equal(name, "pull") && !text_equal(name, "resolve") && !text_equal(name, "push"))
            return inspection_fail(inspection, "remove it from `capabilities`",
                                   "%s:%u has the capability \"%s\", for which containerd%s drops "
                                   "the whole file",
                                   file, list->line, name,
                                   text_equal(name, "referrers") ? " before 2.2" : "");
    }
    return true;
}

/* `header` is NULL for the file's `server`. */
static bool inspect_host(struct inspection *inspection, const char *file, const struct toml *toml,
                         const struct toml_entry *header, const char *url)
{
    const struct toml_entry *can = toml_member(toml, header, "capabilities");
    const struct toml_entry *ca = toml_member(toml, header, "ca");
    bool is_limited = can && can->values.count;

    if (!check_capabilities(inspection, file, can))
        return false;
    if (is_limited && !strings_contain(&can->values, "pull"))
        return true;

    struct endpoint *endpoint = inspection_add(inspection, file, url);
    if (!endpoint)
        return false;
    endpoint->is_ours = header && block_covers(toml->text, header->end);
    endpoint->sends_ns = true;
    endpoint->skip_verify = toml_is_true(toml_member(toml, header, "skip_verify"));
    endpoint->digests_only = is_limited && !strings_contain(&can->values, "resolve");
    if (toml_is_true(toml_member(toml, header, "override_path")) &&
        text_equal(url_target(&endpoint->url), "/"))
        return inspection_fail(inspection, "remove `override_path`",
                               "%s has `override_path` for %s, so containerd leaves out /v2", file,
                               endpoint->url.authority);
    for (size_t i = 0; ca && i < ca->values.count; i++) {
        AUTO(drop_str) char *path = path_beside(file, ca->values.items[i]);

        if (!inspection_trust(inspection, endpoint, path))
            return false;
    }
    return true;
}

static bool inspect_hosts_file(struct inspection *inspection, const char *file)
{
    AUTO(toml_drop) struct toml toml = { 0 };

    if (!inspection_read_toml(inspection, file, &toml))
        return false;
    if (!toml_find(&toml, "host") && !toml_below(&toml, "host"))
        return inspection_fail(inspection, NULL,
                               "%s has no [host] table, so containerd 1.6 ignores it and asks %s "
                               "in HTTPS",
                               file, inspection->repo->host);
    TOML_EACH (entry, &toml)
        if (host_url(entry) && !inspect_host(inspection, file, &toml, entry, host_url(entry)))
            return false;

    const char *server = toml_text(toml_member(&toml, NULL, "server"));
    return !server || !*server || inspect_host(inspection, file, &toml, NULL, server);
}

/* The hosts.toml that containerd would try in `folders`, whether or not it exists; or NULL. */
static char *applicable_file(const struct inspection *inspection, const char *folders)
{
    AUTO(drop_str) char *copy = xstrdup(folders);

    for (char *rest = copy, *folder; (folder = strsep(&rest, ":"));) {
        AUTO(drop_str)
        char *own = find_host_folder(inspection->root, folder, inspection->repo->host);
        AUTO(drop_str) char *any = find_host_folder(inspection->root, folder, ANY_HOST);

        if (own || any)
            return xformat("%s/hosts.toml", own ? own : any);
    }
    return NULL;
}

static bool inspect_bare_folder(struct inspection *inspection, const char *file)
{
    AUTO(drop_str) char *folder = path_beside(file, ".");
    AUTO(drop_str) char *parent = path_beside(file, "..");
    AUTO(strings_drop) struct strings strays = { 0 };

    root_list(inspection->root, folder, "*.toml", &strays);
    if (strays.count)
        return inspection_fail(inspection, "rename it to hosts.toml", "%s is never read",
                               strays.items[0]);

    struct endpoint *endpoint = inspection_add(inspection, folder, inspection->repo->host);
    return endpoint && inspection_trust_folder(inspection, endpoint, parent);
}

static bool inspect_old_mirrors(struct inspection *inspection,
                                const struct containerd_config *config)
{
    AUTO(toml_drop) struct toml toml = { 0 };
    const char *hosts[] = { inspection->repo->host, "*" };

    if (!inspection_read_toml(inspection, config->mirrors_file, &toml))
        return false;
    for (size_t i = 0; i < LENGTH(hosts) && !inspection->count; i++) {
        AUTO(drop_str)
        char *path = xformat("%s" DOT "mirrors" DOT "%s" DOT "endpoint", config->table, hosts[i]);
        const struct toml_entry *urls = toml_find(&toml, path);

        for (size_t j = 0; urls && j < urls->values.count; j++) {
            struct endpoint *endpoint =
                inspection_add(inspection, config->mirrors_file, urls->values.items[j]);
            if (!endpoint)
                return false;

            AUTO(drop_str)
            char *tls = xformat("%s" DOT "configs" DOT "%s" DOT "tls", config->table,
                                endpoint->url.authority);
            const struct toml_entry *table = toml_find(&toml, tls);
            const char *ca = table ? toml_text(toml_member(&toml, table, "ca_file")) : NULL;

            endpoint->sends_ns = true;
            endpoint->skip_verify =
                table && toml_is_true(toml_member(&toml, table, "insecure_skip_verify"));
            if (ca && *ca && !inspection_trust(inspection, endpoint, ca))
                return false;
        }
    }
    return true;
}

static bool inspect(UNUSED const struct runtime *runtime, struct inspection *inspection)
{
    AUTO(containerd_config_drop) struct containerd_config config = { 0 };
    struct error err;

    if (!containerd_config_read(inspection->root, &config, &err))
        return inspection_fail(inspection, "correct that file", "containerd cannot load %s: %s",
                               config.file, err.text);
    if (!containerd_config_check(&config, inspection))
        return false;

    AUTO(drop_str) char *file = config.setting ? applicable_file(inspection, config.setting) : NULL;
    AUTO(drop_str) char *usual = applicable_file(inspection, DEFAULT_HOSTS_FOLDER);
    if (file)
        return root_has(inspection->root, file) ? inspect_hosts_file(inspection, file)
                                                : inspect_bare_folder(inspection, file);
    if (usual && root_has(inspection->root, usual))
        return config.setting
                   ? inspection_fail(inspection, NULL, "%s is never read: config_path in %s is %s",
                                     usual, config.setting_file, config.setting)
                   : inspection_fail(inspection, NULL,
                                     "%s is never read: %s sets no config_path, which has no "
                                     "default before containerd 2.2",
                                     usual, config.file);
    return !config.mirrors_file || inspect_old_mirrors(inspection, &config);
}

const struct runtime containerd_runtime = {
    .name = "containerd",
    .restart = "systemctl restart containerd",
    .signs = { "/etc/containerd", "/var/lib/containerd" },
    .services = { "containerd" },
    .plan = plan,
    .inspect = inspect,
};
