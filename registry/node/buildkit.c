/* BuildKit: the [registry."HOST"] tables of buildkitd.toml. */
#include <stdlib.h>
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

/* Puts our address first among the mirrors in one of the user's tables, and parses the result. */
static bool join_table(struct toml *toml, const char *table, const char *address, const char *old)
{
    AUTO(drop_str) char *path = xformat("%s" DOT "mirrors", table);
    AUTO(buf_drop) struct buf list = { 0 };
    const struct toml_entry *mirrors = toml_find(toml, path);
    struct error ignored;

    if (mirrors && mirrors->values.count && text_equal(mirrors->values.items[0], address))
        return true;
    if (mirrors && memchr(toml->text + mirrors->start, '#', mirrors->end - mirrors->start))
        return false;
    buf_printf(&list, "[\"%s\"", address);
    for (size_t i = 0; mirrors && i < mirrors->values.count; i++) {
        const char *item = mirrors->values.items[i];

        if (text_equal(item, address) || text_equal(item, old))
            continue;
        buf_add_str(&list, ", ");
        quote_encode(&list, item);
    }
    buf_add_str(&list, "]");

    AUTO(drop_str) char *text = toml_set(toml, table, "mirrors", list.data);
    return text && toml_parse(text, toml, &ignored);
}

static void add_own_table(struct buf *lines, const struct mirror *mirror)
{
    buf_printf(lines, "[registry.\"%s\"]\n%s%s", mirror->address,
               mirror->ca ? "ca = [\"" CA_FILE "\"]\n" : "", mirror->secure ? "" : "http = true\n");
}

static void plan_config(const struct mirror *mirror, struct change *change)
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
        else if (!join_table(&toml, table, mirror->address, old))
            change_refuse(change, "the mirrors of %s have comments among them, or no table", host);
    }
    change->lines = buf_take(&shown);
    change->needs_restart = true;
    if (!change->refusal)
        change_set(change, block_insert(toml.text, strlen(toml.text), block.data));
}

static bool plan(UNUSED const struct runtime *runtime, const struct mirror *mirror,
                 struct setup *setup, UNUSED struct error *err)
{
    setup_put(setup, CA_FILE, mirror->ca);

    struct change *change = setup_open(setup, CONFIG_FILE);
    if (change)
        plan_config(mirror, change);
    for (size_t i = 0; i < mirror->patterns.count; i++)
        setup_note(setup,
                   "%s is not mirrored: BuildKit has no patterns, so list each host under "
                   "`upstreams`",
                   mirror->patterns.items[i]);
    return true;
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
    .signs = { "/etc/buildkit" },
    .services = { "buildkit" },
    .plan = plan,
    .inspect = inspect,
};
