#include "registry/images/lists/compose.h"

#include <string.h>

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

struct expansion {
    const char *cursor;
    char *(*lookup)(const char *name);
    struct error *err;
};

/* If `out` is NULL, these skip the text. That is used for a default that is not needed. */
static bool expand_text(struct expansion *e, unsigned depth, struct buf *out);

static bool expand_variable(struct expansion *e, unsigned depth, struct buf *out)
{
    bool braced = *e->cursor == '{';
    const char *start = e->cursor + braced;
    AUTO(drop_str) char *name = must(strndup(start, strspn(start, NAME_CHARACTERS)));
    const char *value = e->lookup(name);

    e->cursor = start + strlen(name);
    if (braced && *e->cursor == ':') {
        e->cursor++;
        value = value && *value ? value : NULL;
    }

    bool has_default = braced && *e->cursor == '-';
    if (has_default || (braced && *e->cursor == '?')) {
        e->cursor++;
        if (!expand_text(e, depth + 1, has_default && !value ? out : NULL))
            return false;
    }
    if (!*name || (braced && *e->cursor != '}'))
        return fail(e->err, ERR_INVALID, "this form of variable is not supported");
    e->cursor += braced;
    if (out && value)
        buf_add_str(out, value);
    return !out || value || has_default ||
           fail(e->err, ERR_INVALID, "the variable %.100s is not set", name);
}

static bool expand_text(struct expansion *e, unsigned depth, struct buf *out)
{
    if (depth > COMPOSE_MAX_NESTING)
        return fail(e->err, ERR_INVALID, "variables nest deeper than the limit of %d",
                    COMPOSE_MAX_NESTING);
    for (;;) {
        size_t length = strcspn(e->cursor, depth ? "$}" : "$");

        if (out)
            buf_add(out, e->cursor, length);
        e->cursor += length;
        if (*e->cursor != '$')
            return true;
        e->cursor++;
        if (!expand_variable(e, depth, out))
            return false;
    }
}

bool compose_expand(const char *text, char *(*lookup)(const char *name), struct buf *out,
                    struct error *err)
{
    return expand_text(&(struct expansion){ text, lookup, err }, 0, out);
}
