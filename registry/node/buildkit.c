/* BuildKit: the [registry."HOST"] tables of buildkitd.toml. */
#include <string.h>

#include "common/encoding.h"
#include "registry/node/block.h"
#include "registry/node/runtime.h"

#define CONFIG_FILE "/etc/buildkit/buildkitd.toml"
#define CA_FILE "/etc/buildkit/" CA_FILE_NAME

static char *table_of(const char *host)
{
    return xformat("registry" DOT "%s", host);
}

/* The address of the last run, whose table comes first in our block; or NULL. */
static char *old_address(const char *text)
{
    AUTO(toml_drop) struct toml toml = { 0 };
    struct error ignored;

    if (!text || !toml_parse(text, &toml, &ignored))
        return NULL;
    TOML_EACH (entry, &toml)
        if (block_covers(toml.text, entry->end))
            return xstrdup(text_after(entry->path, "registry" DOT));
    return NULL;
}

/* Appends the items of `mirrors`, which may be NULL, to an open list, except two addresses. */
static void add_other_mirrors(struct buf *list, const struct toml_entry *mirrors,
                              const char *address, const char *old)
{
    for (size_t i = 0; mirrors && i < mirrors->values.count; i++) {
        const char *item = mirrors->values.items[i];

        if (text_equal(item, address) || text_equal(item, old))
            continue;
        buf_add_str(list, list->length > 1 ? ", " : "");
        quote_encode(list, item);
    }
    buf_add_str(list, "]");
}

/* Puts our address first among the mirrors in one of the user's tables, and parses the result. */
static bool add_to_mirrors(struct toml *toml, const char *table, const char *address,
                           const char *old)
{
    AUTO(drop_str) char *path = xformat("%s" DOT "mirrors", table);
    AUTO(buf_drop) struct buf list = { 0 };
    const struct toml_entry *mirrors = toml_find(toml, path);

    if (mirrors && mirrors->values.count && text_equal(mirrors->values.items[0], address))
        return true;
    if (mirrors && memchr(toml->text + mirrors->start, '#', mirrors->end - mirrors->start))
        return false;
    buf_printf(&list, "[\"%s\"", address);
    add_other_mirrors(&list, mirrors, address, old);
    return toml_replace(toml, toml_set(toml, table, "mirrors", list.data));
}

static void add_own_table(struct buf *lines, const struct mirror *mirror)
{
    buf_printf(lines, "[registry.\"%s\"]\n%s%s", mirror->address,
               mirror->ca ? "ca = [\"" CA_FILE "\"]\n" : "", mirror->secure ? "" : "http = true\n");
    for (size_t i = 0; mirror->alias_ca && i < mirror->aliases.count; i++)
        buf_printf(lines, "[registry.\"%s\"]\nca = [\"" CA_FILE "\"]\n", mirror->aliases.items[i]);
}

static void plan_config(const struct mirror *mirror, struct file_change *change)
{
    AUTO(toml_drop) struct toml toml = { 0 };
    AUTO(drop_str) char *old = old_address(change->before);
    AUTO(drop_str) char *own = table_of(mirror->address);
    AUTO(buf_drop) struct buf block = { 0 };
    struct buf shown = { 0 };

    if (change_read_toml(change, &toml) && !toml_can_open(&toml, own))
        change_refuse(change, "it has its own settings for %s; remove them", mirror->address);
    add_own_table(&block, mirror);
    add_own_table(&shown, mirror);
    for (size_t i = 0; i < mirror->hosts.count; i++) {
        const char *host = mirror->hosts.items[i];
        AUTO(drop_str) char *table = table_of(host);
        AUTO(drop_str)
        char *lines = xformat("\n[registry.\"%s\"]\nmirrors = [\"%s\"]\n", host, mirror->address);

        if (text_equal(host, mirror->address))
            continue;
        buf_add_str(&shown, lines);
        if (change->refusal || toml_can_open(&toml, table))
            buf_add_str(&block, lines);
        else if (!add_to_mirrors(&toml, table, mirror->address, old))
            change_refuse(change, "the mirrors of %s have comments among them, or no table", host);
    }
    change->lines = buf_take(&shown);
    change->needs_restart = true;
    if (change->refusal)
        return;
    change_set(change, block_insert(toml.text, strlen(toml.text), block.data));
    if (!toml_replace(&toml, xstrdup(change->after)))
        change_refuse(change, "it has its own settings for an --alias; remove them");
}

static bool plan(UNUSED const struct runtime *runtime, const struct mirror *mirror,
                 struct setup *setup, UNUSED struct error *err)
{
    setup_put(setup, CA_FILE, mirror_shared_ca(mirror));

