#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "registry/cli/client.h"
#include "registry/cli/output.h"

#define MAX_IMAGES 1000000
#define ROW "%-*s  %-*s  %9s  %-11s  %5s  %-16s  %s\n"

/* Appends every page of the images that `name` means, or with NULL of all. */
static bool fetch_images(struct client *client, const char *name, json_t *images, struct error *err)
{
    AUTO(drop_str) char *after = NULL;

    do {
        AUTO(buf_drop) struct buf path = { 0 };

        buf_printf(&path, "/api/v1/images?limit=1000%s", name ? "&image=" : "");
        percent_encode(&path, name ?: "");
        buf_add_str(&path, after ? "&after=" : "");
        percent_encode(&path, after ?: "");

        json_auto_t *page = client_call(client, path.data, NULL, err);
        if (!page)
            return false;

        json_t *more = json_object_get(page, "images");
        json_array_extend(images, more);
        if (json_array_size(images) > MAX_IMAGES)
            return fail(err, ERR_TOO_LARGE, "there are more than %d images" FIX "name a repository",
                        MAX_IMAGES);
        drop_str(&after);
        after = json_array_size(more) ? xstrdup(json_member(page, "next")) : NULL;
    } while (after);
    return true;
}

static char *describe_age(const char *timestamp)
{
    struct tm utc = { 0 };

    if (!strptime(timestamp, "%Y-%m-%dT%H:%M:%SZ", &utc))
        return xstrdup("never");

    long minutes = (long)(time(NULL) - timegm(&utc)) / 60;
    if (minutes < 1)
        return xstrdup("just now");
    if (minutes < 120)
        return xformat("%ld min ago", minutes);
    return minutes < 48 * 60 ? xformat("%ld h ago", minutes / 60)
                             : xformat("%ld days ago", minutes / 60 / 24);
}

static const char *origin_of(const json_t *image)
{
    return member_flag(image, "imported") ? "imported" : json_member(image, "upstream") ?: "pushed";
}

static void print_row(const json_t *image, int name_width, int origin_width)
{
    AUTO(drop_str) char *age = describe_age(member_text(image, "last_used"));
    AUTO(drop_str)
    char *state = xformat("%s%s", member_flag(image, "complete") ? "complete" : "partial",
                          member_flag(image, "pinned") ? ", pinned" : "");
    AUTO(drop_str) char *pulls = xformat("%" PRIu64, member_count(image, "pulls"));
    AUTO(buf_drop) struct buf platforms = { 0 };
    uint64_t attachments = member_count(image, "attachments");

    join_strings(&platforms, json_object_get(image, "platforms"), "");
    join_strings(&platforms, json_object_get(image, "partial_platforms"), " (partial)");
    if (!platforms.length)
        buf_add_str(&platforms, "-");
    if (attachments)
        buf_printf(&platforms, "  +%" PRIu64 " attached", attachments);
    printf(ROW, name_width, member_text(image, "image"), origin_width, origin_of(image),
           human_size(member_count(image, "size")).text, age, pulls, state, platforms.data);
}

static void print_table(const json_t *images)
{
    int name_width = (int)strlen("IMAGE"), origin_width = (int)strlen("ORIGIN");

    for (size_t i = 0; i < json_array_size(images); i++) {
        const json_t *image = json_array_get(images, i);

        name_width = MAX(name_width, (int)strlen(member_text(image, "image")));
        origin_width = MAX(origin_width, (int)strlen(origin_of(image)));
    }
    printf(ROW, name_width, "IMAGE", origin_width, "ORIGIN", "SIZE", "LAST USED", "PULLS", "STATE",
           "PLATFORMS");
    for (size_t i = 0; i < json_array_size(images); i++)
        print_row(json_array_get(images, i), name_width, origin_width);
}

struct row {
    json_t *image;
    size_t position;
};

/* The largest or latest first. `field` is a number or a time. */
static int compare_rows(const void *a, const void *b, void *field)
{
    const struct row *first = a, *second = b;
    uint64_t left = member_count(first->image, field), right = member_count(second->image, field);

    return (left < right) - (left > right)
               ?: strcmp(member_text(second->image, field), member_text(first->image, field))
               ?: first->position < second->position ? -1 : 1;
}

/* The server can sort too, but its pages would overlap if an image were pulled between two. */
static void sort_images(json_t *images, const char *field)
{
    size_t count = json_array_size(images);
    AUTO(drop_mem) struct row *rows = xresize(NULL, count, sizeof *rows);

    for (size_t i = 0; i < count; i++)
        rows[i] = (struct row){ json_incref(json_array_get(images, i)), i };
    qsort_r(rows, count, sizeof *rows, compare_rows, (void *)field);
    for (size_t i = 0; i < count; i++)
        json_array_set_new(images, i, rows[i].image);
}

/* NULL if there is no such order. */
static const char *field_to_sort_by(const char *order)
{
    static const char *const fields[][2] = {
        { "name", "" },
        { "size", "size" },
        { "used", "last_used" },
        { "last_used", "last_used" },
        { "last-used", "last_used" },
        { "pulls", "pulls" },
    };

    for (size_t i = 0; i < LENGTH(fields); i++)
        if (text_equal(order, fields[i][0]))
            return fields[i][1];
    return NULL;
}

static int list(struct client *client, char **names, const char *field, bool as_json)
{
    json_auto_t *images = json_array();
    int status = EXIT_DONE;
    struct error err;

    if (!*names && !fetch_images(client, NULL, images, &err))
        return report(EXIT_FAILED, &err);
    for (; *names; names++) {
        size_t before = json_array_size(images);

        if (!fetch_images(client, *names, images, &err))
            return report(EXIT_FAILED, &err);
        if (json_array_size(images) == before) {
            fprintf(stderr, "stowage: %s: no such image is stored\n", *names);
            status = EXIT_FAILED;
        }
    }
    if (*field)
        sort_images(images, field);
    if (as_json)
        print_json_line(images);
    else if (json_array_size(images) || status == EXIT_DONE)
        print_table(images);
    return finish_output(status);
}

static int run(const struct command *command, int argc, char **argv)
{
    AUTO(client_drop) struct client client = { 0 };
    bool as_json = false;
    const char *order = NULL;
    const struct flag flags[] = {
        { "sort", "ORDER", "name (the default), size, used or pulls", &order },
        { "json", NULL, "print a JSON array", .given = &as_json },
        CLIENT_FLAGS(&client),
        { 0 },
    };
    int first = options_parse(command, flags, argc, argv);
    struct reference reference;
    struct error err;
    struct repo repo;

    const char *field = field_to_sort_by(order ?: "name");
    if (!field)
        return usage_error(command, "--sort takes name, size, used or pulls");
    for (int i = first; i < argc; i++)
        if (!image_parse(argv[i], &repo, &reference, &err))
            return usage_error(command, "%s", make_printable(error_message(&err).text));
    if (!client_open(&client, &err))
        return usage_error(command, "%s", error_message(&err).text);
    return list(&client, argv + first, field, as_json);
}

const struct command ls_command = {
    .name = "ls",
    .summary = "list the stored images",
    .arguments = "[--sort ORDER] [--json] [IMAGE...]",
    .help = "Lists the images that you may pull, or those named; a name without a tag means all\n"
            "its tags. SIZE is what is stored, shared layers included. An image with several\n"
            "platforms is complete when those that were fetched are. Signatures and other\n"
            "attachments are counted with their image.\n" CLIENT_LOGIN_HELP "\n\n"
            "Example: stowage ls nvcr.io/nvidia/cuda",
    .run = run,
};
