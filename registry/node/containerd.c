/* containerd: a hosts.toml for each upstream, in the folders that config_path names. */
#include <string.h>

#include "registry/node/block.h"
#include "registry/node/containerd_config.h"
#include "registry/node/hosts_file.h"

/* Relative, so that `ctr --hosts-dir` finds it wherever the folder is mounted. */
#define CA_PATH "../" CA_FILE_NAME

struct hosts_planner {
    const struct mirror *mirror;
    struct setup *setup;
    const char *ca;
    struct strings folders; /* in the order in which containerd tries them */
    struct strings used;    /* those of them that we write into */
};

static void hosts_planner_drop(struct hosts_planner *planner)
{
    strings_drop(&planner->folders);
    strings_drop(&planner->used);
}

static void put_ca(struct setup *setup, const char *folder, const char *ca)
{
    AUTO(drop_str) char *path = xformat("%s/" CA_FILE_NAME, folder);

    setup_put(setup, path, ca);
}

static void plan_file(struct hosts_planner *planner, const char *folder, const char *host)
{
    const struct mirror *mirror = planner->mirror;
    AUTO(drop_str) char *file = hosts_file_path(planner->setup->root, folder, host);

    strings_add(&planner->used, folder);
    put_ca(planner->setup, folder, planner->ca);
    hosts_plan(mirror, planner->setup,
               (struct hosts_entry){ file, CA_PATH, text_equal(host, mirror->address) });
}

static bool has_host(const char *root, const char *folder, const char *host)
{
    AUTO(drop_str) char *found = hosts_find_folder(root, folder, host);

    return found;
}

/* Whether _default holds settings or certificates that are not ours. */
static bool has_own_default(const char *root, const char *folder)
{
    AUTO(drop_str) char *file = hosts_file_path(root, folder, ANY_HOST_FOLDER);
    AUTO(drop_secret) char *text = root_text(root, file);
    AUTO(drop_str) char *certificates = hosts_loose_certificates(root, file);

    return (text && !block_is_all(text)) || *certificates;
}

/* Edits the file that already applies to the host, because a new folder would override it. */
static void plan_host(struct hosts_planner *planner, const char *host)
{
    const char *root = planner->setup->root;

    for (size_t i = 0; i < planner->folders.count; i++) {
        const char *folder = planner->folders.items[i];
        bool has_folder = has_host(root, folder, host);

        if (!has_folder && !has_own_default(root, folder))
            continue;
        plan_file(planner, folder,
                  has_folder || text_equal(host, planner->mirror->address) ? host
                                                                           : ANY_HOST_FOLDER);
        return;
    }
    plan_file(planner, planner->folders.items[0], host);
}

/* The host that a subfolder is named for. A port may be spelled "_5000_". */
static char *host_of_folder(const char *path)
{
    char *host = xstrdup(strrchr(path, '/') + 1);

    if (text_ends_with(host, "_")) {
        host[strlen(host) - 1] = '\0';

        char *separator = strrchr(host, '_');
        if (separator)
            *separator = ':';
    }
    return host;
}

/* _default does not apply to a host with its own folder, so that folder must name Stowage. */
static void plan_matching_hosts(struct hosts_planner *planner, const char *folder)
{
    AUTO(strings_drop) struct strings paths = { 0 };

    root_list(planner->setup->root, folder, "[!._]*", &paths);
    for (size_t i = 0; i < paths.count; i++) {
        AUTO(drop_str) char *host = host_of_folder(paths.items[i]);
        AUTO(drop_str) char *self = xformat("%s/hosts.toml", paths.items[i]);
        AUTO(drop_secret) char *text = root_text(planner->setup->root, self);
        AUTO(strings_drop) struct strings files = { 0 };

        root_list(planner->setup->root, paths.items[i], "*", &files);
        if (files.count && !(text && block_is_all(text)) &&
            text_matches_any(&planner->mirror->patterns, host))
            plan_file(planner, folder, host);
    }
}

