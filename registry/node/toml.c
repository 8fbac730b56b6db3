#include "registry/node/toml.h"

#include <stdlib.h>
#include <string.h>

#include "common/table.h"

#define BARE_KEY "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

struct parser {
    struct toml *toml;
    const char *at;
    const char *counted; /* how far `line` is up to date */
    unsigned line;
    const char *table;  /* the path of the last header */
    struct table seen;  /* scope and path */
    struct table lists; /* paths of [[headers]] */
    size_t scope;       /* 0, or the element of a list in which paths must be unique */
    struct error *err;
};

static unsigned line_of(struct parser *p)
{
    for (; p->counted < p->at; p->counted++)
        p->line += *p->counted == '\n';
    return p->line;
}

static bool reject(struct parser *p, const char *cause)
{
    return fail(p->err, ERR_INVALID, "line %u: %s", line_of(p), cause);
}

static size_t offset(const struct parser *p)
{
    return (size_t)(p->at - p->toml->text);
}

static bool accept_text(struct parser *p, const char *text)
{
    const char *rest = text_after(p->at, text);

    p->at = rest ? rest : p->at;
    return rest;
}

static void skip_spaces(struct parser *p)
{
    p->at += strspn(p->at, " \t");
}

static bool accept_line_end(struct parser *p)
{
    skip_spaces(p);
    if (*p->at == '#')
        p->at += strcspn(p->at, "\n");
    return accept_text(p, "\n") || accept_text(p, "\r\n") || !*p->at;
}

static void skip_blank_lines(struct parser *p)
{
    while (*p->at && accept_line_end(p))
        continue;
}

/* Paths, hosts and URLs are ASCII, so any other code point is only a placeholder here. */
static bool read_escape(struct parser *p, bool multiline, struct buf *out)
{
    static const char names[] = "btnfre\"\\", meanings[] = "\b\t\n\f\r\033\"\\";
    const char *name = *p->at ? strchr(names, *p->at) : NULL;
    size_t digits = *p->at == 'u' ? 4 : *p->at == 'U' ? 8 : 0;
    size_t blank = strspn(p->at, " \t\r\n");
    char hex[9];

    if (name) {
        buf_add(out, &meanings[name - names], 1);
        p->at++;
    } else if (digits && strspn(p->at + 1, "0123456789abcdefABCDEF") >= digits) {
        text_copy(hex, digits + 1, p->at + 1);
        unsigned long code = strtoul(hex, NULL, 16);
        buf_printf(out, "%c", code && code < 128 ? (int)code : '?');
        p->at += digits + 1;
    } else if (multiline && memchr(p->at, '\n', blank)) {
        p->at += blank;
    } else {
        return reject(p, "a string has an unknown escape");
    }
    return true;
}

static bool read_string(struct parser *p, struct buf *out)
{
    char quote = *p->at, fence[4] = { quote, quote, quote };
    bool multiline = accept_text(p, fence);

    if (!multiline)
        p->at++;
    else if (!accept_text(p, "\n"))
        accept_text(p, "\r\n");
    buf_add_str(out, "");
    for (;;) {
        if (!*p->at || (*p->at == '\n' && !multiline))
            return reject(p, "a string is not closed");
        if (multiline ? text_after(p->at, fence) && p->at[3] != quote : *p->at == quote)
            break;
        if (quote != '"' || !accept_text(p, "\\"))
            buf_add(out, p->at++, 1);
        else if (!read_escape(p, multiline, out))
            return false;
    }
    p->at += multiline ? 3 : 1;
    return true;
}

/* Appends a dotted key to `path`. */
static bool read_key(struct parser *p, struct buf *path)
{
    do {
        skip_spaces(p);
        if (path->data)
            buf_add_str(path, DOT);

        size_t start = path->length, bare = strspn(p->at, BARE_KEY);
        if (bare) {
            buf_add(path, p->at, bare);
            p->at += bare;
        } else if (*p->at != '"' && *p->at != '\'') {
            return reject(p, "expected a key");
        } else if (!read_string(p, path)) {
            return false;
        }
        if (path->length == start || strpbrk(path->data + start, DOT "\n"))
            return reject(p, "a key is empty or holds a control character");
        if (path->length > TOML_MAX_PATH)
            return reject(p, "a key is too long");
        skip_spaces(p);
    } while (accept_text(p, "."));
    return true;
}

