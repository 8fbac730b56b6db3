/* The names of images, from wherever people have them: arguments, plain lists, Kubernetes
 * manifests, compose files and kubectl's JSON. Nothing here reads a file or the environment.
 *
 * Ownership: start from { 0 }, with `for_removal` if wanted; image_list_drop suits AUTO.
 * Threads: the main one. */
#pragma once

#include "common/error.h"
#include "common/table.h"
#include "common/text.h"

#define IMAGE_LIST_MAX_SIZE (64 * MIB) /* of one file */
#define IMAGE_LIST_MAX_NAMES 100000

struct image_list {
    bool for_removal;     /* refuse whatever can be read in two ways */
    struct strings names; /* each once, in the order found; image_parse() accepts them */
    struct table seen;
    bool last_lacks_tag;
};

struct image_file {
    const char *origin; /* for messages */
    const char *bytes;  /* UTF-8, or UTF-16 with a byte order mark */
    size_t length;
    /* The values of a compose file's variables, as getenv. NULL if they are not known. */
    char *(*lookup)(const char *name);
};

/* One argument of a command: a name, or several with commas between them. */
bool image_list_add_argument(struct image_list *list, const char *text, struct error *err);
bool image_list_add_file(struct image_list *list, const struct image_file *file, struct error *err);
void image_list_drop(struct image_list *list);
