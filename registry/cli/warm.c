/* warm and pin, which differ only in what the server does at the end. */
#include <inttypes.h>
#include <stdio.h>

#include "registry/cli/batch.h"
#include "registry/cli/output.h"
#include "registry/cli/progress.h"

static void on_line(void *progress, json_t *line)
{
    if (text_equal(member_text(line, "state"), "running"))
        progress_show(progress, &(struct progress_state){
                                    .label = member_text(line, "image"),
                                    .done = member_count(line, "stored"),
                                    .total = member_count(line, "size"),
                                    .moved = member_count(line, "fetched"),
                                    .in_bytes = true,
                                });
}

static json_t *follow(struct client *client, const char *path, const json_t *request,
                      struct error *err)
{
    struct progress_line progress = { 0 };
    json_t *last = client_stream(client, path, request, on_line, &progress, err);

    progress_clear(&progress);
    if (member_flag(last, "stale"))
        fprintf(stderr,
                "stowage: warning: the upstream did not confirm %s; this is what the tag meant "
                "when it last did\n",
                member_text(last, "image"));
    if (json_member(last, "attachments_error"))
        fprintf(stderr, "stowage: warning: %s may lack signatures or other attachments: %s\n",
                member_text(last, "image"), member_text(last, "attachments_error"));
    if (member_count(last, "members_done") < member_count(last, "members"))
        fprintf(stderr,
                "stowage: warning: some members are down, and lack %s; run this again once they "
                "are back\n",
                member_text(last, "image"));
    return last;
}

static void print_result(const char *verb, const json_t *result)
{
    AUTO(buf_drop) struct buf details = { 0 };
    uint64_t fetched = member_count(result, "fetched");
    uint64_t attachments = member_count(result, "attachments");

    if (member_flag(result, "local")) {
        printf(text_equal(verb, "pinned") ? "pinned %s, which cannot be deleted now\n"
                                          : "%s was pushed or imported, and is never evicted\n",
               member_text(result, "image"));
        return;
    }
    buf_add_str(&details, human_size(member_count(result, "size")).text);
    if (fetched)
        buf_printf(&details, ", %s fetched", human_size(fetched).text);
    else
        buf_add_str(&details, ", cached already");
    join_strings(&details, json_object_get(result, "platforms"), "");
    if (attachments)
        buf_printf(&details, ", %" PRIu64 " attachment%s", attachments, plural(attachments));
    if (member_count(result, "members"))
        buf_printf(&details, ", on %" PRIu64 " of %" PRIu64 " members",
                   member_count(result, "members_done"), member_count(result, "members"));
    printf("%s %s (%s)\n", verb, member_text(result, "image"), details.data);
}

static void print_warmed(const json_t *result)
{
    print_result("warmed", result);
}

const struct command warm_command = {
    .name = "warm",
    .summary = "fetch images into the cache before a rollout",
    .arguments = "[--platform LIST] [--file FILE] IMAGE...",
    .help = "Has the server fetch each image, with its signatures and other attachments. If one\n"
            "fails, the rest still run. FILE is a list of names with # comments, Kubernetes\n"
            "manifests in YAML or JSON, or a compose file.\n" BATCH_NAMES_HELP "\n\n"
            "Example: stowage warm --platform linux/amd64,linux/arm64 ubuntu:24.04",
    .run = batch_run,
    .batch = &(const struct batch){ "/api/v1/warm", follow, print_warmed, .takes_platforms = true },
};

static void print_pinned(const json_t *result)
{
    print_result("pinned", result);
}

const struct command pin_command = {
    .name = "pin",
    .summary = "keep images through eviction and upstream deletion",
    .arguments = "[--platform LIST] [--file FILE] IMAGE...",
    .help = "Fetches what is missing of each image, then holds it until stowage unpin. If its tag\n"
            "moves, pulls follow the tag; pin it again to hold the new image.\n" BATCH_NAMES_HELP
            "\n\nExample: stowage pin registry.k8s.io/pause:3.10",
    .run = batch_run,
    .batch = &(const struct batch){ "/api/v1/pin", follow, print_pinned, .takes_platforms = true },
};
