#include <inttypes.h>
#include <stdio.h>

#include "registry/cli/client.h"
#include "registry/cli/output.h"
#include "registry/cli/progress.h"

struct verify_output {
    bool as_json;
    struct progress_line line;
    json_t *problems;
};

static void on_line(void *arg, json_t *line)
{
    json_t *problems = json_object_get(line, "problems");
    struct verify_output *watch = arg;

    json_array_extend(watch->problems, problems);
    for (size_t i = 0; i < json_array_size(problems) && !watch->as_json; i++) {
        progress_clear(&watch->line);
        puts(json_string_value(json_array_get(problems, i)) ?: "");
        fflush(stdout);
    }
    if (text_equal(member_text(line, "state"), "running"))
        progress_show(&watch->line, &(struct progress_state){
                                        .label = "verifying",
                                        .done = member_count(line, "blobs"),
                                        .total = member_count(line, "total_blobs"),
                                        .moved = member_count(line, "bytes"),
                                    });
}

static int verify(struct client *client, bool as_json)
{
    json_auto_t *request = json_object();
    json_auto_t *problems = json_array();
    struct verify_output watch = { .as_json = as_json, .problems = problems };
    struct error err;
    json_auto_t *last = client_stream(client, "/api/v1/verify", request, on_line, &watch, &err);

    progress_clear(&watch.line);
    if (!last)
        return report(EXIT_FAILED, &err);

    json_object_set(last, "problems", problems);
    if (as_json)
        print_json_line(last);
    else
        printf("checked %" PRIu64 " files, %s: %" PRIu64 " damaged\n", member_count(last, "blobs"),
               human_size(member_count(last, "bytes")).text, member_count(last, "damaged"));
    return finish_output(member_count(last, "damaged") ? EXIT_FAILED : EXIT_DONE);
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
        return usage_error(command, "verify checks the whole store, and takes no image");
    if (!client_open(&client, &err))
        return usage_error(command, "%s", error_message(&err).text);
    return verify(&client, as_json);
}

const struct command verify_command = {
    .name = "verify",
    .summary = "check every stored file against its digest",
    .arguments = "[--json]",
    .help =
        "Has the server read all that it stores, at full speed, while it goes on serving.\n"
        "Damaged files are taken out of service, and make the exit status 1.\n" CLIENT_LOGIN_HELP
        "\n\nExample: stowage verify --server registry.lan:5000",
    .run = run,
};
