/* What warm, pin, unpin and rm share: a list of images, and one call to the server for each.
 *
 * Threads: the main one. */
#pragma once

#include "registry/cli/client.h"
#include "registry/images/lists/image_list.h"

#define BATCH_NAMES_HELP                                                                        \
    "A name without a host is Docker Hub's. An image that was pushed here has this server as\n" \
    "its host, as stowage ls shows it. " CLIENT_LOGIN_HELP

struct batch {
    const char *path;
    /* Sends the request for one image, and returns the result for the caller to json_decref. */
    json_t *(*send)(struct client *client, const char *path, const json_t *request,
                    struct error *err);
    void (*print)(const json_t *result);
    bool takes_platforms;
    bool removes; /* a list that can be read in two ways is refused */
};

/* The whole command. Every name is checked before the first is sent. */
int batch_run(const struct command *command, int argc, char **argv);

/* Its parts, for a command that takes the same arguments. */

/* clang-format off */
#define BATCH_FILE_FLAG(lists) \
    { "file", "FILE", "a list, Kubernetes manifests or a compose file; - is standard input", \
      .list = (lists) }
/* clang-format on */

bool batch_images(char **arguments, const struct strings *lists, struct image_list *images,
                  struct error *err);
bool batch_platforms(const struct strings *flags, json_t *platforms, struct error *err);
