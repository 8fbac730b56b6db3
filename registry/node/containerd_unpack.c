/* Parallel unpacking: turns it on in containerd's config, and finds what would keep it off. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "common/findings.h"
#include "registry/node/containerd_config.h"
#include "registry/node/daemon_socket.h"

#define TRANSFER_TABLE "plugins" DOT "io.containerd.transfer.v1.local"
#define UNPACKS_KEY "max_concurrent_unpacks"
#define UNPACKS "4"

/* It tells our value from the same one set by someone else. */
#define MARK " # Set by stowage node-config."

#define VERSION_CALL "/containerd.services.version.v1.Version/Version"
#define GRPC_FRAME_HEAD 5

/* With any of these, the CRI plugin pulls by itself, one layer at a time, and not through the
 * transfer service. The list is CheckLocalImagePullConfigs in containerd 2.3. */
static const struct serial_setting {
    const char *key;
    const char *usual; /* the value that does no harm; NULL for a table, which must be empty */
    bool in_subtable;  /* before config version 3, it is in the plugin's table `containerd` */
} serial_settings[] = {
    { LOCAL_PULL_KEY, "false" },
    { "discard_unpacked_layers", "false", true },
    { "disable_snapshot_annotations", "true", true },
    { "max_concurrent_downloads", "3" },
    { "image_pull_with_sync_fs", "false" },
    { "registry" DOT "mirrors" },
    { "registry" DOT "configs" },
    { "registry" DOT "auths" },
};

/* The value that applies, and the file that has it; or NULLs. */
struct found_value {
    char *text;
    const char *file;
};

struct unpack_settings {
    struct found_value unpacks, snapshotter, serial[LENGTH(serial_settings)];
};

static void unpack_settings_drop(struct unpack_settings *settings)
{
    free(settings->unpacks.text);
    free(settings->snapshotter.text);
    for (size_t i = 0; i < LENGTH(serial_settings); i++)
        free(settings->serial[i].text);
}

static void read_value(const char *file, const struct toml *toml, const char *path,
                       struct found_value *out)
{
    const char *text = toml_below(toml, path) ? "" : toml_text(toml_find(toml, path));

    if (text) {
        free(out->text);
        *out = (struct found_value){ xstrdup(text), file };
    }
}

/* containerd reads the table of version 3 in any file, and copies that of an older one over it.
 * It copies the keys of the old subtable only if that has `runtimes` too. */
static void read_cri_value(const char *file, const struct toml *toml, unsigned version,
                           const struct serial_setting *setting, struct found_value *out)
{
    AUTO(drop_str) char *path = xformat(LOCAL_PULL_TABLE DOT "%s", setting->key);
    AUTO(drop_str)
    char *old_path = xformat("%s" DOT "%s%s", containerd_cri_table(version),
                             setting->in_subtable ? "containerd" DOT : "", setting->key);
    AUTO(drop_str)
    char *runtimes_path =
        xformat("%s" DOT "containerd" DOT "runtimes", containerd_cri_table(version));

    read_value(file, toml, path, out);
    if (version < 3 && !text_equal(setting->key, LOCAL_PULL_KEY) &&
        (!setting->in_subtable || toml_find(toml, runtimes_path) ||
         toml_below(toml, runtimes_path)))
        read_value(file, toml, old_path, out);
}

static void read_settings(const char *root, const struct containerd_config *config,
                          struct unpack_settings *out)
{
    static const struct serial_setting snapshotter = { "snapshotter", .in_subtable = true };

    for (size_t i = 0; i < config->files.count; i++) {
        const char *file = config->files.items[i];
        AUTO(toml_drop) struct toml toml = { 0 };
        uint64_t version = config->version;

        if (!toml_replace(&toml, root_text(root, file)))
            continue;
        text_to_number(toml_text(toml_member(&toml, NULL, "version")) ?: "", &version);
        if (version < 1 || version > NEWEST_CONFIG_VERSION)
            continue;
        read_value(file, &toml, TRANSFER_TABLE DOT UNPACKS_KEY, &out->unpacks);
        read_cri_value(file, &toml, (unsigned)version, &snapshotter, &out->snapshotter);
        for (size_t j = 0; j < LENGTH(serial_settings); j++)
            read_cri_value(file, &toml, (unsigned)version, &serial_settings[j], &out->serial[j]);
    }
}

static bool is_on(const struct unpack_settings *settings)
{
    uint64_t unpacks;

    return text_to_number(settings->unpacks.text ?: "", &unpacks) && unpacks > 1;
}

/* Fails if Kubernetes' pulls would unpack one layer at a time whatever the transfer service does.
 */
