#include "registry/config/paths.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *folder_variable(const char *name)
{
    const char *value = getenv(name);

    return value && *value == '/' ? value : NULL;
}

char *path_absolute(const char *folder, const char *text, struct error *err)
{
    AUTO(drop_str) char *working = NULL;

    if (*text == '/')
        return xstrdup(text);
    if (text_after(text, "~/") && folder_variable("HOME"))
        return xformat("%s%s", folder_variable("HOME"), text + 1);
    if (!folder)
        folder = working = getcwd(NULL, 0);
    if (!folder) {
        error_set_errno(err, "finding the working folder");
        return NULL;
    }
    while (text_after(text, "./"))
        text += 2;
    return xformat("%s%s%s", folder, text_ends_with(folder, "/") ? "" : "/", text);
}

static bool is_folder(const char *path)
{
    struct stat st;

    return stat(path, &st) == 0 && S_ISDIR(st.st_mode);
}

static bool check_folder(char *path, struct error *err)
{
    for (size_t n = strlen(path); n > 1 && path[n - 1] == '/'; n--)
        path[n - 1] = '\0';
    if (access(path, F_OK) == 0 && !is_folder(path))
        return fail(err, ERR_INVALID, "%s is a file" FIX "name a folder", path);
    return true;
}

static bool check_file(const char *path, int mode, struct error *err)
{
    if (is_folder(path))
        return fail(err, ERR_INVALID, "%s is a folder" FIX "name a file", path);
    if (access(path, mode) == 0)
        return true;
    if (errno == ENOENT)
        return fail(err, ERR_INVALID, "%s does not exist" FIX "create it or correct the path",
                    path);
    return fail(err, ERR_INVALID, "user %u cannot %s %s (%s)" FIX "check its path, owner and mode",
                getuid(), mode == X_OK ? "run" : "read", path, strerrordesc_np(errno));
}

static char *docker_config_in(const char *folder)
{
    AUTO(drop_str) char *secret = xformat("%s/.dockerconfigjson", folder);

    return access(secret, F_OK) == 0 ? TAKE(secret) : xformat("%s/config.json", folder);
}

/* A key, a hash or a JSON login, pasted in place of its file's name. */
static bool looks_like_content(const char *text)
{
    return strpbrk(text, "\r\n\033") || strstr(text, "-----BEGIN") || strstr(text, ":$") ||
           strstr(text, "password:") || text_after(text, "LS0tLS1CRUdJT") || *text == '{';
}

static bool check_written(const char *text, struct error *err)
{
    if (looks_like_content(text))
        return fail(err, ERR_INVALID,
                    "this looks like a file's content" FIX "save it and give the path");
    if (strstr(text, "://"))
        return fail(err, ERR_INVALID, "this looks like a URL" FIX "give a path on this machine");
    return true;
}

static bool check_usable(char *path, const char *text, enum path_type type, struct error *err)
{
    if (type == PATH_FOLDER)
        return check_folder(path, err);
    if (type == PATH_PASSWORD && *text != '/' && access(path, F_OK) < 0)
        return fail(err, ERR_INVALID,
                    "no such file beside the config file" FIX
                    "correct the path, or use the key password for the password itself");
    return check_file(path, type == PATH_HELPER ? X_OK : R_OK, err);
}

char *path_resolve(const char *folder, const char *text, enum path_type type, struct error *err)
{
    if (!check_written(text, err))
        return NULL;
    if (type == PATH_HELPER && !strchr(text, '/')) {
        const char *name = text_after(text, "docker-credential-");

        return xstrdup(name ? name : text);
    }

    AUTO(drop_str) char *path = path_absolute(folder, text, err);
    if (path && type == PATH_DOCKER_CONFIG && is_folder(path)) {
        AUTO(drop_str) char *outer = path;

        path = docker_config_in(outer);
    }
    return path && check_usable(path, text, type, err) ? TAKE(path) : NULL;
}

char *path_default_data_dir(struct error *err)
{
    const char *state = folder_variable("STATE_DIRECTORY");
    const char *data = folder_variable("XDG_DATA_HOME"), *home = folder_variable("HOME");

    if (state) /* systemd joins several with colons */
        return must(strndup(state, strcspn(state, ":")));
    if (geteuid() == 0)
        return xstrdup("/var/lib/stowage");
    if (data)
        return xformat("%s/stowage", data);
    if (home)
        return xformat("%s/.local/share/stowage", home);
    error_set(err, ERR_INVALID,
              "there is no data folder, as HOME is unset" FIX "set data_dir or STOWAGE_DATA_DIR");
    return NULL;
}