static bool add_entry(struct parser *p, const char *path, bool unique)
{
    AUTO(drop_str) char *key = xformat("%zu %s", p->scope, path);
    struct toml *toml = p->toml;

    if (toml->count == TOML_MAX_ENTRIES)
        return reject(p, "there are too many keys");
    if (table_put(&p->seen, key, p) && unique)
        return reject(p, "this key or table is defined twice");
    if (toml->count % 64 == 0)
        toml->entries = xresize(toml->entries, toml->count + 64, sizeof *toml->entries);
    toml->entries[toml->count++] = (struct toml_entry){
        .path = xstrdup(path),
        .table_length = strlen(p->table),
        .line = line_of(p),
        .start = offset(p),
    };
    return true;
}

static bool read_pair(struct parser *p, const char *parent, unsigned depth);
static bool read_value(struct parser *p, size_t index, unsigned depth);

static bool read_word(struct parser *p, struct buf *out)
{
    size_t length = strspn(p->at, BARE_KEY "+.:");

    buf_add(out, p->at, length);
    p->at += length;
    if (text_equal(out->data, "true") || text_equal(out->data, "false") ||
        text_equal(out->data, "inf") || text_equal(out->data, "nan") ||
        (length && strchr("+-0123456789", *out->data)))
        return true;
    return reject(p, "expected a value; a string needs quotes");
}

static bool read_items(struct parser *p, size_t index, const char *closer, unsigned depth)
{
    for (skip_blank_lines(p); !accept_text(p, closer); skip_blank_lines(p)) {
        if (!(*closer == ']' ? read_value(p, index, depth)
                             : read_pair(p, p->toml->entries[index].path, depth)))
            return false;
        skip_blank_lines(p);
        if (!accept_text(p, ",") && *p->at != *closer)
            return reject(p, "expected a comma or a closing bracket");
    }
    return true;
}

static bool read_value(struct parser *p, size_t index, unsigned depth)
{
    AUTO(buf_drop) struct buf text = { 0 };
    size_t scope = p->scope;
    enum toml_kind kind;
    bool ok;

    if (depth > TOML_MAX_DEPTH)
        return reject(p, "values are nested too deeply");
    if (accept_text(p, "[")) {
        kind = TOML_ARRAY;
        ok = read_items(p, index, "]", depth + 1);
    } else if (accept_text(p, "{")) {
        kind = TOML_INLINE_TABLE;
        p->scope = offset(p);
        ok = read_items(p, index, "}", depth + 1);
        p->scope = scope;
    } else {
        kind = *p->at == '"' || *p->at == '\'' ? TOML_STRING : TOML_WORD;
        ok = kind == TOML_STRING ? read_string(p, &text) : read_word(p, &text);
    }

    struct toml_entry *entry = &p->toml->entries[index];
    if (ok && text.data)
        strings_add(&entry->values, text.data);
    entry->kind = kind;
    entry->end = offset(p);
    return ok;
}

static bool read_pair(struct parser *p, const char *parent, unsigned depth)
{
    AUTO(buf_drop) struct buf path = { 0 };

    if (*parent)
        buf_add_str(&path, parent);
    if (!read_key(p, &path))
        return false;
    if (!accept_text(p, "="))
        return reject(p, "expected = after a key");
    skip_spaces(p);
    return add_entry(p, path.data, true) && read_value(p, p->toml->count - 1, depth);
}

/* Keys must be unique only within one element of a [[list]]. */
static size_t scope_of(struct parser *p, char *path)
{
    const char *latest = NULL;

    for (char *dot = strstr(path, DOT); dot; dot = strstr(dot + 1, DOT)) {
        *dot = '\0';
        const char *element = table_get(&p->lists, path);
        *dot = *DOT;
        if (element && (!latest || element > latest))
            latest = element;
    }
    return latest ? (size_t)(latest - p->toml->text) : 0;
}