static bool check_cri_settings(const struct containerd_config *config,
                               const struct unpack_settings *settings, struct error *why)
{
    const char *snapshotter = settings->snapshotter.text;

    if (config->setting && strchr(config->setting, ':'))
        return fail(why, ERR_MISCONFIGURED,
                    "config_path in %s lists several folders, which needs " LOCAL_PULL_KEY
                    ", and with that Kubernetes' pulls unpack one layer at a time" FIX
                    "keep one folder, remove " LOCAL_PULL_KEY ", and restart containerd",
                    config->setting_file);
    for (size_t i = 0; i < LENGTH(serial_settings); i++) {
        const struct found_value *value = &settings->serial[i];
        AUTO(drop_str) char *name = xstrdup(serial_settings[i].key);

        if (!value->text || text_equal(value->text, serial_settings[i].usual))
            continue;
        if (strchr(name, *DOT))
            *strchr(name, *DOT) = '.';
        return fail(why, ERR_MISCONFIGURED,
                    "%s sets `%s` for the CRI plugin, so Kubernetes' pulls unpack one layer at a "
                    "time" FIX "remove that setting, and restart containerd",
                    value->file, name);
    }
    return !snapshotter || !*snapshotter || text_equal(snapshotter, "overlayfs") ||
           text_equal(snapshotter, "erofs") ||
           fail(why, ERR_MISCONFIGURED,
                "%s chooses the snapshotter %s, which unpacks one layer at a time" FIX
                "use overlayfs, and restart containerd",
                settings->snapshotter.file, snapshotter);
}

enum unpack_support containerd_unpack_support(const char *version)
{
    uint64_t major, minor, patch;

    version += *version == 'v';
    if (!text_scan_number(&version, &major) || *version++ != '.' ||
        !text_scan_number(&version, &minor) || *version++ != '.' ||
        !text_scan_number(&version, &patch))
        return UNPACK_UNKNOWN;
    if (major < 2 || (major == 2 && minor < 2))
        return UNPACK_MISSING;
    if (major == 2 &&
        (minor == 2 ? patch < 3 : minor == 3 && !patch && text_after(version, "-beta.0")))
        return UNPACK_BROKEN;
    return UNPACK_WORKS;
}

/* Asks the running containerd. `why` explains any result but UNPACK_WORKS. */
static enum unpack_support ask_support(const char *root, const struct containerd_config *config,
                                       struct error *why)
{
    AUTO(buf_drop) struct buf message = { 0 };
    AUTO(buf_drop) struct buf reply = { 0 };
    struct daemon_request request = { root, config->socket ?: DEFAULT_SOCKET, VERSION_CALL,
                                      &message };

    buf_add_str(&message, "");

    /* The version is field 1 of the reply: a tag, one byte of length, and the text. */
    const char *body = daemon_call(request, &reply, why) == RUNNING_CURRENT
                           ? strstr(reply.data, "\r\n\r\n")
                           : NULL;
    size_t at = body ? (size_t)(body - reply.data) + strlen("\r\n\r\n") + GRPC_FRAME_HEAD : 0;
    AUTO(drop_str)
    char *version = body && at + 2 < reply.length && reply.data[at] == 0x0a
                        ? xformat("%.*s", reply.data[at + 1] & 0x7f, reply.data + at + 2)
                        : xstrdup("");
    enum unpack_support support = containerd_unpack_support(version);

    if (support == UNPACK_UNKNOWN)
        error_set(why, ERR_IO,
                  "it needs containerd 2.2.3, and no containerd on %s told its version" FIX
                  "run this as root while containerd is running",
                  request.socket);
    else
        error_set(why, ERR_MISCONFIGURED, "containerd %s %s" FIX "upgrade to 2.2.3 or later",
                  version,
                  support == UNPACK_BROKEN ? "keeps deleted files when it unpacks in parallel"
                                           : "unpacks one layer at a time");
    return support;
}

/* The change that the plan has for the main file already, or a new one. */
static struct file_change *open_main_file(struct setup *setup)
{
    for (size_t i = 0; i < setup->count; i++)
        if (text_equal(setup->changes[i]->path, CONTAINERD_MAIN_FILE))
            return setup->changes[i];
    return setup_open(setup, CONTAINERD_MAIN_FILE);
}

static void turn_on(struct setup *setup)
{
    struct file_change *change = open_main_file(setup);
    AUTO(toml_drop) struct toml toml = { 0 };
    struct buf lines = { 0 };

    if (!change || change->refusal)
        return;

    /* If the file has config_path already, that is not among the lines to add. */
    buf_printf(&lines, "%s", change_is_needed(change) ? change->lines ?: "" : "");
    toml_add_header(&lines, TRANSFER_TABLE);
    buf_add_str(&lines, "  " UNPACKS_KEY " = " UNPACKS "\n");
    free(change->lines);
    change->lines = buf_take(&lines);
    change->needs_restart = change->is_unverifiable = true;

    if (toml_replace(&toml, xstrdup(change->after ?: "")) &&
        toml_replace(&toml, toml_set(&toml, TRANSFER_TABLE, UNPACKS_KEY, UNPACKS MARK)))
        change_set(change, xstrdup(toml.text));
    else
        change_refuse(change, "its table of the transfer service is written inline or with dotted "
                              "keys");
}

