#include "registry/node/containerd_config.h"

#include <stdlib.h>
#include <string.h>

#include "common/encoding.h"

#define MAIN_FILE "/etc/containerd/config.toml"
#define MAX_FILES 256
#define NEWEST_VERSION 4

#define MIRRORS_FIX                                                                                \
    "move each of those mirrors into a hosts.toml, as `[host.\"URL\"]`, and delete the `mirrors` " \
    "tables"

/* The plugin that pulls for Kubernetes, by config version. */
static const char *const plugins[NEWEST_VERSION + 1] = {
    [1] = "plugins" DOT "cri",
    [2] = "plugins" DOT "io.containerd.grpc.v1.cri",
    [3] = "plugins" DOT "io.containerd.cri.v1.images",
    [4] = "plugins" DOT "io.containerd.cri.v1.images",
};

static void replace(char **field, const char *text)
{
    free(*field);
    *field = xstrdup(text);
}

static const char *setting_in(const struct toml *toml, unsigned version)
{
    AUTO(drop_str) char *path = xformat("%s" DOT "registry" DOT "config_path", plugins[version]);
    const char *value = toml_text(toml_find(toml, path));

    return value && *value ? value : NULL;
}

static bool mentions(const struct toml *toml, unsigned version)
{
    return toml_find(toml, plugins[version]) || toml_below(toml, plugins[version]);
}

static void add_imports(const char *root, const char *file, const struct toml *toml,
                        struct containerd_config *config, struct strings *queue)
{
    const struct toml_entry *imports = toml_member(toml, NULL, "imports");

    for (size_t i = 0; imports && i < imports->values.count; i++) {
        AUTO(drop_str) char *path = path_beside(file, imports->values.items[i]);
        AUTO(strings_drop) struct strings found = { 0 };

        config->imports_anything |= text_ends_with(path, "*");
        if (strchr(path, '*'))
            root_glob(root, path, &found);
        else
            strings_add(&found, path);
        for (size_t j = 0; j < found.count; j++)
            if (!strings_contain(queue, found.items[j]))
                strings_add(queue, found.items[j]);
    }
}

static void read_main(const struct toml *toml, struct containerd_config *config)
{
    const struct toml_entry *disabled = toml_member(toml, NULL, "disabled_plugins");

    config->is_blank = toml->count == 0;
    config->lacks_version =
        !toml_member(toml, NULL, "version") && (mentions(toml, 2) || mentions(toml, 3));
    config->cri_disabled =
        disabled && (strings_contain(&disabled->values, "cri") ||
                     strings_contain(&disabled->values, "io.containerd.grpc.v1.cri"));
}

static bool read_file(const char *file, const struct toml *toml, struct containerd_config *config,
                      struct error *err)
{
    const char *declared = toml_text(toml_member(toml, NULL, "version"));
    bool is_main = text_equal(file, MAIN_FILE);
    uint64_t version = !is_main ? config->version : toml->count ? 1 : 2;

    if ((declared && !text_to_number(declared, &version)) || !version || version > NEWEST_VERSION)
        return fail(err, ERR_INVALID, "its `version` is not one of 1 to %d", NEWEST_VERSION);
    if (is_main) {
        config->version = (unsigned)version;
        read_main(toml, config);
    }

    AUTO(drop_str) char *table = xformat("%s" DOT "registry", plugins[version]);
    AUTO(drop_str) char *mirrors = xformat("%s" DOT "mirrors", table);
    const char *setting = setting_in(toml, (unsigned)version);

    /* In containerd 1.x, an import that has any key of a plugin replaces all its settings. */
    if (is_main || (config->version < 3 ? mentions(toml, (unsigned)version) : setting != NULL)) {
        replace(&config->file, file);
        replace(&config->table, table);
    }
    if (setting) {
        replace(&config->setting, setting);
        replace(&config->setting_file, file);
    } else if (setting_in(toml, 1) || setting_in(toml, 2) || setting_in(toml, 3)) {
        replace(&config->misplaced_file, file);
    }
    if (toml_below(toml, mirrors))
        replace(&config->mirrors_file, file);
    return true;
}

bool containerd_config_read(const char *root, struct containerd_config *out, struct error *err)
{
    AUTO(strings_drop) struct strings queue = { 0 };

    strings_add(&queue, MAIN_FILE);
    for (size_t i = 0; i < queue.count; i++) {
        const char *file = queue.items[i];
        AUTO(drop_secret) char *text = NULL;
        AUTO(toml_drop) struct toml toml = { 0 };

        if (!(i < MAX_FILES || fail(err, ERR_TOO_LARGE, "more than %d imports", MAX_FILES)) ||
            !root_read(root, file, &text, err) ||
            !(text || i == 0 || fail(err, ERR_NOT_FOUND, "it is imported, but does not exist")) ||
            !toml_parse(text ? text : "", &toml, err) || !read_file(file, &toml, out, err)) {
            replace(&out->file, file);
            return false;
        }
        add_imports(root, file, &toml, out, &queue);
    }
    return true;
}

void containerd_config_drop(struct containerd_config *config)
{
    free(config->file);
    free(config->table);
    free(config->setting);
    free(config->setting_file);
    free(config->mirrors_file);
    free(config->misplaced_file);
}

