#include "registry/node/hosts_file.h"

#include <string.h>

#include "common/encoding.h"
#include "registry/node/block.h"

/* A pull dials the mirror anew for the tag, the manifest, the config and the layers, so this is
 * short. It allows for one lost SYN. containerd 1.x ignores the key, and waits 30 s. */
#define DIAL_TIMEOUT_LINE "dial_timeout = \"1200ms\"\n"

#define OWN_CAPABILITIES "capabilities = [\"pull\", \"resolve\", \"push\"]\n"
#define MIRROR_CAPABILITIES "capabilities = [\"pull\", \"resolve\"]\n"

char *hosts_find_folder(const char *root, const char *folder, const char *host)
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

char *hosts_file_path(const char *root, const char *folder, const char *host)
{
    AUTO(drop_str) char *found = hosts_find_folder(root, folder, host);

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
char *hosts_loose_certificates(const char *root, const char *file)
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

bool hosts_has_mirrors(const char *root, const char *file)
{
    AUTO(toml_drop) struct toml toml = { 0 };

    return toml_replace(&toml, root_text(root, file)) && toml_below(&toml, "host");
}

/* Always with a [host] table: containerd 1.6 ignores a file that has none. Never with the
 * capability "referrers", for which containerd before 2.2 drops the file. */
static char *host_lines(const struct mirror *mirror, struct hosts_entry entry,
                        const struct toml *theirs)
{
    AUTO(drop_str) char *ca = mirror->ca ? xformat("ca = \"%s\"\n", entry.ca_path) : xstrdup("");
    struct buf lines = { 0 };

    /* Without `server`, a missing image would be reported as the fallback's certificate error. */
    if (entry.is_own && !theirs->count)
        buf_printf(&lines, "server = \"%s\"\n%s", mirror->url, ca);
    buf_printf(&lines, "[host.\"%s\"]\n%s%s", mirror->url,
               entry.is_own ? OWN_CAPABILITIES : MIRROR_CAPABILITIES DIAL_TIMEOUT_LINE, ca);
    if (entry.more_hosts && !toml_below(theirs, "host"))
        buf_add_str(&lines, entry.more_hosts);
    return buf_take(&lines);
}

/* The user's own table for this address may hold a login, so it stays, and only gains the CA. */
static void adopt_table(const struct mirror *mirror, const struct toml *toml,
                        const struct toml_entry *table, const char *ca_path,
                        struct file_change *change)
{
    AUTO(drop_str) char *value = xformat("\"%s\"", ca_path);
    bool lacks_ca = mirror->ca && !toml_member(toml, table, "ca");

    change_set(change, lacks_ca ? toml_set(toml, table->path, "ca", value) : xstrdup(toml->text));
    if (!change->after)
        change_refuse(change, "its `ca` for %s is a table", mirror->url);
}

/* Parses the file without our blocks. */
static bool read_user_part(struct setup *setup, struct file_change *change, struct toml *out)
{
    bool is_read = change_read_toml(change, out);

    if (!is_read && !setup->repairs)
        return false;
    if (!is_read) {
        setup_note(setup, "%s was replaced, because it is not valid: %s", change->path,
                   change->refusal);
        drop_str(&change->refusal);
        change->is_ours = false;
    }
    if (!is_read || !change->before || !*change->before)
        return toml_replace(out, hosts_loose_certificates(setup->root, change->path));
    return true;
}

void hosts_plan(const struct mirror *mirror, struct setup *setup, struct hosts_entry entry)
{
    AUTO(drop_str) char *table = xformat("host" DOT "%s", mirror->url);
    AUTO(toml_drop) struct toml toml = { 0 };
    struct file_change *change = setup_open(setup, entry.file);

    if (!change)
        return;

    bool is_read = read_user_part(setup, change, &toml);
    change->lines = host_lines(mirror, entry, &toml);
    if (!is_read)
        return;

    const struct toml_entry *theirs = toml_find(&toml, table);
    if (theirs && theirs->kind == TOML_TABLE) {
        adopt_table(mirror, &toml, theirs, entry.ca_path, change);
        setup_note(setup, "%s has its own table for %s, which is kept", change->path, mirror->url);
    } else if (toml_can_open(&toml, table) && !toml_below(&toml, table)) {
        change_set(change, block_insert(toml.text, toml_table_end(&toml, NULL), change->lines));
    } else {
        change_refuse(change, "its `host` table is written inline or with dotted keys");
    }
}

/* The `ca` that adopt_table added. */
static void remove_ca_lines(char **text)
{
    AUTO(toml_drop) struct toml toml = { 0 };

    if (!toml_replace(&toml, xstrdup(*text)))
        return;
    for (size_t i = toml.count; i--;) {
        const struct toml_entry *entry = &toml.entries[i];

        if (text_ends_with(entry->path, DOT "ca") && toml_text(entry) &&
            text_ends_with(toml_text(entry), "/" CA_FILE_NAME))
            toml_replace(&toml, toml_remove(&toml, entry));
    }
    drop_secret(text);
    *text = xstrdup(toml.text);
}

/* Returns the user's original text if read_user_part generated `rest`, and otherwise NULL. */
static char *replaced_text(const char *root, const struct file_change *change, const char *rest)
{
    AUTO(drop_str) char *loose = hosts_loose_certificates(root, change->path);
    AUTO(strings_drop) struct strings backups = { 0 };
    AUTO(toml_drop) struct toml toml = { 0 };

    change_read_backups(change, &backups);
    if (!text_equal(rest, loose) || strings_contain(&backups, rest))
        return NULL;
    return xstrdup(
        backups.count && !toml_replace(&toml, xstrdup(backups.items[0])) ? backups.items[0] : "");
}

void hosts_plan_removal(struct setup *setup, const char *file)
{
    AUTO(drop_secret) char *text = root_text(setup->root, file);
    struct error err;
    AUTO(drop_secret) char *theirs = text ? block_strip(text, &err) : NULL;

    if (theirs && setup->is_undo)
        remove_ca_lines(&theirs);
    if (!text || (!setup->is_undo && (!theirs || text_equal(theirs, text))))
        return;

    struct file_change *change = setup_open(setup, file);
    if (change && !theirs) {
        change_refuse(change, "%s", error_message(&err).text);
    } else if (change) {
        char *replaced =
            text_equal(theirs, text) ? NULL : replaced_text(setup->root, change, theirs);

        change_restore(change, replaced ?: TAKE(theirs));
    }
}

void hosts_plan_removals(struct setup *setup, const char *folder, bool keeps_own)
{
    AUTO(strings_drop) struct strings hosts = { 0 };

    root_list(setup->root, folder, "*", &hosts);
    for (size_t i = 0; i < hosts.count; i++) {
        AUTO(drop_str) char *file = xformat("%s/hosts.toml", hosts.items[i]);
        AUTO(drop_secret) char *text = keeps_own ? root_text(setup->root, file) : NULL;
        const char *own = text ? strstr(text, OWN_CAPABILITIES) : NULL;

        if (!own || !block_covers(text, (size_t)(own - text)))
            hosts_plan_removal(setup, file);
    }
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

bool hosts_inspect(struct inspection *inspection, const char *file)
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
