#include "registry/config/client_cas.h"

#include <stdlib.h>
#include <string.h>

#define CAS "REGISTRY_HTTP_TLS_CLIENTCAS"
#define MODE "REGISTRY_HTTP_TLS_CLIENTAUTH"

static const char *variable(const char *name)
{
    const char *value = getenv(name);

    return value && *value ? value : NULL;
}

/* registry:2 reads the value as YAML. From version 3, CAS_0, CAS_1 and so on each set one item. */
static bool gather_paths(struct config_reader *reader, struct strings *paths)
{
    AUTO(tree_drop) struct tree tree = { 0 };
    const char *text = variable(CAS);

    if (text && !tree_parse(&tree, CAS, text, strlen(text), reader->err))
        return false;
    if (text)
        node_split(&tree, tree.root);
    for (const struct node *item = text ? tree.root->first : NULL; item; item = item->next) {
        if (tree.root->kind != NODE_LIST || item->kind != NODE_TEXT)
            return fail(reader->err, ERR_INVALID,
                        CAS ": it takes a list of files" FIX "write it like [/certs/ca.pem]");
        strings_add(paths, item->text);
    }
    for (size_t i = 0; i < 10; i++) {
        AUTO(drop_str) char *name = xformat(CAS "_%zu", i);

        if (!variable(name))
            continue;
        if (i < paths->count) {
            free(paths->items[i]);
            paths->items[i] = xstrdup(variable(name));
        } else {
            strings_add(paths, variable(name));
        }
    }
    return true;
}

bool client_cas_apply_variables(struct config_reader *reader)
{
    AUTO(strings_drop) struct strings paths = { 0 };
    struct node *root = reader->tree->root, *tls = node_get(root, "tls");
    const struct node *htpasswd = node_get(node_get(root, "auth"), "htpasswd");
    bool has_passwords = htpasswd && htpasswd->text && *htpasswd->text;
    bool is_optional = text_equal(variable(MODE), "verify-client-cert-if-given");

    if (!gather_paths(reader, &paths))
        return false;
    if (variable(MODE) && !is_optional &&
        !text_equal(variable(MODE), "require-and-verify-client-cert"))
        return fail(reader->err, ERR_INVALID,
                    MODE ": Stowage verifies every client certificate" FIX
                         "use require-and-verify-client-cert or verify-client-cert-if-given");
    if (!paths.count)
        return !variable(MODE) ||
               fail(reader->err, ERR_INVALID, MODE ": it needs a CA" FIX "set " CAS);

    /* In registry:2 a certificate never takes the place of a password. */
    if (is_optional && has_passwords) {
        reader_warn(reader, &(struct node){ .origin = MODE },
                    "every client needs a password and none a certificate, so " CAS " is ignored");
        return true;
    }
    if (!tls && (root->kind == NODE_MAP || root->kind == NODE_EMPTY))
        node_set(reader->tree, root, "tls", tls = node_new(reader->tree, CAS, NULL));
    if (!tls || (tls->kind != NODE_MAP && tls->kind != NODE_EMPTY))
        return fail(reader->err, ERR_INVALID, CAS ": the config file has no valid tls section");

    struct node *list = node_new(reader->tree, CAS, NULL);
    const char *mode = is_optional ? "optional" : has_passwords ? "with_password" : "required";

    list->kind = NODE_LIST;
    for (size_t i = 0; i < paths.count; i++)
        node_append(list, node_new(reader->tree, CAS, paths.items[i]));
    node_set(reader->tree, tls, "client_cas", list);
    if (variable(MODE) || !node_get(tls, "client_auth"))
        node_set(reader->tree, tls, "client_auth", node_new(reader->tree, CAS, mode));
    return true;
}