/* Of the folders in config_path, the first that holds anything; and how many do. */
static char *choose_folder(const char *root, const char *setting, unsigned *used)
{
    AUTO(drop_str) char *copy = xstrdup(setting);
    const char *chosen = NULL;

    *used = 0;
    for (char *rest = copy, *folder; (folder = strsep(&rest, ":"));) {
        AUTO(strings_drop) struct strings names = { 0 };

        if (!*folder)
            continue;
        root_list(root, folder, "*", &names);
        if (!chosen || (names.count && !*used))
            chosen = folder;
        *used += names.count > 0;
    }
    return xstrdup(chosen ? chosen : DEFAULT_HOSTS_FOLDER);
}

char *containerd_config_folder(const char *root, const struct containerd_config *config)
{
    unsigned used;

    return choose_folder(root, config->setting, &used);
}

static char *setting_lines(const char *table, const char *value)
{
    struct buf lines = { 0 };

    toml_add_header(&lines, table);
    buf_printf(&lines, "  config_path = %s\n", value);
    return buf_take(&lines);
}

static void refuse_if_unsafe(const struct containerd_config *config, unsigned folders_used,
                             struct change *change)
{
    if (config->mirrors_file)
        change_refuse(change,
                      "%s has `registry.mirrors`, and with `config_path` beside it the CRI plugin "
                      "does not load; " MIRRORS_FIX,
                      config->mirrors_file);
    if (config->lacks_version)
        change_refuse(change, "it names plugins as version 2 does, but has no `version`, so "
                              "containerd 1.x ignores those tables; put `version = 2` at its top");
    if (folders_used > 1)
        change_refuse(change, "config_path lists several folders that are in use, and from 2.1 "
                              "containerd then reads none; move their contents into the first");
    if (config->imports_anything && change_is_needed(change) &&
        !text_equal(config->file, MAIN_FILE))
        change_refuse(change, "containerd would import its backup too; end the pattern in "
                              "`imports` with .toml");
}

static void set_config_path(struct change *change, const char *table, const char *value)
{
    AUTO(toml_drop) struct toml toml = { 0 };

    change->needs_restart = true;
    if (!change_read_toml(change, &toml))
        return;
    change_set(change, toml_set(&toml, table, "config_path", value));
    if (!change->after)
        change_refuse(change, "its `registry` table is written inline or with dotted keys");
}

/* containerd 1.6 matches a relative pattern in `imports` from its working directory, and so may
 * never see the import that has the setting. */
static void repeat_in_main(const struct containerd_config *config, const char *value,
                           struct setup *setup)
{
    AUTO(drop_str) char *table = xformat("%s" DOT "registry", plugins[config->version]);
    struct change *change = config->setting ? NULL : setup_open(setup, MAIN_FILE);

    if (!change)
        return;
    change->lines = setting_lines(table, value);
    set_config_path(change, table, value);
}

void containerd_config_plan(const struct containerd_config *config, const struct error *problem,
                            struct setup *setup)
{
    unsigned used;
    AUTO(drop_str) char *folder = choose_folder(setup->root, config->setting, &used);
    AUTO(buf_drop) struct buf value = { 0 };
    struct change *change = setup_open(setup, config->file);

    if (!change)
        return;
    quote_encode(&value, folder);
    change->needs_restart = true;
    change->lines = setting_lines(
        config->table ? config->table : "plugins" DOT "io.containerd.grpc.v1.cri" DOT "registry",
        value.data);
    if (problem) {
        change_refuse(change, "%s", problem->text);
    } else if (config->is_blank) {
        /* Every containerd from 1.3 on reads version 2. */
        change_set(change, xformat("version = 2\n%s\n%s", change->before ? change->before : "",
                                   change->lines));
    } else if (!text_equal(config->setting, folder) ||
               !text_equal(config->setting_file, config->file)) {
        set_config_path(change, config->table, value.data);
        repeat_in_main(config, value.data, setup);
    }
    refuse_if_unsafe(config, used, change);
    if (*folder != '/')
        change_refuse(change, "config_path is not an absolute path");
    if (config->cri_disabled)
        setup_note(setup,
                   "disabled_plugins turns containerd's CRI plugin off; Kubernetes needs it");
    if (!setup->root)
        setup_note(setup, "That table is for `version = 2` of config.toml. From version 3 it is "
                          "[plugins.\"io.containerd.cri.v1.images\".registry]");
}

bool containerd_config_check(const struct containerd_config *config, struct inspection *inspection)
{
    if (config->setting && config->mirrors_file)
        return inspection_fail(inspection, MIRRORS_FIX ", then restart containerd",
                               "%s has `registry.mirrors` beside `config_path`, so containerd's "
                               "CRI plugin does not load",
                               config->mirrors_file);
    if (config->lacks_version && config->misplaced_file)
        return inspection_fail(inspection, "put `version = 2` at its top, and restart containerd",
                               MAIN_FILE " has no `version`, so containerd 1.x ignores the table "
                                         "that holds config_path");
    if (!config->setting && config->misplaced_file)
        return inspection_fail(inspection, NULL,
                               "%s has config_path in a table that config version %u does not "
                               "read, so hosts.toml is never read",
                               config->misplaced_file, config->version);
    if (config->setting && !text_equal(config->setting_file, config->file))
        return inspection_fail(inspection, NULL,
                               "in containerd 1.x the import %s replaces all CRI settings of %s, "
                               "config_path too, so hosts.toml is never read",
                               config->file, config->setting_file);
    if (config->setting && config->version >= 3 && strchr(config->setting, ':'))
        return inspection_fail(inspection, NULL,
                               "config_path in %s lists several folders; from 2.1 containerd takes "
                               "that for one name, so hosts.toml is never read",
                               config->setting_file);
    return true;
}