/* containerd stops at the first _default, so a new one goes into the last folder. */
static void plan_patterns(struct hosts_planner *planner)
{
    for (size_t i = 0; i < planner->folders.count; i++) {
        const char *folder = planner->folders.items[i];

        plan_matching_hosts(planner, folder);
        if (i + 1 == planner->folders.count ||
            has_host(planner->setup->root, folder, ANY_HOST_FOLDER)) {
            plan_file(planner, folder, ANY_HOST_FOLDER);
            break;
        }
    }
    setup_note(planner->setup,
               "Patterns such as %s go through " ANY_HOST_FOLDER ", which needs containerd "
               "1.6.17; Stowage is asked for other hosts too, and declines at once",
               planner->mirror->patterns.items[0]);
}

static bool plan(UNUSED const struct runtime *runtime, const struct mirror *mirror,
                 struct setup *setup, UNUSED struct error *err)
{
    AUTO(containerd_config_drop) struct containerd_config config = { .skips_drop_ins = true };
    AUTO(hosts_planner_drop)
    struct hosts_planner planner = { mirror, setup, mirror_shared_ca(mirror) };
    struct error problem;
    bool is_read = containerd_config_read(setup->root, &config, &problem);

    containerd_config_folders(&config, &planner.folders);
    plan_host(&planner, mirror->address);
    for (size_t i = 0; i < mirror->aliases.count; i++) {
        AUTO(drop_str) char *url = NULL;
        struct mirror alias = mirror_alias(mirror, i, &url);

        planner.mirror = &alias;
        plan_host(&planner, alias.address);
        planner.mirror = mirror;
    }
    for (size_t i = 0; i < mirror->hosts.count; i++)
        plan_host(&planner, mirror->hosts.items[i]);
    if (mirror->patterns.count)
        plan_patterns(&planner);

    /* The remaining files are for upstreams or addresses that Stowage no longer has. */
    for (size_t i = 0; i < planner.folders.count; i++) {
        hosts_plan_removals(setup, planner.folders.items[i], false);
        if (!strings_contain(&planner.used, planner.folders.items[i]))
            put_ca(setup, planner.folders.items[i], NULL);
    }
    containerd_config_plan(&config, is_read ? NULL : &problem, setup);
    if (is_read && mirror->parallel_unpack)
        containerd_unpack_plan(&config, setup);
    return true;
}

/* The folders that may hold our files, even if config_path has changed since or cannot be read. */
static void list_our_folders(const char *root, struct containerd_config *config,
                             struct strings *out)
{
    struct error ignored;

    containerd_config_read(root, config, &ignored);
    containerd_config_folders(config, out);
    strings_add(out, DEFAULT_HOSTS_FOLDER);
}

static void suspend(struct setup *setup)
{
    AUTO(containerd_config_drop) struct containerd_config config = { 0 };
    AUTO(strings_drop) struct strings folders = { 0 };

    list_our_folders(setup->root, &config, &folders);
    for (size_t i = 0; i < folders.count; i++)
        hosts_plan_removals(setup, folders.items[i], true);
}

static void undo(UNUSED const struct runtime *runtime, struct setup *setup)
{
    AUTO(containerd_config_drop) struct containerd_config config = { .skips_drop_ins = true };
    AUTO(strings_drop) struct strings folders = { 0 };

    list_our_folders(setup->root, &config, &folders);
    for (size_t i = 0; i < folders.count; i++)
        hosts_plan_removals(setup, folders.items[i], false);
    for (size_t i = 0; i < folders.count && !setup_is_refused(setup); i++)
        put_ca(setup, folders.items[i], NULL);
    containerd_config_undo(&config, setup);
}

/* The hosts.toml that containerd would try in `folders`, whether or not it exists; or NULL. */
static char *applicable_file(const struct inspection *inspection, const char *folders)
{
    AUTO(drop_str) char *copy = xstrdup(folders);

    for (char *rest = copy, *folder; (folder = strsep(&rest, ":"));) {
        if (!*folder)
            continue;

        AUTO(drop_str)
        char *own = hosts_find_folder(inspection->root, folder, inspection->repo->host);
        AUTO(drop_str) char *any = hosts_find_folder(inspection->root, folder, ANY_HOST_FOLDER);

        if (own || any)
            return xformat("%s/hosts.toml", own ? own : any);
    }
    return NULL;
}

