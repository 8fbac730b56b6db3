/* k3s and RKE2: registries.yaml, from which they write their containerd's config at each start. */
#include <stdlib.h>
#include <string.h>

#include "registry/config/tree.h"
#include "registry/node/hosts_file.h"
#include "registry/node/yaml_edit.h"

#define ANY_HOST "*"

static char *own_path(const struct runtime *runtime, const char *name)
{
    return xformat("/etc/rancher/%s/%s", runtime->name, name);
}

static const char *text_of(const struct node *node)
{
    return node && node->kind == NODE_TEXT ? node->text : NULL;
}

/* registries.yaml, or the file that `private-registry` names in the service's own config. */
static char *registries_file(const struct runtime *runtime, const char *root)
{
    AUTO(strings_drop) struct strings configs = { 0 };
    AUTO(drop_str) char *first = own_path(runtime, "config.yaml");
    AUTO(drop_str) char *folder = own_path(runtime, "config.yaml.d");
    char *file = own_path(runtime, "registries.yaml");

    strings_add(&configs, first);
    root_list(root, folder, "*.y*ml", &configs);
    for (size_t i = 0; i < configs.count; i++) {
        AUTO(drop_secret) char *text = root_text(root, configs.items[i]);
        AUTO(tree_drop) struct tree tree = { 0 };
        struct error ignored;

        if (!text || !tree_parse(&tree, configs.items[i], text, strlen(text), &ignored))
            continue;

        const char *named = text_of(node_get(tree.root, "private-registry"));
        if (named && *named == '/') {
            free(file);
            file = xstrdup(named);
        }
    }
    return file;
}

/* Whether k3s gives the host a hosts.toml of its own, which hides the one for "*" from it. It does
 * so for an entry under `configs` too. */
static bool has_own_file(const struct tree *tree, const char *host)
{
    const struct node *config = node_get(node_get(tree->root, "configs"), host);

    return node_get(node_get(tree->root, "mirrors"), host) || node_get(config, "auth") ||
           node_get(config, "tls");
}

static const struct node *tls_of(const struct tree *tree, const char *address)
{
    return node_get(node_get(node_get(tree->root, "configs"), address), "tls");
}

static bool lists(const struct node *list, const char *url)
{
    for (const struct node *item = list ? list->first : NULL; item; item = item->next)
        if (text_equal(text_of(item), url))
            return true;
    return false;
}

struct registries_edit {
    const struct mirror *mirror;
    struct tree theirs; /* the file without our lines */
    char *text;
    struct strings done; /* hosts */
};

static void edit_drop(struct registries_edit *edit)
{
    tree_drop(&edit->theirs);
    drop_secret(&edit->text);
    strings_drop(&edit->done);
}

static bool add(struct registries_edit *edit, const char *const *keys, const char *value,
                bool is_item, struct error *err)
{
    char *text = yaml_add(edit->text, keys, value, is_item, err);

    drop_secret(&edit->text);
    edit->text = text;
    return text;
}

static bool add_endpoint(struct registries_edit *edit, const char *host, struct error *err)
{
    const struct node *mirrors = node_get(edit->theirs.root, "mirrors");

    /* A new entry would hide the user's "*" from this host. */
    if (!has_own_file(&edit->theirs, host) && node_get(mirrors, ANY_HOST) &&
        !text_equal(host, edit->mirror->address))
        host = ANY_HOST;

    const struct node *entry = node_get(mirrors, host);
    if (strings_contain(&edit->done, host) || lists(node_get(entry, "endpoint"), edit->mirror->url))
        return true;
    strings_add(&edit->done, host);
    if (node_get(entry, "rewrite"))
        return fail(err, ERR_INVALID,
                    "the `rewrite` of \"%s\" would change the names that Stowage "
                    "is asked for too",
                    host);
    return add(edit, (const char *[]){ "mirrors", host, "endpoint", NULL }, edit->mirror->url, true,
               err);
}