    struct file_change *change = setup_open(setup, CONFIG_FILE);
    if (change)
        plan_config(mirror, change);
    for (size_t i = 0; i < mirror->patterns.count; i++)
        setup_note(setup,
                   "%s is not mirrored: BuildKit has no patterns, so list each host under "
                   "`upstreams`",
                   mirror->patterns.items[i]);
    return true;
}

/* Takes our address out of the mirrors at `path`, unless the `original` file had it there. */
static bool remove_from_mirrors(struct toml *toml, const struct toml *original, const char *path,
                                const char *address)
{
    AUTO(drop_str) char *table = xformat("%.*s", (int)(strlen(path) - strlen(DOT "mirrors")), path);
    AUTO(buf_drop) struct buf list = { 0 };
    AUTO(buf_drop) struct buf old_list = { 0 };
    const struct toml_entry *old = toml_find(original, path);

    buf_add_str(&list, "[");
    add_other_mirrors(&list, toml_find(toml, path), address, NULL);
    buf_add_str(&old_list, "[");
    add_other_mirrors(&old_list, old, address, NULL);
    if (text_equal(list.data, old_list.data))
        return toml_revert(toml, original, table, "mirrors");
    return (old && strings_contain(&old->values, address)) ||
           toml_replace(toml, toml_set(toml, table, "mirrors", list.data));
}

static void undo_config(struct file_change *change)
{
    AUTO(drop_str) char *address = old_address(change->before);
    AUTO(strings_drop) struct strings backups = { 0 };
    AUTO(strings_drop) struct strings paths = { 0 };
    AUTO(toml_drop) struct toml toml = { 0 };
    AUTO(toml_drop) struct toml original = { 0 };

    change->needs_restart = true;
    if (!change_read_toml(change, &toml))
        return;
    change_read_backups(change, &backups);
    for (size_t i = 0; i < backups.count && !original.text; i++) {
        AUTO(drop_str) char *earlier_address = old_address(backups.items[i]);

        if (!earlier_address)
            toml_replace(&original, xstrdup(backups.items[i]));
    }
    TOML_EACH (entry, &toml)
        if (address && text_ends_with(entry->path, DOT "mirrors") &&
            strings_contain(&entry->values, address))
            strings_add(&paths, entry->path);
    for (size_t i = 0; i < paths.count; i++)
        if (!remove_from_mirrors(&toml, &original, paths.items[i], address))
            change_refuse(change, "a list of mirrors that names %s is written inline", address);
    change_restore(change, xstrdup(toml.text));
}

static void undo(UNUSED const struct runtime *runtime, struct setup *setup)
{
    struct file_change *change = setup_open(setup, CONFIG_FILE);

    if (change && change->before)
        undo_config(change);
    undo_own_files(setup, CA_FILE);
}

static bool inspect_address(struct inspection *inspection, const struct toml *toml,
                            const char *address)
{
    AUTO(drop_str) char *path = xformat("registry" DOT "%.*s", (int)strcspn(address, "/"), address);
    const struct toml_entry *table = toml_find(toml, path);
    const struct toml_entry *ca = table ? toml_member(toml, table, "ca") : NULL;
    bool is_plain = table && toml_is_true(toml_member(toml, table, "http"));
    AUTO(drop_str) char *url = xformat("%s%s", is_plain ? "http://" : "", address);
    struct endpoint *endpoint = inspection_add(inspection, CONFIG_FILE, url);

    if (!endpoint)
        return false;
    endpoint->sends_ns = true;
    endpoint->is_ours =
        table && !toml_member(toml, table, "mirrors") && block_covers(toml->text, table->end);
    endpoint->skip_verify = table && toml_is_true(toml_member(toml, table, "insecure"));
    for (size_t i = 0; ca && i < ca->values.count; i++)
        if (!inspection_trust(inspection, endpoint, ca->values.items[i]))
            return false;
    return true;
}

static bool inspect(UNUSED const struct runtime *runtime, struct inspection *inspection)
{
    AUTO(toml_drop) struct toml toml = { 0 };
    AUTO(drop_str) char *path = table_of(inspection->repo->host);

    if (!inspection_read_toml(inspection, CONFIG_FILE, &toml))
        return false;

    const struct toml_entry *table = toml_find(&toml, path);
    const struct toml_entry *mirrors = table ? toml_member(&toml, table, "mirrors") : NULL;
    for (size_t i = 0; mirrors && i < mirrors->values.count; i++)
        if (!inspect_address(inspection, &toml, mirrors->values.items[i]))
            return false;
    return !table || inspect_address(inspection, &toml, inspection->repo->host);
}

const struct runtime buildkit_runtime = {
    .name = "buildkit",
    .restart = "systemctl restart buildkit",
    .markers = { "/etc/buildkit" },
    .services = { "buildkit" },
    .plan = plan,
    .undo = undo,
    .inspect = inspect,
};
