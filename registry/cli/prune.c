#include <inttypes.h>
#include <stdio.h>

#include "registry/cli/client.h"
#include "registry/cli/output.h"

#define ROW "%4s  %-8s  %10s  %s%s\n"

struct prune_output {
    bool as_json;
    size_t rows;
};

static void print_row(const json_t *row)
{
    AUTO(drop_str) char *rule = xformat("%" PRIu64, member_count(row, "rule"));
    uint64_t freed = member_count(row, "freed"), attachments = member_count(row, "attachments");
    AUTO(drop_str) char *attached = xformat(" (+%" PRIu64 " attached)", attachments);
    const char *note = member_flag(row, "only_tag")   ? " (only the tag)"
                       : member_flag(row, "deferred") ? " (the image later, as a push may need it)"
                       : attachments                  ? attached
                                                      : "";

    printf(ROW, rule, text_equal(member_text(row, "reason"), "untagged") ? "untagged" : "not kept",
           freed ? human_size(freed).text : "-", member_text(row, "image"), note);
}

/* Rows are printed as they come, so that a run that is cut short has shown what it removed. */
static void on_line(void *arg, json_t *line)
{
    const json_t *removed = json_object_get(line, "removed");
    struct prune_output *output = arg;

    for (size_t i = 0; i < json_array_size(removed); i++, output->rows++) {
        if (output->as_json) {
            fputs(output->rows ? "," : "{\"removed\":[", stdout);
            json_dumpf(json_array_get(removed, i), stdout, JSON_COMPACT);
            continue;
        }
        if (output->rows == 0)
            printf(ROW, "RULE", "REASON", "FREES", "IMAGE", "");
        print_row(json_array_get(removed, i));
    }
    fflush(stdout);
}

/* `totals` is NULL after a failure. */
static void finish_json(const struct prune_output *output, json_t *totals)
{
    const char *key;
    json_t *value;

    if (!totals && !output->rows)
        return;
    fputs(output->rows ? "]" : "{\"removed\":[]", stdout);
    json_object_del(totals, "removed");
    json_object_foreach (totals, key, value) {
        AUTO(drop_str) char *text = must(json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY));
        json_auto_t *name = json_string(key);

        putchar(',');
        json_dumpf(name, stdout, JSON_ENCODE_ANY);
        printf(":%s", text);
    }
    puts("}");
}

static void print_totals(const json_t *totals)
{
    uint64_t tags = member_count(totals, "tags"), images = member_count(totals, "images");
    bool dry_run = member_flag(totals, "dry_run");

    if (!member_count(totals, "rules"))
        puts("nothing is removed, because the server's config has no retention rules");
    else if (!tags && !images)
        puts("nothing to remove");
    else
        printf("%s %" PRIu64 " tag%s and %" PRIu64 " image%s, which %s %s%s\n",
               dry_run ? "would remove" : "removed", tags, plural(tags), images, plural(images),
               dry_run ? "would free" : "frees", human_size(member_count(totals, "freed")).text,
               member_flag(totals, "bucket") ? " at the bucket's next garbage collection" : "");
}

static int prune(struct client *client, bool dry_run, bool as_json)
{
    json_auto_t *request = json_pack("{sb}", "dry_run", dry_run);
    struct prune_output output = { as_json };
    struct error err;

    client->timeout = CLIENT_SCAN_TIMEOUT;

    json_auto_t *last = client_stream(client, "/api/v1/prune", request, on_line, &output, &err);
    if (as_json)
        finish_json(&output, last);
    if (!last)
        return report(EXIT_FAILED, &err);
    if (!as_json)
        print_totals(last);
    if (member_count(last, "postponed"))
        fputs("stowage: warning: a repository that kept changing was left for the next run\n",
              stderr);
    return finish_output(EXIT_DONE);
}

static int run(const struct command *command, int argc, char **argv)
{
    AUTO(client_drop) struct client client = { 0 };
    bool dry_run = false, as_json = false;
    const struct flag flags[] = {
        { "dry-run", NULL, "show what would be removed, and remove nothing", .given = &dry_run },
        { "json", NULL, "print a JSON object", .given = &as_json },
        CLIENT_FLAGS(&client),
        { 0 },
    };
    int first = options_parse(command, flags, argc, argv);
    struct error err;

    if (first < argc)
        return usage_error(command, "prune takes no name; stowage rm removes single images");
    if (!client_open(&client, &err))
        return usage_error(command, "%s", error_message(&err).text);
    return prune(&client, dry_run, as_json);
}

const struct command prune_command = {
    .name = "prune",
    .summary = "remove the pushed images that no retention rule keeps",
    .arguments = "[--dry-run] [--json]",
    .help =
        "Runs the retention rules of the server's config now, and lists what they remove. RULE\n"
        "is the rule's number there. FREES counts only what no other image has. Without rules,\n"
        "nothing is removed.\n" CLIENT_LOGIN_HELP "\n\nExample: stowage prune --dry-run",
    .run = run,
};
