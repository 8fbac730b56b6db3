/* CRI-O and podman: registries.conf and its drop-ins.
 *
 * A [[registry]] in a later file replaces one with the same prefix, mirrors and all. So where the
 * user has one, our mirror goes into it; our own drop-in has the rest. */
#include <string.h>

#include "registry/node/block.h"
#include "registry/node/runtime.h"

#define MAIN_FILE "/etc/containers/registries.conf"
#define OWN_FILE MAIN_FILE ".d/50-stowage.conf"
#define CERTS_FOLDER "/etc/containers/certs.d"
#define MIRROR_PATH "registry" DOT "mirror"

static void list_files(const char *root, struct strings *out)
{
    strings_add(out, MAIN_FILE);
    root_list(root, MAIN_FILE ".d", "*.conf", out);
}

/* Of a [[registry]] header; NULL for any other entry. */
static const char *prefix_of(const struct toml *toml, const struct toml_entry *entry)
{
    if (entry->kind != TOML_LIST_TABLE || !text_equal(entry->path, "registry"))
        return NULL;

    const char *prefix = toml_text(toml_member(toml, entry, "prefix"));
    return prefix && *prefix ? prefix : toml_text(toml_member(toml, entry, "location"));
}

/* The [[registry.mirror]] after `entry` that belongs to the same registry, or NULL. */
static const struct toml_entry *next_mirror(const struct toml *toml, const struct toml_entry *entry)
{
    while ((entry = toml_next(toml, entry)) && !toml_is_header(entry))
        continue;
    return entry && text_equal(entry->path, MIRROR_PATH) ? entry : NULL;
}

/* What `name` has after `prefix`: nothing, or a path. NULL if it is not under it. */
static const char *under(const char *name, const char *prefix)
{
    const char *rest = text_after(name, prefix);

    return rest && (!*rest || *rest == '/') ? rest : NULL;
}

/* These clients send no `ns`, so the upstream is named in the path. */
static void add_mirror(struct buf *lines, const struct mirror *mirror, const char *host,
                       const char *path)
{
    buf_printf(lines, "[[registry.mirror]]\nlocation = \"%s/%s%s\"\n%s", mirror->address,
               host_as_prefix(host).text, path, mirror->secure ? "" : "insecure = true\n");
}

struct user_entries {
    struct strings prefixes; /* of the user's entries, and hosts that the old format blocks */
    struct strings insecure; /* in the old format */
};

static void claimed_drop(struct user_entries *claimed)
{
    strings_drop(&claimed->prefixes);
    strings_drop(&claimed->insecure);
}

static void add_all(struct strings *list, const struct toml_entry *entry)
{
    for (size_t i = 0; entry && i < entry->values.count; i++)
        strings_add(list, entry->values.items[i]);
}

/* The lines to add to one of the user's entries, or NULL. */
static char *lines_for_entry(const struct mirror *mirror, const struct toml *toml,
                             const struct toml_entry *entry, struct setup *setup)
{
    const char *prefix = prefix_of(toml, entry);
    const char *location = toml_text(toml_member(toml, entry, "location"));
    struct buf lines = { 0 };
    struct error ignored;

    for (size_t i = 0; i < mirror->hosts.count && !lines.data; i++) {
        const char *host = mirror->hosts.items[i], *path = under(prefix, host);

        if (!path || (*path && !name_check(path + 1, &ignored)) || !*host_as_prefix(host).text)
            continue;
        if (toml_is_true(toml_member(toml, entry, "blocked")) || !text_equal(location, prefix)) {
            setup_note(setup, "%s is blocked or sent elsewhere on this node, and stays so", prefix);
            continue;
        }
        if (toml_is_true(toml_member(toml, entry, "mirror-by-digest-only")))
            setup_note(setup, "%s has mirror-by-digest-only, so tags bypass Stowage", prefix);
        add_mirror(&lines, mirror, host, path);
    }
    return lines.data;
}

static void plan_users_file(const struct mirror *mirror, struct setup *setup, const char *file,
                            struct user_entries *claimed)
{
    AUTO(toml_drop) struct toml toml = { 0 };
    AUTO(buf_drop) struct buf shown = { 0 };
    struct file_change *change = setup_open(setup, file);

