/* Sets config_path in containerd's config, and takes it out again. */
#include <fnmatch.h>
#include <string.h>

#include "common/encoding.h"
#include "registry/node/containerd_config.h"

/* Every containerd from 1.3 on reads version 2. */
#define VERSION_LINE "version = 2\n"
#define CREATED_LINE "# Created by stowage node-config.\n"

/* A config.toml that release 0.1.0 created has no mark, and is known by how it starts. */
#define CREATED_BY_FIRST_RELEASE                                        \
    VERSION_LINE "\n[plugins.\"io.containerd.grpc.v1.cri\".registry]\n" \
                 "  config_path = \"" DEFAULT_HOSTS_FOLDER "\"\n"

#define NEW_TABLE LOCAL_PULL_TABLE DOT "registry"

/* The keys to add to one file. */
struct config_keys {
    const char *table;
    const char *path; /* config_path, as TOML; NULL to leave it */
    bool pulls_locally;

    /* containerd 2.0 and 2.1 ignore the CRI settings in a file of version 1, but do read the table
     * of version 3 there. This is config_path for that table, or NULL. */
    const char *new_table_path;
};

static char *lines_of(struct config_keys keys)
{
    struct buf lines = { 0 };

    if (keys.path) {
        toml_add_header(&lines, keys.table);
        buf_printf(&lines, "  config_path = %s\n", keys.path);
    }
    if (keys.new_table_path) {
        toml_add_header(&lines, NEW_TABLE);
        buf_printf(&lines, "  config_path = %s\n", keys.new_table_path);
    }
    if (keys.pulls_locally) {
        toml_add_header(&lines, LOCAL_PULL_TABLE);
        buf_add_str(&lines, "  " LOCAL_PULL_KEY " = true\n");
    }
    return buf_take(&lines);
}

static void set_keys(struct file_change *change, struct toml *toml, struct config_keys keys)
{
    if ((!keys.path || toml_replace(toml, toml_set(toml, keys.table, "config_path", keys.path))) &&
        (!keys.new_table_path ||
         toml_replace(toml, toml_set(toml, NEW_TABLE, "config_path", keys.new_table_path))) &&
        (!keys.pulls_locally ||
         toml_replace(toml, toml_set(toml, LOCAL_PULL_TABLE, LOCAL_PULL_KEY, "true"))))
        change_set(change, xstrdup(toml->text));
    else
        change_refuse(change, "its `registry` table is written inline or with dotted keys");
}

static struct file_change *open_config(struct setup *setup, const char *file,
                                       struct config_keys keys)
{
    struct file_change *change = setup_open(setup, file);

    if (change) {
        change->needs_restart = true;
        change->lines = lines_of(keys);
    }
    return change;
}

static void edit_file(struct file_change *change, struct config_keys keys)
{
    AUTO(toml_drop) struct toml toml = { 0 };

    if (change && change_read_toml(change, &toml))
        set_keys(change, &toml, keys);
}

static bool is_imported(const struct containerd_config *config, const char *file)
{
    for (size_t i = 0; i < config->import_patterns.count; i++)
        if (fnmatch(config->import_patterns.items[i], file, FNM_PATHNAME) == 0)
            return true;
    return false;
}

/* A generated import is overridden by a file of ours that is read right after it. In containerd 1.x
 * that file replaces the plugin's whole section, so for those versions it has to be a copy. */
static void plan_drop_in(const struct containerd_config *config, struct config_keys keys,
                         struct file_change *source, struct setup *setup)
{
    AUTO(toml_drop) struct toml toml = { 0 };
    bool is_copy = config->file_version < 3;
    int stem = (int)(strlen(source->path) - strlen(".toml"));
    AUTO(drop_str) char *file = xformat("%.*s" DROP_IN_SUFFIX, stem, source->path);
    AUTO(drop_str) char *version = xformat("version = %u\n", config->file_version);

    if (!text_ends_with(source->path, ".toml") || !is_imported(config, file)) {
        change_refuse(source, "it is generated, so an edit would be lost; set config_path in the "
                              "program that writes it");
        return;
    }