/* "*" does not apply to a host with its own entry, so add those that match a pattern. */
static bool add_matching_hosts(struct registries_edit *edit, const char *section, struct error *err)
{
    const struct node *map = node_get(edit->theirs.root, section);

    for (const struct node *entry = map ? map->first : NULL; entry; entry = entry->next) {
        char host[NAME_MAX_LENGTH + 1];
        struct error ignored;

        if (entry->key && host_normalize(entry->key, host, &ignored) &&
            text_matches_any(&edit->mirror->patterns, host) && !add_endpoint(edit, host, err))
            return false;
    }
    return true;
}

static bool add_ca(struct registries_edit *edit, struct setup *setup, const char *address,
                   const char *ca_file, struct error *err)
{
    const char *theirs = text_of(node_get(tls_of(&edit->theirs, address), "ca_file"));

    if (theirs && !text_equal(theirs, ca_file))
        setup_note(setup, "registries.yaml names %s as the CA of %s, which is kept", theirs,
                   address);
    return !ca_file || theirs ||
           add(edit, (const char *[]){ "configs", address, "tls", "ca_file", NULL }, ca_file, false,
               err);
}

static char *merge(const struct mirror *mirror, struct setup *setup, const char *text,
                   const char *ca_file, struct error *err)
{
    AUTO(edit_drop) struct registries_edit edit = { .mirror = mirror, .text = yaml_strip(text) };

    if (!tree_parse(&edit.theirs, "registries.yaml", edit.text, strlen(edit.text), err) ||
        !add_endpoint(&edit, mirror->address, err) ||
        (mirror->patterns.count && !add_endpoint(&edit, ANY_HOST, err)) ||
        !add_matching_hosts(&edit, "mirrors", err) || !add_matching_hosts(&edit, "configs", err))
        return NULL;
    for (size_t i = mirror->hosts.count; i--;)
        if (!add_endpoint(&edit, mirror->hosts.items[i], err))
            return NULL;

    if (!add_ca(&edit, setup, mirror->address, mirror->ca ? ca_file : NULL, err))
        return NULL;
    for (size_t i = 0; mirror->alias_ca && i < mirror->aliases.count; i++)
        if (!add_ca(&edit, setup, mirror->aliases.items[i], ca_file, err))
            return NULL;
    return TAKE(edit.text);
}

static bool plan(const struct runtime *runtime, const struct mirror *mirror, struct setup *setup,
                 UNUSED struct error *err)
{
    AUTO(drop_str) char *ca_file = own_path(runtime, CA_FILE_NAME);
    AUTO(drop_str) char *file = registries_file(runtime, setup->root);
    struct error why;

    setup_put(setup, ca_file, mirror_shared_ca(mirror));

    struct file_change *change = setup_open(setup, file);
    if (!change)
        return true;
    change->needs_restart = true;
    change->lines = merge(mirror, setup, "", ca_file, &why);
    change_set(change, merge(mirror, setup, change->before ? change->before : "", ca_file, &why));
    if (!change->after)
        change_refuse(change, "%s", error_message(&why).text);
    return true;
}

static void undo(const struct runtime *runtime, struct setup *setup)
{
    AUTO(drop_str) char *ca_file = own_path(runtime, CA_FILE_NAME);
    AUTO(drop_str) char *file = registries_file(runtime, setup->root);
    AUTO(strings_drop) struct strings backups = { 0 };
    struct file_change *change = setup_open(setup, file);

    if (change && change->before) {
        change->needs_restart = true;
        change_read_backups(change, &backups);
        change_restore(change, yaml_undo(change->before,
                                         backups.count ? backups.items[backups.count - 1] : NULL));
    }
    undo_own_files(setup, ca_file);
}

/* Checks the files that the service last generated for its containerd. */
static enum running ask(const struct runtime *runtime, struct running_query query,
                        struct error *why)
{
    AUTO(drop_secret) char *config = root_text(query.root, runtime->start_file);
    AUTO(drop_str) char *folder = path_beside(runtime->start_file, "certs.d");

    if (!config)
        return RUNNING_UNKNOWN;

