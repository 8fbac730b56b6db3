#include "registry/derive/split_plan.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/table.h"
#include "common/text.h"
#include "storage/variants.h"

#define WHITEOUT_PREFIX ".wh."
#define OPAQUE_MARKER ".wh..wh..opq"
#define FIRST_PART 1U
#define MAX_SYMLINKS 40 /* in one path, as in Linux */

enum path_kind {
    PATH_IMPLIED, /* a folder that has no entry, but occurs in the paths of others */
    PATH_FOLDER,
    PATH_FILE, /* also a symlink, a device or a hard link */
    PATH_DELETED,
};

struct path_node {
    struct path_node *parent;
    struct path_node *previous; /* in the order of creation, so parents are earlier */
    struct path_node *target;   /* of a hard link; never itself a link */
    char *symlink;              /* its text, if the last entry made one */
    uint32_t id, children;
    uint16_t parts;
    uint8_t kind;
    bool has_entry : 1, repeated : 1, linked : 1, inherited : 1;
    bool late_opaque : 1; /* it was marked opaque after some of its contents */
    bool leads_to_folder : 1, behind_symlink : 1;
    bool maybe_alias : 1; /* see mark_aliases */
};

struct plan_record {
    struct path_node *node;
    uint64_t length;
    uint16_t parts; /* unless it is a folder */
    bool movable;
};

struct split_plan {
    struct path_node root, *newest;
    struct table nodes; /* "parent's id/name" -> struct path_node */
    struct plan_record *records;
    size_t count, capacity;
    uint64_t size, name_bytes;
    bool has_implied;
    unsigned last_part;
};

struct split_plan *split_plan_new(void)
{
    struct split_plan *plan = xalloc(sizeof *plan);

    plan->root.kind = PATH_FOLDER;
    plan->newest = &plan->root;
    return plan;
}

static void node_free(void *node)
{
    free(((struct path_node *)node)->symlink);
    free(node);
}

void split_plan_drop(struct split_plan **pointer)
{
    AUTO(drop_mem) struct split_plan *plan = TAKE(*pointer);

    if (!plan)
        return;
    table_clear(&plan->nodes, node_free);
    free(plan->records);
}

static bool refuse(struct error *err, const char *what, const char *path)
{
    return fail(err, ERR_INVALID, "it has %s at %s", what, path);
}

struct node_key {
    char text[sizeof "4294967295/" + NAME_MAX];
};

static struct node_key node_key(const struct path_node *parent, const char *name)
{
    struct node_key key;

    snprintf(key.text, sizeof key.text, "%u/%s", parent->id, name);
    return key;
}

/* A node that is new has the given kind. */
static struct path_node *child_of(struct split_plan *plan, struct path_node *parent,
                                  const char *name, enum path_kind kind)
{
    struct node_key key = node_key(parent, name);
    struct path_node *node = table_get(&plan->nodes, key.text);

    if (node)
        return node;
    node = xalloc(sizeof *node);
    *node = (struct path_node){ parent, plan->newest, .id = plan->newest->id + 1, .kind = kind };
    table_put(&plan->nodes, key.text, node);
    parent->children++;
    plan->newest = node;
    plan->name_bytes += strlen(name);
    plan->has_implied |= kind == PATH_IMPLIED;
    return node;
}

/* Cuts the next component off a path, skipping empty ones and "." as runtimes do. */
static const char *next_name(char **rest)
{
    const char *name;

    while ((name = strsep(rest, "/")) && (!*name || text_equal(name, ".")))
        continue;
    return name;
}

static bool is_ordinary_name(const char *name)
{
    return *name && strlen(name) <= NAME_MAX && !text_equal(name, ".") && !text_equal(name, "..") &&
           !text_after(name, WHITEOUT_PREFIX);
}

static struct path_node *find_child(const struct split_plan *plan, const struct path_node *parent,
                                    const char *name)
{
    return is_ordinary_name(name) ? table_get(&plan->nodes, node_key(parent, name).text) : NULL;
}

/* The file that an earlier entry made, or NULL. */
static struct path_node *find_file(struct split_plan *plan, const char *path)
{
    AUTO(drop_str) char *copy = xstrdup(path);
    struct path_node *node = &plan->root;
    char *rest = copy;

    for (const char *name; node && (name = next_name(&rest));)
        node = find_child(plan, node, name);
    return node && node->kind == PATH_FILE ? node : NULL;
}

static bool add_whiteout(struct split_plan *plan, const struct tar_entry *entry,
                         struct path_node *folder, const char *name, struct path_node **out,
                         struct error *err)
{
    bool opaque = text_equal(name, OPAQUE_MARKER);
    const char *deleted = opaque ? name : text_after(name, WHITEOUT_PREFIX);

    if (entry->type != TAR_FILE || entry->has_data || !(opaque || is_ordinary_name(deleted)))
        return refuse(err, "an unusual whiteout", entry->path);

    /* Over a copy, the marker also removes what this layer put into a folder without an entry. */
    if (opaque && plan->has_implied)
        return refuse(err, "an opaque marker after a folder that has no entry", entry->path);
    folder->late_opaque |= opaque && folder->children > 0;
    *out = child_of(plan, folder, deleted, PATH_DELETED);
    return true;
}