    struct file_change *change = open_config(setup, file, keys);
    if (!change)
        return;
    change->is_ours = change->is_private = true;
    toml_replace(&toml, xformat(CREATED_LINE "# It adds config_path to the file before it.\n%s",
                                is_copy ? source->before : version));
    set_keys(change, &toml, keys);
    if (is_copy)
        setup_note(setup,
                   "%s is generated, so %s repeats it with config_path. When the generated file "
                   "changes or is removed, run this again before containerd restarts",
                   source->path, file);
}

/* The main file gets the setting too. The NVIDIA toolkit copies it from there into its drop-in, and
 * containerd 1.6 may never see an import, as it matches patterns from its working directory. */
static void repeat_in_main(const struct containerd_config *config, const char *path,
                           struct setup *setup)
{
    AUTO(drop_str) char *table = containerd_registry_table(config->version);
    struct config_keys keys = { table, path };

    if (!config->setting && !config->main_is_generated)
        edit_file(open_config(setup, CONTAINERD_MAIN_FILE, keys), keys);
}

static void remove_other_drop_ins(const struct containerd_config *config, struct setup *setup)
{
    for (size_t i = 0; i < config->files.count; i++) {
        const char *file = config->files.items[i];
        struct file_change *change =
            text_ends_with(file, DROP_IN_SUFFIX) ? setup_put(setup, file, NULL) : NULL;

        if (change)
            change->needs_restart = !setup->is_undo;
    }
}

static void refuse_if_unsafe(const struct containerd_config *config, struct file_change *change)
{
    AUTO(strings_drop) struct strings folders = { 0 };
    struct error why;
    const char *fix;

    if (!containerd_config_allows_path(config, &why, &fix))
        change_refuse(change, "%s; %s", error_message(&why).text, fix);
    if (config->lacks_version)
        change_refuse(change, "it names plugins as version 2 does, but has no `version`, so "
                              "containerd 1.x ignores those tables; put `version = 2` at its top");
    if (config->imports_anything && change_is_needed(change) &&
        !text_equal(config->file, CONTAINERD_MAIN_FILE))
        change_refuse(change, "containerd would import its backup too; end the pattern in "
                              "`imports` with .toml");
    containerd_config_folders(config, &folders);
    for (size_t i = 0; i < folders.count; i++)
        if (*folders.items[i] != '/')
            change_refuse(change, "config_path is not an absolute path");
}

void containerd_config_plan(const struct containerd_config *config, const struct error *problem,
                            struct setup *setup)
{
    const char *setting = config->setting ?: DEFAULT_HOSTS_FOLDER;
    AUTO(drop_str) char *usual_table = containerd_registry_table(2);
    AUTO(buf_drop) struct buf path = { 0 };

    quote_encode(&path, setting);

    struct config_keys keys = {
        config->table ?: usual_table, path.data, strchr(setting, ':') && !config->pulls_locally,
        config->lacks_new_table && text_equal(config->file, CONTAINERD_MAIN_FILE) ? path.data : NULL
    };
    struct file_change *change = open_config(setup, config->file, keys);
    if (!change)
        return;
    if (text_equal(config->setting_file, config->file))
        keys.path = NULL;

    if (problem) {
        change_refuse(change, "%s", error_message(problem).text);
    } else if (keys.path || keys.pulls_locally || keys.new_table_path) {
        if (config->file_is_generated)
            plan_drop_in(config, keys, change, setup);
        else if (config->is_blank)
            change_set(change,
                       xformat("%s" VERSION_LINE "%s\n%s", change->before ? "" : CREATED_LINE,
                               change->before ?: "", change->lines));
        else
            edit_file(change, keys);
        repeat_in_main(config, path.data, setup);
    }
    remove_other_drop_ins(config, setup);
    refuse_if_unsafe(config, change);
    if (config->cri_disabled)
        setup_note(setup,
                   "disabled_plugins turns containerd's CRI plugin off; Kubernetes needs it");
    if (!setup->root)
        setup_note(setup, "That table is for `version = 2` of config.toml. From version 3 it is "
                          "[plugins.\"io.containerd.cri.v1.images\".registry]");
}