    /* Releases before 2024 wrote the mirrors into config.toml itself. */
    bool reads_folder = strstr(config, folder);
    for (size_t i = 0; i < query.hosts->count; i++) {
        const char *host = query.hosts->items[i];
        AUTO(drop_str) char *own = hosts_find_folder(query.root, folder, host);
        AUTO(drop_str)
        char *file = hosts_file_path(query.root, folder, own ? host : ANY_HOST_FOLDER);
        AUTO(drop_secret) char *text = reads_folder ? root_text(query.root, file) : xstrdup(config);

        if (text && strstr(text, query.url))
            continue;
        error_set(why, ERR_MISCONFIGURED,
                  "the running %s does not have the mirror for %s, so pulls bypass the cache; it "
                  "reads registries.yaml only when it starts, and a config template of yours can "
                  "leave the mirrors out",
                  runtime->name, host);
        return RUNNING_STALE;
    }
    return RUNNING_CURRENT;
}

static struct endpoint *inspect_address(struct inspection *inspection, const char *file,
                                        const struct tree *tree, const char *address)
{
    struct endpoint *endpoint = inspection_add(inspection, file, address);

    if (!endpoint)
        return NULL;

    const struct node *tls = tls_of(tree, endpoint->url.authority);
    const char *ca = text_of(node_get(tls, "ca_file"));
    endpoint->sends_ns = true;
    endpoint->skip_verify = text_equal(text_of(node_get(tls, "insecure_skip_verify")), "true");
    return !ca || inspection_trust(inspection, endpoint, ca) ? endpoint : NULL;
}

static bool inspect(const struct runtime *runtime, struct inspection *inspection)
{
    AUTO(drop_str) char *file = registries_file(runtime, inspection->root);
    AUTO(drop_str) char *misnamed = own_path(runtime, "registries.yml");
    AUTO(drop_secret) char *text = NULL;
    AUTO(tree_drop) struct tree tree = { 0 };
    const char *host = inspection->repo->host;
    struct error err;

    if (!root_has(inspection->root, file) && root_has(inspection->root, misnamed))
        return inspection_fail(inspection, "rename it to registries.yaml, and restart",
                               "%s is never read", misnamed);
    if (!inspection_read(inspection, file, &text))
        return false;
    if (!tree_parse(&tree, file, text, strlen(text), &err))
        return inspection_fail(inspection, "correct that line", "%s", error_message(&err).text);

    const struct node *entry =
        node_get(node_get(tree.root, "mirrors"), has_own_file(&tree, host) ? host : ANY_HOST);
    const struct node *list = node_get(entry, "endpoint");
    if (!list && node_get(entry, "endpoints"))
        return inspection_fail(inspection, "rename it to `endpoint`, and restart",
                               "%s has `endpoints`, which %s ignores", file, runtime->name);
    for (const struct node *item = list ? list->first : NULL; item; item = item->next) {
        struct endpoint *endpoint =
            inspect_address(inspection, file, &tree, text_of(item) ? item->text : "");

        if (!endpoint)
            return false;
        endpoint->is_ours = yaml_line_is_ours(text, item->line);
    }
    return !tls_of(&tree, host) || inspect_address(inspection, file, &tree, host);
}

const struct runtime k3s_runtime = {
    .name = "k3s",
    .restart = "systemctl try-restart 'k3s*.service'",
    .markers = { "/etc/rancher/k3s", "/var/lib/rancher/k3s" },
    .services = { "k3s", "k3s-agent" },
    .start_file = "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
    .plan = plan,
    .undo = undo,
    .inspect = inspect,
    .ask = ask,
};

const struct runtime rke2_runtime = {
    .name = "rke2",
    .restart = "systemctl try-restart 'rke2-*.service'",
    .markers = { "/etc/rancher/rke2", "/var/lib/rancher/rke2" },
    .services = { "rke2-server", "rke2-agent" },
    .start_file = "/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
    .plan = plan,
    .undo = undo,
    .inspect = inspect,
    .ask = ask,
};