    if (!change || !change->before || !change_read_toml(change, &toml))
        return;
    change->needs_restart = true;
    change_set(change, xstrdup(toml.text));
    add_all(&claimed->prefixes, toml_find(&toml, "registries" DOT "block" DOT "registries"));
    add_all(&claimed->insecure, toml_find(&toml, "registries" DOT "insecure" DOT "registries"));
    if (toml_member(&toml, NULL, "registry"))
        change_refuse(change, "its `registry` list is written inline");

    /* Work backwards, so that the offsets of earlier entries stay valid. */
    for (size_t i = toml.count; i--;) {
        const struct toml_entry *entry = &toml.entries[i];
        const char *prefix = prefix_of(&toml, entry);
        AUTO(drop_str) char *lines = prefix ? lines_for_entry(mirror, &toml, entry, setup) : NULL;

        if (prefix)
            strings_add(&claimed->prefixes, prefix);
        if (!lines)
            continue;
        if (toml_member(&toml, entry, "mirror"))
            change_refuse(change, "the mirrors of %s are written inline", prefix);
        buf_printf(&shown, "# after the keys of the [[registry]] for %s\n%s", prefix, lines);
        change_set(change, block_insert(change->after, toml_table_end(&toml, entry), lines));
    }
    change->lines = TAKE(shown.data);
}

static void add_registry(struct buf *lines, const char *host, bool insecure)
{
    buf_printf(lines, "%s[[registry]]\nprefix = \"%s\"\nlocation = \"%s\"\n%s",
               lines->length ? "\n" : "", host, host, insecure ? "insecure = true\n" : "");
}

static char *own_lines(const struct mirror *mirror, const struct user_entries *claimed,
                       struct setup *setup)
{
    struct buf lines = { 0 };

    if (!mirror->secure && !strings_contain(&claimed->prefixes, mirror->address))
        add_registry(&lines, mirror->address, true);
    for (size_t i = 0; i < mirror->hosts.count; i++) {
        const char *host = mirror->hosts.items[i];

        if (strings_contain(&claimed->prefixes, host) || text_equal(host, mirror->address))
            continue;
        if (text_matches_any(&claimed->prefixes, host)) {
            setup_note(setup, "%s is left to this node's wildcard entry", host);
        } else if (!*host_as_prefix(host).text) {
            setup_note(setup, "%s cannot be part of an image's name, so it is not mirrored", host);
        } else {
            add_registry(&lines, host, strings_contain(&claimed->insecure, host));
            add_mirror(&lines, mirror, host, "");
        }
    }
    return buf_take(&lines);
}

static bool plan(const struct runtime *runtime, const struct mirror *mirror, struct setup *setup,
                 struct error *err)
{
    AUTO(strings_drop) struct strings files = { 0 };
    AUTO(claimed_drop) struct user_entries claimed = { 0 };

    if (*mirror->address == '[' || !strpbrk(mirror->address, ".:"))
        return fail(err, ERR_INVALID,
                    "%s takes a mirror only by an IPv4 address, or a name with a dot or a port" FIX
                    "give one with --address",
                    runtime->name);
    plan_certs_folder(mirror, setup, CERTS_FOLDER);
    list_files(setup->root, &files);
    for (size_t i = 0; i < files.count; i++)
        if (!text_equal(files.items[i], OWN_FILE))
            plan_users_file(mirror, setup, files.items[i], &claimed);

    struct file_change *change = setup_open(setup, OWN_FILE);
    if (change) {
        change->lines = own_lines(mirror, &claimed, setup);
        change->needs_restart = true;
        change_set(change, block_insert("", 0, change->lines));
    }
    for (size_t i = 0; i < mirror->patterns.count; i++)
        setup_note(setup,
                   "%s is not mirrored: %s does not tell a mirror which host it means, so "
                   "list each host under `upstreams`",
                   mirror->patterns.items[i], runtime->name);
    return true;
}

/* Takes our blocks out of a file. */
static void undo_blocks(struct setup *setup, const char *path)
{
    struct file_change *change = setup_open(setup, path);
    struct error err;

    if (!change || !change->before)
        return;

    char *theirs = block_strip(change->before, &err);
    change->needs_restart = true;
    if (theirs)
        change_restore(change, theirs);
    else
        change_refuse(change, "%s", error_message(&err).text);
}