/* Finds or adds the node of an entry. That of a whiteout is the path that it deletes. */
static bool add_path(struct split_plan *plan, const struct tar_entry *entry, struct path_node **out,
                     struct error *err)
{
    enum path_kind kind = entry->type == TAR_FOLDER ? PATH_FOLDER : PATH_FILE;
    AUTO(drop_str) char *copy = xstrdup(entry->path);
    struct path_node *node = &plan->root;
    char *rest = copy;

    for (const char *name = next_name(&rest), *next; name; name = next) {
        next = next_name(&rest);
        if (node->kind != PATH_FOLDER && node->kind != PATH_IMPLIED)
            return refuse(err, "a path through a symlink, a file or a whiteout", entry->path);
        if (!next && text_after(name, WHITEOUT_PREFIX)) {
            kind = PATH_DELETED;
            if (!add_whiteout(plan, entry, node, name, &node, err))
                return false;
        } else if (is_ordinary_name(name)) {
            node = child_of(plan, node, name, next ? PATH_IMPLIED : kind);
        } else {
            return refuse(err, "an unusual path", entry->path);
        }
    }
    if (node->kind == PATH_IMPLIED && kind == PATH_FOLDER)
        return refuse(err, "a folder's entry after its contents", entry->path);
    if (node->kind != kind)
        return refuse(err, "entries of different types", entry->path);
    *out = node;
    return true;
}

static bool add_link(struct split_plan *plan, const struct tar_entry *entry, struct path_node *node,
                     struct error *err)
{
    struct path_node *target = find_file(plan, entry->target);

    if (!target || target == node)
        return refuse(err, "a hard link to no earlier file of the layer", entry->path);
    if (target->repeated)
        return refuse(err, "a hard link to a file that is repeated", entry->path);
    node->target = target->target ?: target;
    node->linked = target->linked = true;
    return true;
}

bool split_plan_add(struct split_plan *plan, const struct tar_entry *entry, bool *movable,
                    struct error *err)
{
    size_t target_length = strlen(entry->target ?: "");
    struct path_node *node;

    if (strlen(entry->path) >= PATH_MAX || target_length >= PATH_MAX)
        return refuse(err, "a path that is too long", entry->path);
    if (!add_path(plan, entry, &node, err) ||
        (entry->type == TAR_HARD_LINK && !add_link(plan, entry, node, err)))
        return false;
    drop_str(&node->symlink);
    if (entry->type == TAR_SYMLINK) {
        node->symlink = xstrdup(entry->target);
        plan->name_bytes += target_length;
    }
    if (MAX(plan->count + 1, plan->nodes.count) > SPLIT_MAX_ENTRIES ||
        plan->name_bytes > SPLIT_MAX_NAMES)
        return fail(err, ERR_INVALID, "it has more than %d entries, or more than %s of names",
                    SPLIT_MAX_ENTRIES, human_size(SPLIT_MAX_NAMES).text);

    /* Replacing a file in a later part would not lower the link count of its other names. And what
     * a child inherits from a folder must not depend on when the child is made. */
    node->repeated |= node->has_entry || node->children > 0;
    node->inherited |= entry->type == TAR_FOLDER && entry->is_inherited;
    node->has_entry = true;
    if (node->repeated && (node->linked || node->inherited))
        return refuse(err,
                      node->linked ? "a hard link that is repeated"
                                   : "a repeated folder with setgid or a default ACL",
                      entry->path);

    if (plan->count == plan->capacity) {
        plan->capacity = MAX(2 * plan->capacity, 256);
        plan->records = xresize(plan->records, plan->capacity, sizeof *plan->records);
    }
    *movable = node->kind != PATH_FILE || node->target || node->symlink;
    plan->records[plan->count++] = (struct plan_record){ node, entry->length, .movable = *movable };
    plan->size += entry->length;
    return true;
}

/* Where a symlink leads within the layer, or NULL. */
static struct path_node *follow(struct split_plan *plan, const struct path_node *link,
                                unsigned *followed)
{
    AUTO(drop_str) char *copy = xstrdup(link->symlink);
    struct path_node *node = *copy == '/' ? &plan->root : link->parent;
    char *rest = copy;

    for (const char *name; node && (name = next_name(&rest));) {
        node = text_equal(name, "..") ? node->parent ?: node : find_child(plan, node, name);
        if (node && node->symlink)
            node = ++*followed < MAX_SYMLINKS ? follow(plan, node, followed) : NULL;
    }
    return node;
}

static bool mark_symlinks(struct split_plan *plan, struct error *err)
{
    for (struct path_node *node = plan->newest; node->parent; node = node->previous) {
        struct path_node *target = node->symlink ? follow(plan, node, &(unsigned){ 0 }) : NULL;

        if (!target || target->kind == PATH_FILE || target->kind == PATH_DELETED)
            continue;
        if (node->linked)
            return fail(err, ERR_INVALID, "it has a hard link to a symlink to the folder %s",
                        node->symlink);
        node->leads_to_folder = target->behind_symlink = true;
    }
    return true;
}

