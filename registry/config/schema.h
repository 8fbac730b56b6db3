/* Every key: its type, its place in struct config, its default and its bounds.
 * Reading, defaults, suggestions and freeing all follow these tables. Threads: constant. */
#pragma once

#include "registry/config/config.h"

#define CONFIG_MAX_UPSTREAMS 256
#define CONFIG_MAX_RULES 1024
#define CONFIG_MAX_PRELOAD 1024

enum setting_type {
    SETTING_TEXT,           /* char *, through `parse` */
    SETTING_SECRET,         /* the same, with its spaces kept */
    SETTING_LIST,           /* struct strings, each through `parse` */
    SETTING_PATH,           /* char *, made absolute; see `path` */
    SETTING_PATHS,          /* struct strings, each like SETTING_PATH */
    SETTING_BOOL,           /* bool */
    SETTING_COUNT,          /* unsigned */
    SETTING_SIZE,           /* uint64_t */
    SETTING_DURATION,       /* int64_t */
    SETTING_CHOICE,         /* an enum, from `choices` */
    SETTING_CHOICES,        /* unsigned, a set of `choices` */
    SETTING_LISTEN,         /* listen_host and listen_port */
    SETTING_SECTION,        /* a struct, described by `section` */
    SETTING_UPSTREAMS,      /* upstreams and upstream_count, each a `section` */
    SETTING_MORE_UPSTREAMS, /* nothing: the reader merges it into SETTING_UPSTREAMS */
    SETTING_PRELOAD,        /* preload and preload_count, each a name or a `section` */
    SETTING_ITEMS,          /* an array and its count, each a `section`; see ITEMS */
    SETTING_CLAIMS,         /* claims and claim_count of a rule */
};

enum path_type {
    PATH_FILE,
    PATH_PASSWORD,      /* a file, but a password may have been written in its place */
    PATH_FOLDER,        /* need not exist yet */
    PATH_DOCKER_CONFIG, /* a file, or the folder that holds it */
    PATH_HELPER,        /* a program; a bare name is left for $PATH */
};

struct choice {
    const char *word;
    unsigned value;
    bool unlisted; /* an alias, which messages leave out */
};

struct setting {
    const char *key;
    enum setting_type type;
    size_t offset;
    const char *default_value; /* as a user would write it */
    const char *min, *max;     /* of a number, in the same form */
    char *(*parse)(const char *text, struct error *err);
    enum path_type path;
    const struct choice *choices;
    const struct section *section;
    bool needs_items;     /* an empty list would be read as "all", the opposite of what it says */
    const char *known_as; /* its names in other registries, as "|a|b|" */
    size_t count_offset, item_size, max_items;
};

/* Most keys are named as their fields. */
#define KEY(owner, field, type) #field, SETTING_##type, offsetof(struct owner, field)

#define ITEMS(owner, array, count, limit)                                                          \
    SETTING_ITEMS, offsetof(struct owner, array), .count_offset = offsetof(struct owner, count),   \
                                                  .item_size = sizeof *((struct owner *)0)->array, \
                                                  .max_items = (limit)

struct config_reader;
struct node;

struct section {
    const char *name;               /* for messages, such as "under tls" */
    const struct setting *settings; /* up to the first NULL key */
    /* Runs once the keys are read: checks them against each other, and derives defaults. */
    bool (*finish)(struct config_reader *reader, const struct node *node, void *target);
};

extern const struct section schema_root, schema_upstream;

const struct setting *schema_find(const struct section *section, const char *key);

/* Frees what the settings of `section` own in `target`. */
void schema_release(const struct section *section, void *target);