static void undo(UNUSED const struct runtime *runtime, struct setup *setup)
{
    AUTO(strings_drop) struct strings files = { 0 };

    list_files(setup->root, &files);
    for (size_t i = 0; i < files.count; i++)
        undo_blocks(setup, files.items[i]);
    undo_own_files(setup, CERTS_FOLDER "/*/" CA_FILE_NAME);
}

/* `rest` is the part of the image's name that the entry's prefix covers, after the host. */
static bool inspect_location(struct inspection *inspection, const char *file,
                             const struct toml *toml, const struct toml_entry *table,
                             const char *rest, bool digests_only)
{
    const char *location = toml_text(toml_member(toml, table, "location"));
    AUTO(drop_str) char *base = xstrdup(location && *location ? location : inspection->repo->host);

    if (strstr(base, "://"))
        return inspection_fail(inspection, "remove the scheme; `insecure = true` allows plain HTTP",
                               "%s:%u has a scheme in `location`, so the file does not load", file,
                               table->line);
    if (text_ends_with(base, rest))
        base[strlen(base) - strlen(rest)] = '\0';

    struct endpoint *endpoint = inspection_add(inspection, file, base);
    if (!endpoint)
        return false;
    endpoint->is_ours =
        text_equal(table->path, MIRROR_PATH) && block_covers(toml->text, table->end);
    endpoint->skip_verify = endpoint->may_use_http =
        toml_is_true(toml_member(toml, table, "insecure"));
    endpoint->digests_only =
        digests_only ||
        text_equal(toml_text(toml_member(toml, table, "pull-from-mirror")), "digest-only");
    return inspection_trust_folder(inspection, endpoint, CERTS_FOLDER) &&
           inspection_trust_folder(inspection, endpoint, "/etc/docker/certs.d");
}

static bool inspect_entry(struct inspection *inspection, const char *file, const struct toml *toml,
                          const struct toml_entry *entry)
{
    const char *rest = strchrnul(prefix_of(toml, entry), '/');
    bool digests_only = toml_is_true(toml_member(toml, entry, "mirror-by-digest-only"));

    if (toml_is_true(toml_member(toml, entry, "blocked")))
        return inspection_fail(inspection, "remove `blocked = true`", "%s:%u blocks %s", file,
                               entry->line, prefix_of(toml, entry));
    for (const struct toml_entry *mirror = entry; (mirror = next_mirror(toml, mirror));)
        if (!inspect_location(inspection, file, toml, mirror, rest, digests_only))
            return false;
    return inspect_location(inspection, file, toml, entry, rest, false);
}

/* The longest prefix wins, and among equals the last file. */
static bool inspect(UNUSED const struct runtime *runtime, struct inspection *inspection)
{
    AUTO(strings_drop) struct strings files = { 0 };
    struct repo_text name = repo_text(inspection->repo);
    size_t longest = 0;
    bool ok = true;

    list_files(inspection->root, &files);
    for (size_t i = 0; i < files.count; i++) {
        AUTO(toml_drop) struct toml toml = { 0 };

        if (!inspection_read_toml(inspection, files.items[i], &toml))
            return false;
        TOML_EACH (entry, &toml) {
            const char *prefix = prefix_of(&toml, entry);

            if (!prefix || strlen(prefix) < longest ||
                !(under(name.text, prefix) || text_matches(prefix, inspection->repo->host)))
                continue;
            longest = strlen(prefix);
            inspection_drop(inspection);
            ok = inspect_entry(inspection, files.items[i], &toml, entry);
        }
    }
    if (longest)
        return ok;

    AUTO(drop_str) char *folder = xformat(CERTS_FOLDER "/%s", inspection->repo->host);
    if (!root_has(inspection->root, folder))
        return true;

    struct endpoint *endpoint = inspection_add(inspection, folder, inspection->repo->host);
    return endpoint && inspection_trust_folder(inspection, endpoint, CERTS_FOLDER);
}

const struct runtime crio_runtime = {
    .name = "crio",
    .restart = "systemctl reload crio",
    .markers = { "/etc/crio" },
    .services = { "crio" },
    .plan = plan,
    .undo = undo,
    .inspect = inspect,
};

const struct runtime podman_runtime = {
    .name = "podman",
    .markers = { "/etc/containers" },
    .plan = plan,
    .undo = undo,
    .inspect = inspect,
};
