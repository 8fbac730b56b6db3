#include "registry/cli/batch.h"

#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/oci/platform.h"
#include "registry/cli/output.h"

static void drop_file(FILE **file)
{
    if (*file && *file != stdin)
        fclose(*file);
}

static bool read_bytes(const char *path, struct buf *out, struct error *err)
{
    AUTO(drop_file) FILE *file = text_equal(path, "-") ? stdin : fopen(path, "re");
    char piece[16 * KIB];
    size_t count;

    buf_add_str(out, "");
    while (file && out->length <= IMAGE_LIST_MAX_SIZE &&
           (count = fread(piece, 1, sizeof piece, file)))
        buf_add(out, piece, count);
    if (!file || ferror(file))
        return fail_errno(err, "reading %s", path);
    return out->length <= IMAGE_LIST_MAX_SIZE || fail(err, ERR_TOO_LARGE,
                                                      "the list is larger than the limit of %s" FIX
                                                      "give it in parts, or the names alone",
                                                      human_size(IMAGE_LIST_MAX_SIZE).text);
}

/* Compose takes variables from this file too, so the environment alone could give another image. */
static bool has_env_file_beside(const char *path)
{
    AUTO(drop_str) char *copy = xstrdup(path);
    AUTO(drop_str) char *env_file = xformat("%s/.env", dirname(copy));

    return access(env_file, F_OK) == 0;
}

static bool read_list(const char *path, struct image_list *images, struct error *err)
{
    AUTO(buf_drop) struct buf bytes = { 0 };

    if (!read_bytes(path, &bytes, err))
        return false;

    struct image_file file = {
        .origin = text_equal(path, "-") ? "standard input" : path,
        .bytes = bytes.data,
        .length = bytes.length,
        .lookup = has_env_file_beside(path) ? NULL : getenv,
    };
    return image_list_add_file(images, &file, err);
}

/* "pods.yaml" is a valid name on Docker Hub, but the user almost certainly meant the file. */
static bool check_not_a_file(const char *argument, struct error *err)
{
    const char *extension = strrchr(argument, '.') ?: "";
    bool is_list = text_equal(extension, ".yaml") || text_equal(extension, ".yml") ||
                   text_equal(extension, ".json") || text_equal(extension, ".txt");

    return !is_list || access(argument, F_OK) < 0 ||
           fail(err, ERR_INVALID,
                "%s is a file" FIX "to read images from it, write --file before it", argument);
}

bool batch_images(char **arguments, const struct strings *lists, struct image_list *images,
                  struct error *err)
{
    for (; *arguments; arguments++)
        if (!(text_equal(*arguments, "-") ? read_list("-", images, err)
                                          : check_not_a_file(*arguments, err) &&
                                                image_list_add_argument(images, *arguments, err)))
            return false;
    for (size_t i = 0; i < lists->count; i++)
        if (!read_list(lists->items[i], images, err))
            return false;
    return images->names.count || fail(err, ERR_INVALID, "no image was named");
}

bool batch_platforms(const struct strings *flags, json_t *platforms, struct error *err)
{
    struct platform platform;

    for (size_t i = 0; i < flags->count; i++) {
        for (char *rest = flags->items[i]; rest;) {
            if (!platform_parse(text_trim(strsep(&rest, ",")), &platform, err))
                return false;
            json_array_append_new(platforms, json_string(platform.text));
        }
    }
    return json_array_size(platforms) <= PLATFORM_MAX_COUNT ||
           fail(err, ERR_INVALID, "name at most %d platforms, or all", PLATFORM_MAX_COUNT);
}

static int send_all(const struct batch *batch, struct client *client, const struct strings *images,
                    json_t *platforms, bool as_json)
{
    size_t failures = 0, tried = 0;

    for (bool give_up = false; tried < images->count && !give_up; tried++) {
        const char *image = images->items[tried];
        json_auto_t *request = json_pack("{ss sO*}", "image", image, "platforms", platforms);
        struct error err;
        json_auto_t *result = batch->send(client, batch->path, request, &err);

        if (!result) {
            fprintf(stderr, "stowage: %s: %s\n", image, error_message(&err).text);
            result =
                json_pack("{ss so}", "image", image, "error", json_text(error_message(&err).text));
            give_up = client_is_unusable(client, &err);
            failures++;
        } else if (!as_json) {
            batch->print(result);
        }
        if (as_json)
            print_json_line(result);
        fflush(stdout);
    }
    if (tried < images->count)
        fprintf(stderr, "stowage: %zu more were not tried\n", images->count - tried);
    else if (failures && images->count > 1)
        fprintf(stderr, "stowage: %zu of %zu images failed\n", failures, images->count);
    return finish_output(failures ? EXIT_FAILED : EXIT_DONE);
}

int batch_run(const struct command *command, int argc, char **argv)
{
    const struct batch *batch = command->batch;
    AUTO(client_drop) struct client client = { 0 };
    AUTO(strings_drop) struct strings lists = { 0 };
    AUTO(strings_drop) struct strings platform_flags = { 0 };
    AUTO(image_list_drop) struct image_list images = { .for_removal = batch->removes };
    json_auto_t *platforms = batch->takes_platforms ? json_array() : NULL;
    bool as_json = false;
    const struct flag flags[] = {
        BATCH_FILE_FLAG(&lists),
        { "json", NULL, "print one JSON object per image, each on a line", .given = &as_json },
        CLIENT_FLAGS(&client),
        { platforms ? "platform" : NULL, "LIST",
          "such as linux/arm64,linux/arm/v7, or all (default: the server's)",
          .list = &platform_flags },
        { 0 },
    };
    int first = options_parse(command, flags, argc, argv);
    struct error err;

    if (!batch_platforms(&platform_flags, platforms, &err) ||
        !batch_images(argv + first, &lists, &images, &err) || !client_open(&client, &err))
        return usage_error(command, "%s", make_printable(error_message(&err).text));
    return send_all(batch, &client, &images.names, platforms, as_json);
}
