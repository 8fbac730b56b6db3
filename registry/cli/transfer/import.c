#include "registry/cli/transfer/import.h"

#include <unistd.h>

#include "common/oci/storage_folder.h"
#include "registry/cli/output.h"
#include "registry/cli/transfer/remote.h"

static bool check_name(const char *name, struct error *err)
{
    struct reference reference;
    struct repo repo;

    return image_parse(name, &repo, &reference, err) &&
           (!reference.digest.algorithm || fail(err, ERR_INVALID, "it cannot have a digest"));
}

static int import_path(struct client *client, const char *path, const char *name, bool as_json)
{
    AUTO(drop_str) char *folder = text_equal(path, "-") ? NULL : storage_folder_find(path);

    if (folder && name)
        return usage_error(&import_command, "--name is for archives; a registry keeps its names");
    return folder ? import_folder(client, folder, as_json)
                  : import_archive(client, path, name, as_json);
}

static int run(const struct command *command, int argc, char **argv)
{
    AUTO(client_drop) struct client client = { 0 };
    const char *name = NULL;
    bool as_json = false;
    const struct flag flags[] = {
        { "name", "NAME", "a repository or an image name, instead of the archive's own", &name },
        { "json", NULL, "print one JSON object per image or repository", .given = &as_json },
        CLIENT_FLAGS(&client),
        { 0 },
    };
    int first = options_parse(command, flags, argc, argv), status = EXIT_DONE;
    struct error err;

    if (first == argc)
        return usage_error(command, "name an archive or a folder, or - for standard input");
    for (int i = first; i < argc; i++)
        if (text_equal(argv[i], "-") && isatty(STDIN_FILENO))
            return usage_error(command, "standard input is a terminal; pipe an archive into it");
    if (name && !check_name(name, &err))
        return usage_error(command, "--name: %s", make_printable(error_message(&err).text));
    if (!client_open(&client, &err))
        return usage_error(command, "%s", error_message(&err).text);
    client.timeout = REMOTE_TIMEOUT;
    for (int i = first; i < argc; i++) {
        int result = import_path(&client, argv[i], name, as_json);

        status = MAX(status, result);
    }
    return finish_output(status);
}

const struct command import_command = {
    .name = "import",
    .summary = "add images from an archive, or from the folder of a registry:2",
    .arguments = "[--name NAME] PATH...",
    .help = "PATH is an OCI layout or a docker save archive: a folder, or a tar file that may be\n"
            "compressed, or - for standard input. Its images are served under their own names\n"
            "without asking an upstream, and are never evicted.\n\n"
            "PATH may also be the storage folder of a registry:2, which is not changed. If that\n"
            "import is cut short, run it again.\n" CLIENT_LOGIN_HELP "\n\n"
            "Example: stowage import k3s-airgap-images-amd64.tar.zst",
    .run = run,
};
