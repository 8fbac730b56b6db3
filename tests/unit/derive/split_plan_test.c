#include "registry/derive/split_plan.h"

#include <stdio.h>

#include "storage/variants.h"
#include "tests/unit/check.h"

#define UNIT MIB

/* "a/" is a folder, "a=b" a hard link, "a>b" a symlink, and "a:2" a file of two units. */
static struct tar_entry parse_entry(char *word)
{
    char *mark = word + strcspn(word, "=>:");
    struct tar_entry entry = { TAR_FILE, word, .length = TAR_BLOCK };

    if (*mark == ':') {
        entry.has_data = true;
        entry.length = (uint64_t)(mark[1] - '0') * UNIT;
    } else if (*mark) {
        entry.type = *mark == '=' ? TAR_HARD_LINK : TAR_SYMLINK;
        entry.target = mark + 1;
    } else if (text_ends_with(word, "/")) {
        entry.type = TAR_FOLDER;
    }
    *mark = '\0';
    return entry;
}

/* The paths in each part, with " | " between the parts. */
static char *split(const char *layer, struct error *err)
{
    AUTO(split_plan_drop) struct split_plan *plan = split_plan_new();
    AUTO(strings_drop) struct strings paths = { 0 };
    AUTO(drop_str) char *copy = xstrdup(layer);
    struct planned_entry planned;
    struct buf out = { 0 };
    size_t count;
    bool movable;

    for (char *rest = copy, *word; (word = strsep(&rest, " "));) {
        struct tar_entry entry = parse_entry(word);

        strings_add(&paths, entry.path);
        if (!split_plan_add(plan, &entry, &movable, err))
            return NULL;
    }
    if (!split_plan_finish(plan, UNIT, &count, err))
        return NULL;
    for (size_t part = 0; part < count; part++) {
        buf_add_str(&out, part ? " |" : "");
        for (size_t i = 0; i < paths.count && split_plan_entry(plan, i, &planned); i++)
            if (planned.parts >> part & 1)
                buf_printf(&out, "%s%s", out.length ? " " : "", paths.items[i]);
    }
    return buf_take(&out);
}

static void entries_go_to_their_parts(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "a:1 b:1 c:1", "a | b | c" },
        { "a:1 b:9 c:1", "a | b | c" },
        { "a:9 b c", "!nearly all of it is one file" },
        { "./ d/ d/e/ d/e/a:1 d/b:1", "./ d/ d/e/ d/e/a | ./ d/ d/b" },
        { "d/ d/a:1 b:1 c:1 d/", "d/ d/a d/ | b | d/ c d/" },
        { "a:1 b:1 a:1", "a | b | a" },

        /* Hard links, also through other links. */
        { "a:1 b:1 d/ d/l=./a m=/d/l n=b", "a d/ d/l m | b d/ n" },
        { "a:1 b:1 l=c c", "!no earlier file" },
        { "d/ a:1 b:1 l=d", "!no earlier file" },
        { "a:1 b:1 a=a", "!no earlier file" },
        { "a:1 b:1 .wh.c l=c", "!no earlier file" },

        /* Deletions. */
        { "a:1 b:1 d/ d/.wh.x", "a d/ d/.wh.x | b d/" },
        { "a:1 d/ d/.wh..wh..opq d/b:1 d/e/", "a d/ d/.wh..wh..opq | d/ d/b d/e/" },
        { "a:1 d/ d/b:1 d/e/ d/.wh..wh..opq", "a d/ d/e/ d/.wh..wh..opq | d/ d/b d/e/" },
        { "a:1 b:1 .wh.a", "!different types" },
        { ".wh.d d/.wh.x a:1 b:1", "!a path through" },
        { "a:1 b:1 .wh...", "!unusual whiteout" },
        { "a:1 b:1 .wh..wh.plnk/", "!unusual whiteout" },
        { "a:1 b:1 .wh.d/x", "!unusual path" },

        /* Symlinks to folders. */
        { "s>d/../d d/ d/e/ f/ a:1 b:1", "s d/ d/e/ f/ a | s d/ d/e/ b" },
        { "f/ f/s>/t t>d d/ a:1 b:1", "f/ f/s t d/ a | f/ f/s t d/ b" },
        { "s>a loop>loop a:1 b:1", "s loop a | b" },

        /* Folders without an entry. */
        { "u/l/d/ u/l/d/d/ u/l/d/a:1 u/l/d/b:1", "u/l/d/ u/l/d/d/ u/l/d/a | u/l/d/ u/l/d/b" },
        { "d/ d/a:1 i/a:1", "d/ d/a | d/ i/a" },
        { "d/ d/x/ d/a:1 i/x:1", "!the name x twice" },
        { "d/ d/a:1 l=d/a i/a:1", "!the name a twice" },
        { "d/ d/.wh.a b:1 i/a:1", "!the name a twice" },
    };

    FOR_EACH (row, cases) {
        struct error err;
        AUTO(drop_str) char *result = split(row->input, &err);

        check_outcome(row->input, result, &err, row->wanted);
    }
}

/* How many files with names of this length a plan takes. */
static size_t capacity(int name_length)
{
    AUTO(split_plan_drop) struct split_plan *plan = split_plan_new();
    struct error err;
    bool movable;

    for (size_t count = 0;; count++) {
        char name[256];

        snprintf(name, sizeof name, "%0*zu", name_length, count);
        if (!split_plan_add(plan, &(struct tar_entry){ TAR_FILE, name }, &movable, &err)) {
            check_holds(name, err.cause, "more than 400000 entries");
            return count;
        }
    }
}

static void a_plan_is_bounded(UNUSED void **state)
{
    assert_int_equal(capacity(8), SPLIT_MAX_ENTRIES);
    assert_int_equal(capacity(255), SPLIT_MAX_NAMES / 255);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(entries_go_to_their_parts),
        cmocka_unit_test(a_plan_is_bounded),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