static bool read_header(struct parser *p)
{
    AUTO(buf_drop) struct buf path = { 0 };
    size_t start = offset(p);
    bool is_list = accept_text(p, "[[");

    while (start && strchr(" \t", p->toml->text[start - 1]))
        start--;
    p->at += !is_list;
    if (!read_key(p, &path))
        return false;
    if (!accept_text(p, is_list ? "]]" : "]"))
        return reject(p, "a table's header is not closed");
    p->scope = scope_of(p, path.data);
    if (!add_entry(p, path.data, !is_list))
        return false;
    if (is_list) {
        p->scope = offset(p);
        table_put(&p->lists, path.data, p->toml->text + p->scope);
    }
    if (!accept_line_end(p))
        return reject(p, "text follows a table's header");

    struct toml_entry *entry = &p->toml->entries[p->toml->count - 1];
    entry->kind = is_list ? TOML_LIST_TABLE : TOML_TABLE;
    entry->table_length = path.length;
    entry->start = start;
    entry->end = offset(p);
    p->table = entry->path;
    return true;
}

static bool read_line(struct parser *p)
{
    if (*p->at == '[')
        return read_header(p);
    return read_pair(p, p->table, 0) && (accept_line_end(p) || reject(p, "text follows a value"));
}

bool toml_parse(const char *text, struct toml *out, struct error *err)
{
    toml_drop(out);
    out->text = xstrdup(text);

    struct parser p = {
        .toml = out, .at = out->text, .counted = out->text, .line = 1, .table = "", .err = err
    };
    bool ok = !accept_text(&p, BYTE_ORDER_MARK) || reject(&p, "remove the byte order mark");

    for (skip_blank_lines(&p); ok && *p.at; skip_blank_lines(&p))
        ok = read_line(&p);
    table_clear(&p.seen, NULL);
    table_clear(&p.lists, NULL);
    return ok;
}

void toml_drop(struct toml *toml)
{
    for (size_t i = 0; i < toml->count; i++) {
        free(toml->entries[i].path);
        strings_drop(&toml->entries[i].values);
    }
    free(toml->entries);
    free(toml->text);
    *toml = (struct toml){ 0 };
}

const struct toml_entry *toml_next(const struct toml *toml, const struct toml_entry *entry)
{
    size_t index = entry ? (size_t)(entry - toml->entries) + 1 : 0;

    return index < toml->count ? &toml->entries[index] : NULL;
}

bool toml_is_header(const struct toml_entry *entry)
{
    return entry->kind == TOML_TABLE || entry->kind == TOML_LIST_TABLE;
}

static bool is_below(const char *path, const char *parent)
{
    const char *rest = text_after(path, parent);

    return rest && *rest == *DOT;
}

const struct toml_entry *toml_find(const struct toml *toml, const char *path)
{
    TOML_EACH (entry, toml)
        if (text_equal(entry->path, path))
            return entry;
    return NULL;
}

const struct toml_entry *toml_below(const struct toml *toml, const char *path)
{
    TOML_EACH (entry, toml)
        if (is_below(entry->path, path))
            return entry;
    return NULL;
}

const struct toml_entry *toml_member(const struct toml *toml, const struct toml_entry *header,
                                     const char *key)
{
    for (const struct toml_entry *entry = toml_next(toml, header); entry && !toml_is_header(entry);
         entry = toml_next(toml, entry))
        if (text_equal(entry->path + entry->table_length + (header != NULL), key))
            return entry;
    return NULL;
}

const char *toml_text(const struct toml_entry *entry)
{
    return entry && (entry->kind == TOML_STRING || entry->kind == TOML_WORD)
               ? entry->values.items[0]
               : NULL;
}

bool toml_is_true(const struct toml_entry *entry)
{
    return entry && entry->kind == TOML_WORD && text_equal(toml_text(entry), "true");
}

