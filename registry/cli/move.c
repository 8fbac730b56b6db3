#include <inttypes.h>
#include <stdio.h>

#include "registry/cli/client.h"
#include "registry/cli/output.h"
#include "registry/cli/progress.h"

struct move_output {
    bool as_json;
    struct progress_line line;
    json_t *notes;
};

static void on_line(void *arg, json_t *line)
{
    json_t *notes = json_object_get(line, "notes");
    struct move_output *output = arg;

    json_array_extend(output->notes, notes);
    for (size_t i = 0; i < json_array_size(notes) && !output->as_json; i++) {
        progress_clear(&output->line);
        puts(json_string_value(json_array_get(notes, i)) ?: "");
        fflush(stdout);
    }
    if (text_equal(member_text(line, "state"), "running"))
        progress_show(&output->line, &(struct progress_state){
                                         .label = "moving",
                                         .done = member_count(line, "repositories"),
                                         .total = member_count(line, "total_repositories"),
                                         .moved = member_count(line, "bytes"),
                                     });
}

static int move(struct client *client, bool as_json)
{
    json_auto_t *request = json_object();
    json_auto_t *notes = json_array();
    struct move_output output = { .as_json = as_json, .notes = notes };
    struct error err;
    json_auto_t *last =
        client_stream(client, "/api/v1/move-to-s3", request, on_line, &output, &err);

    progress_clear(&output.line);
    if (!last)
        return report(EXIT_FAILED, &err);

    json_object_set(last, "notes", notes);
    if (as_json)
        print_json_line(last);
    else
        printf("moved %" PRIu64 " repositories with %" PRIu64
               " manifests; no pushed image is left in "
               "the data folder\n",
               member_count(last, "repositories"), member_count(last, "manifests"));
    return finish_output(EXIT_DONE);
}

static int run(const struct command *command, int argc, char **argv)
{
    AUTO(client_drop) struct client client = { 0 };
    bool as_json = false;
    const struct flag flags[] = {
        { "json", NULL, "print the result as a JSON object", .given = &as_json },
        CLIENT_FLAGS(&client),
        { 0 },
    };
    int first = options_parse(command, flags, argc, argv);
    struct error err;

    if (first < argc)
        return usage_error(command, "move-to-s3 moves all pushed images, and takes no name");
    if (!client_open(&client, &err))
        return usage_error(command, "%s", error_message(&err).text);
    return move(&client, as_json);
}

const struct command move_command = {
    .name = "move-to-s3",
    .summary = "move pushed images from the data folder into the bucket",
    .arguments = "[--json]",
    .help = "Has a server with s3 in its config upload the images that were pushed to it before,\n"
            "while it goes on serving them. If this is cut short, run it again.\n" CLIENT_LOGIN_HELP
            "\n\nExample: stowage move-to-s3 --server registry.lan:5000",
    .run = run,
};