/* Over a copy of the lower layers, a folder without an entry may turn out to be a symlink to
 * another folder of this layer. That cannot matter for one that contains the whole layer. */
static bool mark_aliases(struct split_plan *plan)
{
    bool any = false;

    for (struct path_node *node = plan->newest; node->parent; node = node->previous) {
        for (struct path_node *up = node->parent; node->kind == PATH_IMPLIED && up; up = up->parent)
            node->maybe_alias |= up->children > 1 || (up->parent && up->kind != PATH_IMPLIED);
        any |= node->maybe_alias;
    }
    return any;
}

/* Two paths can be one file only if their last components are equal. That is harmless for two plain
 * files, which keep their order, and for two folders that have no entries. */
struct alias_check {
    struct table names; /* of the nodes in a folder that may be an alias */
    bool collected;
    const char *conflict;
};

static bool keeps_order(const struct path_node *node)
{
    return node->kind != PATH_FOLDER && !node->linked && !node->leads_to_folder;
}

static bool check_name(const char *key, void *value, void *arg)
{
    struct alias_check *check = arg;
    const char *name = strchr(key, '/') + 1;
    struct path_node *node = value, *other = table_get(&check->names, name);

    if (!check->collected && node->parent->maybe_alias)
        table_put(&check->names, name, node);
    if (check->collected && other && other != node &&
        (node->kind != other->kind || !keeps_order(node) || !keeps_order(other)))
        check->conflict = name;
    return true;
}

static bool check_aliases(struct split_plan *plan, struct error *err)
{
    struct alias_check check = { 0 };

    table_filter(&plan->nodes, check_name, &check);
    check.collected = true;
    table_filter(&plan->nodes, check_name, &check);
    table_clear(&check.names, NULL);
    return !check.conflict ||
           fail(err, ERR_INVALID,
                "it has the name %s twice, once in a folder that has no entry and may be a symlink",
                check.conflict);
}

/* Gives each entry that cannot move to the share of the layer that holds its middle, but makes no
 * part smaller than a quarter of a share. Returns the number of parts. */
static size_t divide(struct split_plan *plan, size_t shares)
{
    uint64_t share_size = plan->size / shares + 1, share = 0, offset = 0, part_start = 0;
    size_t part = 0;

    for (struct plan_record *record = plan->records; record < plan->records + plan->count;
         offset += record++->length) {
        uint64_t own_share = (offset + record->length / 2) / share_size;

        if (!record->movable && own_share > share &&
            MIN(offset - part_start, plan->size - offset) >= share_size / 4 && offset > 0) {
            part++;
            part_start = offset;
        }
        if (part_start == offset)
            share = own_share;

        /* A link's target came earlier, and has no other entry. */
        record->parts = record->node->target                 ? record->node->target->parts
                        : record->node->kind == PATH_DELETED ? FIRST_PART
                                                             : FIRST_PART << part;
        record->node->parts |= record->parts;
    }
    return part + 1;
}

/* The parts that need a folder although they have nothing below it. */
static unsigned extra_parts(const struct path_node *folder, unsigned last_part)
{
    unsigned parts = 0;

    for (const struct path_node *node = folder; node; node = node->parent) {
        /* Over a copy, the marker keeps a lower folder, with its xattrs, if it was already named.
         */
        if (node->late_opaque)
            parts |= FIRST_PART;
        if (node->behind_symlink)
            parts |= last_part;
    }
    return parts;
}

bool split_plan_finish(struct split_plan *plan, uint64_t part_size, size_t *count,
                       struct error *err)
{
    bool has_aliases = mark_aliases(plan);

    if (plan->count == 0)
        return fail(err, ERR_INVALID, "it has no entries");
    if (!mark_symlinks(plan, err) || (has_aliases && !check_aliases(plan, err)))
        return false;
    *count = divide(plan, MAX(2, MIN(plan->size / part_size, SPLIT_MAX_PARTS)));
    if (*count < 2)
        return fail(err, ERR_INVALID, "nearly all of it is one file");

    plan->last_part = FIRST_PART << (*count - 1);
    for (struct path_node *node = plan->newest; node->parent; node = node->previous) {
        /* A file that is written through an alias changes the time of some other folder. */
        if (node->leads_to_folder || (node->kind == PATH_FOLDER && has_aliases))
            node->parts |= plan->last_part;
        if (node->kind == PATH_FOLDER)
            node->parts |= extra_parts(node, plan->last_part);
        node->parent->parts |= node->parts;
    }
    return true;
}

bool split_plan_entry(const struct split_plan *plan, size_t index, struct planned_entry *out)
{
    if (index >= plan->count)
        return false;

    const struct plan_record *record = &plan->records[index];
    *out = (struct planned_entry){ record->length, record->movable, record->parts };
    if (record->node->kind == PATH_FOLDER)
        out->parts = record->node->parts;
    if (record->node->leads_to_folder && record->movable)
        out->parts |= plan->last_part;
    return true;
}