size_t toml_table_end(const struct toml *toml, const struct toml_entry *header)
{
    size_t end = header ? header->end : 0;

    for (const struct toml_entry *entry = toml_next(toml, header); entry && !toml_is_header(entry);
         entry = toml_next(toml, entry)) {
        const char *newline = strchrnul(toml->text + entry->end, '\n');

        end = MAX(end, (size_t)(newline - toml->text) + (*newline != '\0'));
    }
    return end;
}

bool toml_can_open(const struct toml *toml, const char *path)
{
    TOML_EACH (entry, toml) {
        if (text_equal(entry->path, path))
            return false;
        if (entry->kind != TOML_TABLE && is_below(path, entry->path))
            return false;
        if (is_below(entry->path, path) && entry->table_length < strlen(path))
            return false;
    }
    return true;
}

void toml_add_header(struct buf *out, const char *path)
{
    for (const char *before = "["; *path; before = ".") {
        int length = (int)strcspn(path, DOT);
        const char *quote = (int)strspn(path, BARE_KEY) == length ? "" : "\"";

        buf_printf(out, "%s%s%.*s%s", before, quote, length, path, quote);
        path += length + (path[length] != '\0');
    }
    buf_add_str(out, "]\n");
}

char *toml_set(const struct toml *toml, const char *table, const char *key, const char *value)
{
    AUTO(drop_str) char *path = xformat("%s" DOT "%s", table, key);
    const struct toml_entry *old = toml_find(toml, path), *header = toml_find(toml, table);
    const char *text = toml->text;
    struct buf out = { 0 };

    if (old && !toml_is_header(old))
        return xformat("%.*s%s%s", (int)old->start, text, value, text + old->end);
    if (old || toml_below(toml, path) ||
        (header ? header->kind != TOML_TABLE : !toml_can_open(toml, table)))
        return NULL;

    size_t at = header ? header->end : strlen(text);
    buf_add(&out, text, at);
    if (at && text[at - 1] != '\n')
        buf_add_str(&out, "\n");
    if (header) {
        buf_add(&out, text + header->start, strspn(text + header->start, " \t"));
    } else {
        buf_add_str(&out, at ? "\n" : "");
        toml_add_header(&out, table);
    }
    buf_printf(&out, "  %s = %s\n%s", key, value, text + at);
    return buf_take(&out);
}

static size_t line_start(const char *text, size_t at)
{
    while (at && text[at - 1] != '\n')
        at--;
    return at;
}

char *toml_remove(const struct toml *toml, const struct toml_entry *entry)
{
    const char *text = toml->text, *rest = text + entry->end;
    const struct toml_entry *next = toml_next(toml, entry);
    size_t start = line_start(text, entry->start);

    if ((entry > toml->entries && entry[-1].end > start) || (next && next->line == entry->line))
        return NULL;
    if (!toml_is_header(entry)) {
        rest = strchrnul(rest, '\n');
        rest += *rest != '\0';
    } else if (start && line_start(text, start - 1) == start - 1) {
        start--;
    }
    return xformat("%.*s%s", (int)start, text, rest);
}

bool toml_replace(struct toml *toml, char *text)
{
    AUTO(drop_secret) char *taken = text;
    struct error ignored;

    return taken && toml_parse(taken, toml, &ignored);
}

bool toml_revert(struct toml *toml, const struct toml *earlier, const char *table, const char *key)
{
    AUTO(drop_str) char *path = xformat("%s" DOT "%s", table, key);
    const struct toml_entry *old = toml_find(earlier, path), *entry = toml_find(toml, path);

    if (old) {
        AUTO(drop_str)
        char *value = xformat("%.*s", (int)(old->end - old->start), earlier->text + old->start);

        return toml_replace(toml, toml_set(toml, table, key, value));
    }
    if (entry && !toml_replace(toml, toml_remove(toml, entry)))
        return false;

    const struct toml_entry *header = toml_find(toml, table);
    bool is_spare = header && header->kind == TOML_TABLE && !toml_find(earlier, table) &&
                    toml_table_end(toml, header) == header->end;
    return !is_spare || toml_replace(toml, toml_remove(toml, header));
}
