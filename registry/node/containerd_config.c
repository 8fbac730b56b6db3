#include "registry/node/containerd_config.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#define MAX_FILES 256

/* The plugin that pulls for Kubernetes, by config version. */
static const char *const plugins[NEWEST_CONFIG_VERSION + 1] = {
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

const char *containerd_cri_table(unsigned version)
{
    return plugins[version];
}

char *containerd_registry_table(unsigned version)
{
    return xformat("%s" DOT "registry", plugins[version]);
}

static const char *setting_in(const struct toml *toml, unsigned version)
{
    AUTO(drop_str) char *path = xformat("%s" DOT "registry" DOT "config_path", plugins[version]);
    const char *value = toml_text(toml_find(toml, path));

    return value && *value ? value : NULL;
}

static bool has_table(const struct toml *toml, const char *path)
{
    return toml_find(toml, path) || toml_below(toml, path);
}

static bool mentions(const struct toml *toml, unsigned version)
{
    return has_table(toml, plugins[version]);
}

/* Even an empty `tls` table counts for containerd. */
static bool has_tls_table(const struct toml *toml, const char *registry)
{
    AUTO(drop_str) char *configs = xformat("%s" DOT "configs" DOT, registry);

    TOML_EACH (entry, toml) {
        const char *host = text_after(entry->path, configs);
        const char *rest = host ? text_after(strchrnul(host, *DOT), DOT "tls") : NULL;

        if (rest && (!*rest || *rest == *DOT))
            return true;
    }
    return false;
}

/* The NVIDIA Container Toolkit puts no notice in its drop-in, so that one is known by its name. */
static bool is_generated(const char *file, const struct toml *toml)
{
    AUTO(drop_secret)
    char *head = xformat("%.*s", toml->count ? (int)toml->entries[0].start : INT_MAX, toml->text);

    return text_ends_with(file, "-nvidia.toml") || text_after(file, "/run/") ||
           text_after(file, "/var/run/") || strcasestr(head, "do not edit");
}

/* Whether an import decides config_path, whatever the files before it say. */
static bool overrides_setting(const struct toml *toml, unsigned version,
                              const struct containerd_config *config)
{
    AUTO(drop_str) char *table = containerd_registry_table(version);
    AUTO(drop_str) char *key = xformat("%s" DOT "config_path", table);

    /* 2.x merges key by key. But up to 2.1 the last `version` counts for all files, so after one
     * with version 3 the tables of version 2 are not read. */
    if (version >= 3)
        return toml_find(toml, key) || config->file_version < 3;

    /* In 1.x, an import that has any key of a plugin replaces all its settings. */
    return config->version < 3 ? mentions(toml, version) : has_table(toml, table);
}

static void add_imports(const char *root, const char *file, const struct toml *toml,
                        struct containerd_config *config)
{
    const struct toml_entry *imports = toml_member(toml, NULL, "imports");

    for (size_t i = 0; imports && i < imports->values.count; i++) {
        AUTO(drop_str) char *path = path_beside(file, imports->values.items[i]);
        AUTO(strings_drop) struct strings found = { 0 };

        config->imports_anything |= text_ends_with(path, "*");
        if (strchr(path, '*')) {
            strings_add(&config->import_patterns, path);
            root_glob(root, path, &found);
        } else {
            strings_add(&found, path);
        }
        for (size_t j = 0; j < found.count; j++)
            if (!strings_contain(&config->files, found.items[j]))
                strings_add(&config->files, found.items[j]);
    }
}

static void read_main(const struct toml *toml, struct containerd_config *config)
{
    const struct toml_entry *disabled = toml_member(toml, NULL, "disabled_plugins");

    config->is_blank = toml->count == 0;
    config->main_is_generated = is_generated(CONTAINERD_MAIN_FILE, toml);
    config->lacks_version = !toml_member(toml, NULL, "version") &&
                            (mentions(toml, 2) || (mentions(toml, 3) && !setting_in(toml, 1)));
    config->lacks_new_table = config->version == 1 && !setting_in(toml, 3);
    config->cri_disabled =
        disabled && (strings_contain(&disabled->values, "cri") ||
                     strings_contain(&disabled->values, "io.containerd.grpc.v1.cri"));
}

static bool read_file(const char *file, const struct toml *toml, struct containerd_config *config,
                      struct error *err)
{
    const char *declared = toml_text(toml_member(toml, NULL, "version"));
    bool is_main = text_equal(file, CONTAINERD_MAIN_FILE);
    uint64_t version = !is_main ? config->version : toml->count ? 1 : 2;

    if ((declared && !text_to_number(declared, &version)) || !version ||
        version > NEWEST_CONFIG_VERSION)
        return fail(err, ERR_INVALID, "its `version` is not one of 1 to %d", NEWEST_CONFIG_VERSION);
    if (is_main) {
        config->version = (unsigned)version;
        read_main(toml, config);
    }

    AUTO(drop_str) char *table = containerd_registry_table((unsigned)version);
    AUTO(drop_str) char *mirrors = xformat("%s" DOT "mirrors", table);
    const char *setting = setting_in(toml, (unsigned)version);
    const char *socket = toml_text(toml_find(toml, "grpc" DOT "address"));
    const struct toml_entry *local = toml_find(toml, LOCAL_PULL_TABLE DOT LOCAL_PULL_KEY);

    if (is_main || overrides_setting(toml, (unsigned)version, config)) {
        config->file_version = (unsigned)version;
        config->file_is_generated = is_generated(file, toml);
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
    if (config->version < 3 && has_tls_table(toml, table))
        replace(&config->tls_file, file);
    if (socket && *socket)
        replace(&config->socket, socket);
    if (local)
        config->pulls_locally = toml_is_true(local);
    return true;
}

bool containerd_config_read(const char *root, struct containerd_config *out, struct error *err)
{
    strings_add(&out->files, CONTAINERD_MAIN_FILE);
    for (size_t i = 0; i < out->files.count; i++) {
        const char *file = out->files.items[i];
        AUTO(drop_secret) char *text = NULL;
        AUTO(toml_drop) struct toml toml = { 0 };

        if (out->skips_drop_ins && text_ends_with(file, DROP_IN_SUFFIX))
            continue;
        if (!(i < MAX_FILES || fail(err, ERR_TOO_LARGE, "more than %d imports", MAX_FILES)) ||
            !root_read(root, file, &text, err) ||
            !(text || i == 0 || fail(err, ERR_NOT_FOUND, "it is imported, but does not exist")) ||
            !toml_parse(text ? text : "", &toml, err) || !read_file(file, &toml, out, err)) {
            replace(&out->file, file);
            return false;
        }
        add_imports(root, file, &toml, out);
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
    free(config->tls_file);
    free(config->misplaced_file);
    free(config->socket);
    strings_drop(&config->files);
    strings_drop(&config->import_patterns);
}

void containerd_config_folders(const struct containerd_config *config, struct strings *out)
{
    AUTO(drop_str) char *copy = xstrdup(config->setting);

    for (char *rest = copy, *folder; (folder = strsep(&rest, ":"));)
        if (*folder)
            strings_add(out, folder);
    if (!out->count)
        strings_add(out, DEFAULT_HOSTS_FOLDER);
}

bool containerd_config_allows_path(const struct containerd_config *config, struct error *why,
                                   const char **fix)
{
    if (config->mirrors_file) {
        *fix = "move each of those mirrors into a hosts.toml, as `[host.\"URL\"]`, and delete the "
               "`mirrors` tables";
        return fail(why, ERR_MISCONFIGURED,
                    "%s has `registry.mirrors`, and beside `config_path` those keep containerd's "
                    "CRI plugin from loading",
                    config->mirrors_file);
    }
    *fix = "move them into that host's hosts.toml (`ca_file` becomes `ca`, `cert_file` and "
           "`key_file` become `client`, and `insecure_skip_verify` becomes `skip_verify`), and "
           "delete the `tls` tables";
    return !config->tls_file ||
           fail(why, ERR_MISCONFIGURED,
                "%s has `registry.configs.HOST.tls` settings, and beside `config_path` those keep "
                "the CRI plugin of containerd 1.x from loading",
                config->tls_file);
}

/* Whether `b` has every key of `a` with the same value, apart from those that we set. */
static bool has_keys_of(const struct toml *a, const struct toml *b)
{
    TOML_EACH (entry, a) {
        const struct toml_entry *other = toml_find(b, entry->path);

        if (!toml_is_header(entry) && !text_ends_with(entry->path, "registry" DOT "config_path") &&
            !text_ends_with(entry->path, DOT LOCAL_PULL_KEY) &&
            !(other && strings_equal(&entry->values, &other->values)))
            return false;
    }
    return true;
}

/* Whether our copy of a generated file hides changes that were made to that file since. */
static bool is_stale_copy(const char *root, const char *file)
{
    AUTO(drop_str)
    char *source = xformat("%.*s.toml", (int)(strlen(file) - strlen(DROP_IN_SUFFIX)), file);
    AUTO(toml_drop) struct toml copy = { 0 };
    AUTO(toml_drop) struct toml original = { 0 };

    return !toml_replace(&copy, root_text(root, file)) ||
           !toml_replace(&original, root_text(root, source)) || !has_keys_of(&copy, &original) ||
           !has_keys_of(&original, &copy);
}

bool containerd_config_check(const struct containerd_config *config, struct inspection *inspection)
{
    struct error why;
    const char *fix;

    if (config->setting && !containerd_config_allows_path(config, &why, &fix)) {
        AUTO(drop_str) char *steps = xformat("%s, then restart containerd", fix);

        return inspection_fail(inspection, steps, "%s", error_message(&why).text);
    }
    if (config->lacks_version && config->misplaced_file)
        return inspection_fail(inspection, "put `version = 2` at its top, and restart containerd",
                               CONTAINERD_MAIN_FILE
                               " has no `version`, so containerd 1.x ignores the table "
                               "that holds config_path");
    if (!config->setting && config->misplaced_file)
        return inspection_fail(inspection, NULL,
                               "%s has config_path in a table that config version %u does not "
                               "read, so hosts.toml is never read",
                               config->misplaced_file, config->version);
    if (config->setting && !text_equal(config->setting_file, config->file))
        return inspection_fail(inspection, NULL,
                               "the import %s %s of %s, so hosts.toml is never read", config->file,
                               config->version < 3 && config->file_version < 3
                                   ? "in containerd 1.x replaces all CRI settings"
                                   : "overrides the config_path",
                               config->setting_file);
    if (text_ends_with(config->file, DROP_IN_SUFFIX) && config->file_version < 3 &&
        is_stale_copy(inspection->root, config->file))
        return inspection_fail(inspection, NULL,
                               "%s is a copy of a generated file that has changed since, and hides "
                               "the change",
                               config->file);
    if (config->setting && config->version >= 3 && strchr(config->setting, ':') &&
        !config->pulls_locally)
        return inspection_fail(inspection, NULL,
                               "config_path in %s lists several folders; from 2.1 containerd takes "
                               "that for one name unless " LOCAL_PULL_KEY
                               " is set, so hosts.toml is never read",
                               config->setting_file);
    return true;
}
