#include "registry/cli/batch.h"

#include <stdio.h>
#include <string.h>

#include "common/platform.h"
#include "registry/cli/output.h"

#define MAX_LIST_SIZE (4 * MIB)
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

static bool add_image(struct strings *images, const char *text, struct error *err)
{
    struct reference reference;
    struct repo repo;

    if (!image_parse(text, &repo, &reference, err))
        return fail_context(err, "\"%.300s\"", text);
    strings_add(images, text);
    return true;
}

static void drop_file(FILE **file)
{
    if (*file && *file != stdin)
        fclose(*file);
}

static bool read_text(const char *path, struct buf *out, struct error *err)
{
    AUTO(drop_file) FILE *file = text_equal(path, "-") ? stdin : fopen(path, "re");
    char piece[16 * KIB];
    size_t count;

    while (file && out->length <= MAX_LIST_SIZE && (count = fread(piece, 1, sizeof piece, file)))
        buf_add(out, piece, count);
    if (!file || ferror(file))
        return fail_errno(err, "reading %s", path);
    if (out->length > MAX_LIST_SIZE)
        return fail(err, ERR_TOO_LARGE, "the list is larger than the limit of %s",
                    human_size(MAX_LIST_SIZE).text);
    buf_add_str(out, "");
    return strlen(out->data) == out->length ||
           fail(err, ERR_INVALID, "the list is not plain text; save it as UTF-8, not UTF-16");
}

/* Any white space separates names, as in what kubectl's jsonpath prints. */
static bool read_list(const char *path, struct strings *images, struct error *err)
{
    AUTO(buf_drop) struct buf text = { 0 };

    if (!read_text(path, &text, err))
        return false;

    char *rest = text.data + (text_after(text.data, BYTE_ORDER_MARK) ? 3 : 0);
    for (unsigned number = 1; rest; number++) {
        char *line = strsep(&rest, "\n");

        line[strcspn(line, "#")] = '\0';
        for (const char *word; (word = strsep(&line, " \t\r"));)
            if (*word && !add_image(images, word, err))
                return fail_context(err, "%s:%u", text_equal(path, "-") ? "standard input" : path,
                                    number);
    }
    return true;
}

static bool gather_images(char **arguments, const struct strings *lists, struct strings *images,
                          struct error *err)
{
    for (; *arguments; arguments++)
        if (!(text_equal(*arguments, "-") ? read_list("-", images, err)
                                          : add_image(images, *arguments, err)))
            return false;
    for (size_t i = 0; i < lists->count; i++)
        if (!read_list(lists->items[i], images, err))
            return false;
    return images->count || fail(err, ERR_INVALID, "no image was named");
}

static bool gather_platforms(const struct strings *flags, json_t *platforms, struct error *err)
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

/* Whether every other image would fail in the same way. */
static bool is_hopeless(const struct client *client, const struct error *err)
{
    return client->status == 0 || err->kind == ERR_UNAUTHORIZED;
}

static int send_all(const struct batch *batch, struct client *client, const struct strings *images,
                    json_t *platforms, bool as_json)
{
    size_t failures = 0, tried = 0;

    for (bool hopeless = false; tried < images->count && !hopeless; tried++) {
        const char *image = images->items[tried];
        json_auto_t *order = json_pack("{ss sO*}", "image", image, "platforms", platforms);
        struct error err;
        json_auto_t *result = batch->send(client, order, &err);

        if (!result) {
            fprintf(stderr, "stowage: %s: %s\n", image, err.text);
            result = json_pack("{ss so}", "image", image, "error", json_text(err.text));
            hopeless = is_hopeless(client, &err);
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

int batch_run(const struct batch *batch, const struct command *command, int argc, char **argv)
{
    AUTO(client_drop) struct client client = { 0 };
    AUTO(strings_drop) struct strings lists = { 0 };
    AUTO(strings_drop) struct strings platform_flags = { 0 };
    AUTO(strings_drop) struct strings images = { 0 };
    json_auto_t *platforms = batch->takes_platforms ? json_array() : NULL;
    bool as_json = false;
    const struct flag flags[] = {
        { "file", "FILE", "read images from a list; - is standard input", .list = &lists },
        { "json", NULL, "print one JSON object per image, each on a line", .given = &as_json },
        CLIENT_FLAGS(&client),
        { platforms ? "platform" : NULL, "LIST",
          "such as linux/arm64,linux/arm/v7, or all (default: the server's)",
          .list = &platform_flags },
        { 0 },
    };
    int first = options_parse(command, flags, argc, argv);
    struct error err;

    if (!gather_platforms(&platform_flags, platforms, &err) ||
        !gather_images(argv + first, &lists, &images, &err) || !client_open(&client, &err))
        return usage_error(command, "%s", make_printable(err.text));
    return send_all(batch, &client, &images, platforms, as_json);
}