static bool may_turn_on(const char *root, const struct containerd_config *config,
                        const struct unpack_settings *settings, struct error *why)
{
    const char *file = settings->unpacks.file ?: CONTAINERD_MAIN_FILE;

    if (!text_equal(file, CONTAINERD_MAIN_FILE) || config->main_is_generated)
        return fail(why, ERR_MISCONFIGURED,
                    "%s decides it, and is %s" FIX "set `" UNPACKS_KEY " = " UNPACKS "` there",
                    file, text_equal(file, CONTAINERD_MAIN_FILE) ? "generated" : "an import");
    return !root || ask_support(root, config, why) == UNPACK_WORKS;
}

void containerd_unpack_plan(const struct containerd_config *config, struct setup *setup)
{
    AUTO(unpack_settings_drop) struct unpack_settings settings = { 0 };
    struct error why;

    read_settings(setup->root, config, &settings);
    if (!is_on(&settings)) {
        if (!may_turn_on(setup->root, config, &settings, &why)) {
            setup_note(setup, "Parallel unpacking stays off: %s", error_message(&why).text);
            return;
        }
        turn_on(setup);
    }
    if (!setup->root)
        setup_note(setup, "Set " UNPACKS_KEY " only on containerd 2.2.3 or later");
    if (!check_cri_settings(config, &settings, &why))
        setup_note(setup, "Parallel unpacking is on, but %s", error_message(&why).text);
}

bool containerd_unpack_revert(struct toml *toml, const struct strings *backups)
{
    const struct toml_entry *entry = toml_find(toml, TRANSFER_TABLE DOT UNPACKS_KEY);
    const char *rest = entry ? text_after(toml->text + entry->start, UNPACKS MARK) : NULL;
    AUTO(toml_drop) struct toml earlier = { 0 };

    if (!rest)
        return false;
    toml_replace(toml, xformat("%.*s%s", (int)entry->end, toml->text, rest));
    for (size_t i = 0; i <= backups->count; i++) {
        const char *text = i < backups->count ? backups->items[i] : "";

        if (!strstr(text, MARK) && toml_replace(&earlier, xstrdup(text)))
            break;
    }
    return toml_revert(toml, &earlier, TRANSFER_TABLE, UNPACKS_KEY);
}

static bool changed_since_start(const char *root, const struct containerd_config *config,
                                const char *file)
{
    struct error ignored;
    AUTO(drop_str) char *real_file = root_resolve(root, file, &ignored);
    AUTO(drop_str) char *socket = root_resolve(root, config->socket ?: DEFAULT_SOCKET, &ignored);
    struct stat changed, started;

    return real_file && socket && stat(real_file, &changed) == 0 && stat(socket, &started) == 0 &&
           (changed.st_mtim.tv_sec != started.st_mtim.tv_sec
                ? changed.st_mtim.tv_sec > started.st_mtim.tv_sec
                : changed.st_mtim.tv_nsec > started.st_mtim.tv_nsec);
}

void containerd_check_unpacking(const char *root, json_t *findings)
{
    AUTO(containerd_config_drop) struct containerd_config config = { 0 };
    AUTO(unpack_settings_drop) struct unpack_settings settings = { 0 };
    struct error why;

    if (!containerd_config_read(root, &config, &why))
        return;
    read_settings(root, &config, &settings);
    if (!is_on(&settings))
        return;

    const char *file = settings.unpacks.file;
    enum unpack_support support = ask_support(root, &config, &why);

    if (support == UNPACK_MISSING || support == UNPACK_BROKEN ||
        !check_cri_settings(&config, &settings, &why))
        step_warned(findings, "unpack", why.fix, UNPACKS_KEY " is set, but %s", why.cause);
    else if (support == UNPACK_UNKNOWN)
        step_skipped(findings, "unpack", why.fix, UNPACKS_KEY " is set, but %s", why.cause);
    else if (changed_since_start(root, &config, file))
        step_warned(findings, "unpack", "run `systemctl restart containerd`",
                    "%s has changed since containerd started, so it may not have " UNPACKS_KEY,
                    file);
    else
        step_passed(findings, "unpack", "by %s, containerd unpacks up to %s layers at a time", file,
                    settings.unpacks.text);
}
