#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "registry/cli/client.h"
#include "registry/cli/output.h"

#define MOST_IMAGES 1000
#define FEW_IMAGES 10 /* below a table of all repositories */

static const char *const columns[][2] = {
    { "size", "SIZE" },     { "exclusive", "EXCLUSIVE" }, { "shared", "SHARED" },
    { "pushed", "PUSHED" }, { "pinned", "PINNED" },       { "evictable", "EVICTABLE" },
};

static void print_sizes(const json_t *row)
{
    for (size_t i = 0; i < LENGTH(columns); i++) {
        uint64_t size = member_count(row, columns[i][0]);

        printf("%10s  ", size ? human_size(size).text : "-");
    }
}

static void print_repository(const json_t *row)
{
    uint64_t images = member_count(row, "images");

    printf("%s (%" PRIu64 " %simage%s)\n", member_text(row, "name"), images,
           member_flag(row, "imported") ? "imported " : "", plural(images));
}

static void print_image(const json_t *row)
{
    uint64_t others = MAX(member_count(row, "total_tags"), 1) - 1;

    fputs(member_text(row, "image"), stdout);
    if (others)
        printf(" (and %" PRIu64 " other tag%s)", others, plural(others));
    putchar('\n');
}

static void print_table(const char *heading, const json_t *rows, uint64_t total,
                        void (*print_name)(const json_t *row))
{
    for (size_t i = 0; i < LENGTH(columns); i++)
        printf("%10s  ", columns[i][1]);
    puts(heading);
    for (size_t i = 0; i < json_array_size(rows); i++) {
        print_sizes(json_array_get(rows, i));
        print_name(json_array_get(rows, i));
    }
    if (total > json_array_size(rows))
        printf("These are the largest %zu of %" PRIu64 ".\n", json_array_size(rows), total);
    putchar('\n');
}

static void print_usage(const json_t *usage)
{
    if (member_count(usage, "total")) {
        print_table("REPOSITORY", json_object_get(usage, "repositories"),
                    member_count(usage, "total"), print_repository);
        print_table("IMAGE", json_object_get(usage, "images"), member_count(usage, "total_images"),
                    print_image);
    }
    printf("%s in all: %s pushed%s, %s pinned, %s evictable\n",
           human_size(member_count(usage, "size")).text,
           human_size(member_count(usage, "pushed")).text,
           member_flag(usage, "bucket") ? " (in the bucket)" : "",
           human_size(member_count(usage, "pinned")).text,
           human_size(member_count(usage, "evictable")).text);
}

static int show(struct client *client, const char *name, bool as_json)
{
    AUTO(buf_drop) struct buf path = { 0 };
    struct error err;

    buf_printf(&path, "/api/v1/usage?images=%d%s", name || as_json ? MOST_IMAGES : FEW_IMAGES,
               name ? "&image=" : "");
    percent_encode(&path, name ?: "");
    client->timeout = CLIENT_SCAN_TIMEOUT;

    json_auto_t *usage = client_call(client, path.data, NULL, &err);
    if (!usage)
        return report(EXIT_FAILED, &err);
    if (name && !member_count(usage, "total_images")) {
        fprintf(stderr, "stowage: %s: no such image is stored\n", name);
        return EXIT_FAILED;
    }
    if (as_json)
        print_json_line(usage);
    else
        print_usage(usage);
    return finish_output(EXIT_DONE);
}

static int run(const struct command *command, int argc, char **argv)
{
    AUTO(client_drop) struct client client = { 0 };
    bool as_json = false;
    const struct flag flags[] = {
        { "json", NULL, "print a JSON object", .given = &as_json },
        CLIENT_FLAGS(&client),
        { 0 },
    };
    int first = options_parse(command, flags, argc, argv);
    struct reference reference;
    struct error err;
    struct repo repo;

    if (argc - first > 1)
        return usage_error(command, "du takes at most one name");
    if (argv[first] && !image_parse(argv[first], &repo, &reference, &err))
        return usage_error(command, "%s", make_printable(error_message(&err).text));
    if (!client_open(&client, &err))
        return usage_error(command, "%s", error_message(&err).text);
    return show(&client, argv[first], as_json);
}

const struct command du_command = {
    .name = "du",
    .summary = "show which repositories and images take up the space",
    .arguments = "[--json] [IMAGE]",
    .help = "Shows the size of each repository that you may pull, and of the largest images. With\n"
            "a name, it shows that repository's images. EXCLUSIVE is what nothing else has, and\n"
            "so what removing it would free. Attachments and zstd variants count with their\n"
            "image.\n" CLIENT_LOGIN_HELP "\n\nExample: stowage du 127.0.0.1:5000/ci/app",
    .run = run,
};