static bool inspect_bare_folder(struct inspection *inspection, const char *file)
{
    AUTO(drop_str) char *folder = path_beside(file, ".");
    AUTO(drop_str) char *parent = path_beside(file, "..");
    AUTO(strings_drop) struct strings other_files = { 0 };

    root_list(inspection->root, folder, "*.toml", &other_files);
    if (other_files.count)
        return inspection_fail(inspection, "rename it to hosts.toml", "%s is never read",
                               other_files.items[0]);

    struct endpoint *endpoint = inspection_add(inspection, folder, inspection->repo->host);
    return endpoint && inspection_trust_folder(inspection, endpoint, parent);
}

static bool inspect_old_mirrors(struct inspection *inspection,
                                const struct containerd_config *config)
{
    AUTO(toml_drop) struct toml toml = { 0 };
    const char *hosts[] = { inspection->repo->host, "*" };

    if (!inspection_read_toml(inspection, config->mirrors_file, &toml))
        return false;
    for (size_t i = 0; i < LENGTH(hosts) && !inspection->count; i++) {
        AUTO(drop_str)
        char *path = xformat("%s" DOT "mirrors" DOT "%s" DOT "endpoint", config->table, hosts[i]);
        const struct toml_entry *urls = toml_find(&toml, path);

        for (size_t j = 0; urls && j < urls->values.count; j++) {
            struct endpoint *endpoint =
                inspection_add(inspection, config->mirrors_file, urls->values.items[j]);
            if (!endpoint)
                return false;

            AUTO(drop_str)
            char *tls = xformat("%s" DOT "configs" DOT "%s" DOT "tls", config->table,
                                endpoint->url.authority);
            const struct toml_entry *table = toml_find(&toml, tls);
            const char *ca = table ? toml_text(toml_member(&toml, table, "ca_file")) : NULL;

            endpoint->sends_ns = true;
            endpoint->skip_verify =
                table && toml_is_true(toml_member(&toml, table, "insecure_skip_verify"));
            if (ca && *ca && !inspection_trust(inspection, endpoint, ca))
                return false;
        }
    }
    return true;
}

static bool inspect(UNUSED const struct runtime *runtime, struct inspection *inspection)
{
    AUTO(containerd_config_drop) struct containerd_config config = { 0 };
    struct error err;

    if (!containerd_config_read(inspection->root, &config, &err))
        return inspection_fail(inspection, "correct that file", "containerd cannot load %s: %s",
                               config.file, error_message(&err).text);
    if (!containerd_config_check(&config, inspection))
        return false;

    AUTO(drop_str) char *file = config.setting ? applicable_file(inspection, config.setting) : NULL;
    AUTO(drop_str) char *usual = applicable_file(inspection, DEFAULT_HOSTS_FOLDER);
    if (file)
        return root_has(inspection->root, file) ? hosts_inspect(inspection, file)
                                                : inspect_bare_folder(inspection, file);
    if (usual && root_has(inspection->root, usual))
        return config.setting
                   ? inspection_fail(inspection, NULL, "%s is never read: config_path in %s is %s",
                                     usual, config.setting_file, config.setting)
                   : inspection_fail(inspection, NULL,
                                     "%s is never read: %s sets no config_path, which has no "
                                     "default before containerd 2.2",
                                     usual, config.file);
    return !config.mirrors_file || inspect_old_mirrors(inspection, &config);
}

const struct runtime containerd_runtime = {
    .name = "containerd",
    .restart = "systemctl restart containerd",
    .markers = { "/etc/containerd", "/var/lib/containerd" },
    .services = { "containerd" },
    .start_file = DEFAULT_SOCKET,
    .plan = plan,
    .undo = undo,
    .suspend = suspend,
    .inspect = inspect,
    .ask = containerd_ask,
};
