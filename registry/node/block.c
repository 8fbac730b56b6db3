#include "registry/node/block.h"

#include <string.h>

#include "common/buf.h"
#include "common/text.h"

#define BEGIN "# BEGIN stowage node-config"
#define END "# END stowage node-config"

static const char *next_line(const char *line)
{
    line = strchrnul(line, '\n');
    return line + (*line != '\0');
}

static bool is_marker(const char *line, const char *marker)
{
    return text_after(line + strspn(line, " \t"), marker);
}

char *block_insert(const char *text, size_t offset, const char *lines)
{
    return xformat("%.*s%s" BEGIN ": the next run replaces these lines\n%s" END "\n%s", (int)offset,
                   text, offset && text[offset - 1] != '\n' ? "\n" : "", lines, text + offset);
}

char *block_strip(const char *text, struct error *err)
{
    AUTO(buf_drop) struct buf kept = { 0 };
    bool inside = false;

    for (const char *line = text; *line; line = next_line(line)) {
        if (inside && is_marker(line, BEGIN))
            break;
        inside = inside || is_marker(line, BEGIN);
        if (!inside)
            buf_add(&kept, line, (size_t)(next_line(line) - line));
        inside = inside && !is_marker(line, END);
    }
    if (!inside)
        return buf_take(&kept);
    error_set(err, ERR_INVALID, "a \"" BEGIN "\" line has no \"" END "\"");
    return NULL;
}

bool block_covers(const char *text, size_t offset)
{
    bool inside = false;

    for (const char *line = text; line < text + offset; line = next_line(line))
        inside = is_marker(line, BEGIN) || (inside && !is_marker(line, END));
    return inside;
}

bool block_is_all(const char *text)
{
    struct error ignored;
    AUTO(drop_str) char *rest = block_strip(text, &ignored);

    return *text && rest && !*rest;
}
