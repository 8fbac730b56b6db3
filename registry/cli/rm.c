/* rm and unpin. */
#include <stdio.h>

#include "registry/cli/batch.h"
#include "registry/cli/output.h"

static void print_removed(const json_t *result)
{
    const char *image = member_text(result, "image");

    if (!member_flag(result, "removed"))
        printf("untagged %s (another tag, an index or a pin keeps the image)\n", image);
    else if (member_flag(result, "local"))
        printf("removed %s (layers that nothing else needs follow shortly)\n", image);
    else
        printf("removed %s (%s freed)\n", image, human_size(member_count(result, "freed")).text);
}

const struct command rm_command = {
    .name = "rm",
    .summary = "remove images, and the layers that only they need",
    .arguments = "[--file FILE] IMAGE...",
    .help = "Removes a tag, and with its last tag the image. A digest removes the image with all\n"
            "its tags. A pinned image has to be unpinned first. A pushed one is gone for "
            "good.\n" BATCH_NAMES_HELP
            "\n\nExample: stowage rm ubuntu:22.04 127.0.0.1:5000/team/app:old",
    .run = batch_run,
    .batch = &(const struct batch){ "/api/v1/remove", client_call, print_removed, .removes = true },
};

static void print_unpinned(const json_t *result)
{
    printf("unpinned %s\n", member_text(result, "image"));
}

const struct command unpin_command = {
    .name = "unpin",
    .summary = "let pinned images be evicted again",
    .arguments = "[--file FILE] IMAGE...",
    .help = "Releases the pin of a tag, or every pin that holds a digest. The image stays "
            "cached.\n" BATCH_NAMES_HELP "\n\nExample: stowage unpin registry.k8s.io/pause:3.10",
    .run = batch_run,
    .batch = &(const struct batch){ "/api/v1/unpin", client_call, print_unpinned },
};
