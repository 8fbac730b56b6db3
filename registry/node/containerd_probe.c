/* Finds out whether the running containerd reads hosts.toml files.
 *
 * containerd 2.x does not report its config_path, and the times of files say too little. So the CRI
 * plugin is asked to pull from a made-up host, for which a hosts.toml exists during the call. The
 * host is port 0 of a loopback address, so the pull fails at once and sends nothing, and its error
 * shows whether the file was read. */
#include <string.h>
#include <unistd.h>

#include "common/file.h"
#include "registry/node/containerd_config.h"
#include "registry/node/daemon_socket.h"
#include "registry/node/hosts_file.h"

#define PROBE_HOST "127.0.0.1:0"
#define PROBE_IMAGE PROBE_HOST "/stowage-check:latest"
#define PROBE_MARKER "hosts-file-was-read"
#define PROBE_FILE_TEXT                                     \
    "server = \"http://" PROBE_HOST "/" PROBE_MARKER "\"\n" \
    "[host.\"http://" PROBE_HOST "/" PROBE_MARKER "\"]\n"

static enum running try_pull(const char *root, const char *socket, struct error *why)
{
    /* PullImageRequest { image: ImageSpec { image: PROBE_IMAGE } }; both are field 1. */
    const char tags[] = { 0x0a, sizeof PROBE_IMAGE + 1, 0x0a, sizeof PROBE_IMAGE - 1 };
    AUTO(buf_drop) struct buf message = { 0 };
    AUTO(buf_drop) struct buf reply = { 0 };

    buf_add(&message, tags, sizeof tags);
    buf_add_str(&message, PROBE_IMAGE);

    enum running state = daemon_call(
        (struct daemon_request){ root, socket, "/runtime.v1.ImageService/PullImage", &message },
        &reply, why);
    if (state == RUNNING_CRI_FAILED)
        error_set(why, ERR_MISCONFIGURED,
                  "containerd is running without its CRI plugin, which Kubernetes needs" FIX
                  "its log says whether the plugin is disabled or failed to load");
    if (state != RUNNING_CURRENT || strstr(reply.data, PROBE_MARKER))
        return state;
    if (strstr(reply.data, "failed to resolve"))
        return RUNNING_STALE;

    const char *said = strstr(reply.data, "grpc-message: ") ?: "";
    error_set(why, ERR_IO, "containerd did not try the pull (%.*s)", (int)strcspn(said, "\r"),
              said);
    return strstr(said, "not initialized") ? RUNNING_STOPPED : RUNNING_UNKNOWN;
}

static enum running probe_folder(const char *root, const char *socket, const char *folder,
                                 struct error *why)
{
    AUTO(drop_str) char *path = xformat("%s/" PROBE_HOST, folder);
    AUTO(drop_str) char *real = root_resolve(root, path, why);
    enum running state = RUNNING_UNKNOWN;

    if (!real)
        return state;

    AUTO(drop_str) char *file = xformat("%s/hosts.toml", real);
    if (file_make_folders(real, 0755, why) &&
        file_replace(file, PROBE_FILE_TEXT, strlen(PROBE_FILE_TEXT), 0644, why))
        state = try_pull(root, socket, why);
    unlink(file);
    rmdir(real);
    if (state == RUNNING_STALE)
        error_set(why, ERR_MISCONFIGURED,
                  "the running containerd does not read %s, so pulls bypass the cache; it takes "
                  "config_path only when it starts",
                  folder);
    return state;
}

enum running containerd_ask(UNUSED const struct runtime *runtime, struct running_query query,
                            struct error *why)
{
    AUTO(containerd_config_drop) struct containerd_config config = { 0 };
    AUTO(strings_drop) struct strings folders = { 0 };
    AUTO(drop_fd) UNUSED int lock = root_lock(query.root);
    enum running state = RUNNING_UNKNOWN;
    struct error ignored;

    containerd_config_read(query.root, &config, &ignored);
    containerd_config_folders(&config, &folders);

    const char *socket = config.socket ?: DEFAULT_SOCKET;
    if (!root_has(query.root, socket)) {
        /* containerd removes its socket when it stops, and leaves the folder. */
        if (!text_equal(socket, DEFAULT_SOCKET) || !root_has(query.root, "/run/containerd"))
            return RUNNING_UNKNOWN;
        error_set(why, ERR_IO, "containerd is not running: there is no %s", socket);
        return RUNNING_STOPPED;
    }
    for (size_t i = 0; i < folders.count; i++) {
        const char *folder = folders.items[i];
        AUTO(drop_str) char *ca = xformat("%s/" CA_FILE_NAME, folder);
        AUTO(drop_str) char *any = hosts_find_folder(query.root, folder, ANY_HOST_FOLDER);

        /* One folder shows whether the list is read. Those that hold our files are all tried. */
        if (root_has(query.root, state == RUNNING_CURRENT ? ca : folder)) {
            state = probe_folder(query.root, socket, folder, why);
            if (state != RUNNING_CURRENT || any)
                break;
        }
    }
    return state == RUNNING_CRI_FAILED && config.cri_disabled ? RUNNING_WITHOUT_CRI : state;
}
