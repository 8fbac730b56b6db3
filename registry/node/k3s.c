/* k3s and RKE2: registries.yaml, from which they write their containerd's config at each start. */
#include <stdlib.h>
#include <string.h>

#include "registry/config/tree.h"
#include "registry/node/runtime.h"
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

struct edit {
    const struct mirror *mirror;
    struct tree theirs; /* the file without our lines */
    char *text;
    struct strings done; /* hosts */
};

static void edit_drop(struct edit *edit)
{
    tree_drop(&edit->theirs);
    drop_secret(&edit->text);
    strings_drop(&edit->done);
}

static bool add(struct edit *edit, const char *const *keys, const char *value, bool is_item,
                struct error *err)
{
    char *text = yaml_add(edit->text, keys, value, is_item, err);

    drop_secret(&edit->text);
    edit->text = text;
    return text;
}

static bool add_endpoint(struct edit *edit, const char *host, struct error *err)
{
    const struct node *mirrors = node_get(edit->theirs.root, "mirrors");

    /* A new entry would hide the user's "*" from this host. */
    if (!node_get(mirrors, host) && node_get(mirrors, ANY_HOST) &&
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

static char *merge(const struct mirror *mirror, struct setup *setup, const char *text,
                   const char *ca_file, struct error *err)
{
    AUTO(edit_drop) struct edit edit = { .mirror = mirror, .text = yaml_strip(text) };

    if (!tree_parse(&edit.theirs, "registries.yaml", edit.text, strlen(edit.text), err) ||
        !add_endpoint(&edit, mirror->address, err) ||
        (mirror->patterns.count && !add_endpoint(&edit, ANY_HOST, err)))
        return NULL;
    for (size_t i = mirror->hosts.count; i--;)
        if (!add_endpoint(&edit, mirror->hosts.items[i], err))
            return NULL;

    const char *their_ca = text_of(node_get(tls_of(&edit.theirs, mirror->address), "ca_file"));
    if (their_ca && !text_equal(their_ca, ca_file))
        setup_note(setup, "registries.yaml names %s as the CA of %s, which is kept", their_ca,
                   mirror->address);
    if (mirror->ca && !their_ca &&
        !add(&edit, (const char *[]){ "configs", mirror->address, "tls", "ca_file", NULL }, ca_file,
             false, err))
        return NULL;
    return TAKE(edit.text);
}

static bool plan(const struct runtime *runtime, const struct mirror *mirror, struct setup *setup,
                 UNUSED struct error *err)
{
    AUTO(drop_str) char *ca_file = own_path(runtime, CA_FILE_NAME);
    AUTO(drop_str) char *file = own_path(runtime, "registries.yaml");
    struct error why;

    setup_put(setup, ca_file, mirror->ca);

    struct change *change = setup_open(setup, file);
    if (!change)
        return true;
    change->needs_restart = true;
    change->lines = merge(mirror, setup, "", ca_file, &why);
    change_set(change, merge(mirror, setup, change->before ? change->before : "", ca_file, &why));
    if (!change->after)
        change_refuse(change, "%s", why.text);
    return true;
}

static struct endpoint *inspect_address(struct inspection *inspection, const char *file,
                                        const struct tree *tree, const char *address)
{
    struct endpoint *endpoint = inspection_add(inspection, file, address);

    if (!endpoint)
        return NULL;

    const struct node *tls = tls_of(tree, endpoint->url.authority);
    tls = tls ? tls : tls_of(tree, ANY_HOST);

    const char *ca = text_of(node_get(tls, "ca_file"));
    endpoint->sends_ns = true;
    endpoint->skip_verify = text_equal(text_of(node_get(tls, "insecure_skip_verify")), "true");
    return !ca || inspection_trust(inspection, endpoint, ca) ? endpoint : NULL;
}

static bool inspect(const struct runtime *runtime, struct inspection *inspection)
{
    AUTO(drop_str) char *file = own_path(runtime, "registries.yaml");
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
        return inspection_fail(inspection, "correct that line", "%s", err.text);

    const struct node *mirrors = node_get(tree.root, "mirrors"), *entry = node_get(mirrors, host);
    entry = entry ? entry : node_get(mirrors, ANY_HOST);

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
    .signs = { "/etc/rancher/k3s", "/var/lib/rancher/k3s" },
    .services = { "k3s", "k3s-agent" },
    .plan = plan,
    .inspect = inspect,
};

const struct runtime rke2_runtime = {
    .name = "rke2",
    .restart = "systemctl try-restart 'rke2-*.service'",
    .signs = { "/etc/rancher/rke2", "/var/lib/rancher/rke2" },
    .services = { "rke2-server", "rke2-agent" },
    .plan = plan,
    .inspect = inspect,
};