/* Whether we would have changed config_path from `old` to `value`: to the usual folder, to the main
 * file's value in an import, or, in release 0.1.0, from a list to one of its folders. */
static bool is_our_value(const char *value, const char *old, const char *main_value)
{
    if (!value || text_equal(value, old))
        return false;
    if (old && *old)
        return strchr(old, ':') && strstr(old, value);
    return text_equal(value, DEFAULT_HOSTS_FOLDER) || text_equal(value, main_value);
}

/* Reverts the changes that we made to the `earlier` version of a file. `main_file` is the main file
 * if this is an import, and otherwise empty. */
static bool revert_keys(struct toml *toml, const struct toml *earlier, const struct toml *main_file)
{
    static const char local[] = LOCAL_PULL_TABLE DOT LOCAL_PULL_KEY;
    const char *main_value = NULL;

    TOML_EACH (entry, main_file)
        if (text_ends_with(entry->path, "registry" DOT "config_path"))
            main_value = toml_text(entry);

    for (unsigned version = 1; version <= 3; version++) {
        AUTO(drop_str) char *table = containerd_registry_table(version);
        AUTO(drop_str) char *key = xformat("%s" DOT "config_path", table);
        const char *value = toml_text(toml_find(toml, key));
        bool is_ours = is_our_value(value, toml_text(toml_find(earlier, key)), main_value);

        if (value && strchr(value, ':') && toml_is_true(toml_find(toml, local)) &&
            !toml_is_true(toml_find(earlier, local)) &&
            !toml_revert(toml, earlier, LOCAL_PULL_TABLE, LOCAL_PULL_KEY))
            return false;
        if (is_ours && !toml_revert(toml, earlier, table, "config_path"))
            return false;
        if (version == 1 && !main_value)
            main_value = toml_text(toml_find(earlier, key));
    }

    /* Settings that others have added need the `version` that we gave a blank file. */
    return earlier->count || toml->count != 1 || !toml_member(toml, NULL, "version") ||
           toml_replace(toml, toml_remove(toml, toml->entries));
}

static bool revert_to(struct toml *toml, const char *backup, const struct toml *main_file)
{
    AUTO(toml_drop) struct toml earlier = { 0 };

    return toml_replace(&earlier, xstrdup(backup)) && revert_keys(toml, &earlier, main_file);
}

static void undo_file(struct setup *setup, const char *file, const struct toml *main_file)
{
    AUTO(strings_drop) struct strings backups = { 0 };
    AUTO(toml_drop) struct toml toml = { 0 };
    struct file_change *change = setup_open(setup, file);

    if (!change || !change->before)
        return;
    change_read_backups(change, &backups);

    const char *unmarked = text_after(change->before, CREATED_LINE);
    if (unmarked || (!backups.count && text_after(change->before, CREATED_BY_FIRST_RELEASE)))
        strings_add(&backups, "");
    if (!backups.count || !change_read_toml(change, &toml))
        return;
    if (unmarked)
        toml_replace(&toml, xstrdup(unmarked));

    /* The newest backup is the file as someone else last left it, unless a later run of ours made
     * it only to turn on parallel unpacking. */
    bool had_unpacks = containerd_unpack_revert(&toml, &backups);
    AUTO(drop_secret) char *before = xstrdup(toml.text);
    bool ok = revert_to(&toml, backups.items[0], main_file);

    if (ok && had_unpacks && backups.count > 1 && text_equal(before, toml.text))
        ok = revert_to(&toml, backups.items[1], main_file);
    if (ok)
        change_restore(change, xstrdup(toml.text));
    else
        change_refuse(change, "config_path cannot be taken out by changing whole lines");
}

void containerd_config_undo(const struct containerd_config *config, struct setup *setup)
{
    AUTO(toml_drop) struct toml main_file = { 0 };

    remove_other_drop_ins(config, setup);
    undo_file(setup, CONTAINERD_MAIN_FILE, &main_file);
    toml_replace(&main_file, root_text(setup->root, CONTAINERD_MAIN_FILE));
    for (size_t i = 1; i < config->files.count; i++)
        undo_file(setup, config->files.items[i], &main_file);
}
