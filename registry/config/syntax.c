#include "registry/config/syntax.h"

#include <string.h>

#include "common/buf.h"
#include "common/text.h"

#define NO_BREAK_SPACE "\xc2\xa0"

const char *syntax_check_plain(const char *text)
{
    static const char *const curly_quotes[] = { "\u2018", "\u2019", "\u201c", "\u201d", "\u201e" };

    if (strstr(text, NO_BREAK_SPACE))
        return "this line has a no-break space, as web pages do; retype it with plain spaces";
    for (size_t i = 0; i < LENGTH(curly_quotes); i++)
        if (text_after(text, curly_quotes[i]))
            return "this line has curly quotes; retype them as straight ones (\")";
    return NULL;
}

static size_t count_lines(const char *bytes, size_t length)
{
    size_t lines = 0;

    for (size_t i = 0; i < length; i++)
        lines += bytes[i] == '\n';
    return lines;
}

/* Copies line `number`, counted from 0. NULs are dropped, which makes most UTF-16 readable. */
static char *copy_line(const char *bytes, size_t length, size_t number)
{
    struct buf line = { 0 };

    for (size_t i = 0, at = 0; i < length && at <= number; i++) {
        if (bytes[i] == '\n')
            at++;
        else if (at == number && bytes[i])
            buf_add(&line, bytes + i, 1);
    }
    return buf_take(&line);
}

static const char *advice(const char *line, const char *problem)
{
    if (memchr(line, '\t', strspn(line, " \t-")))
        return "YAML forbids tabs in indentation, so use spaces";
    if (text_after(line, "```"))
        return "remove the ``` lines, which belong to Markdown";
    if (strstr(line, NO_BREAK_SPACE))
        return "retype the line's no-break spaces as plain ones";
    if (strstr(line, "[::") || strstr(line, "]:"))
        return "put an IPv6 address in quotes, like \"[::1]:5000\"";
    if (strstr(problem, "alphabetic or numeric"))
        return "put a key or value that starts with * or & in quotes, like \"*.pkg.dev\"";
    if (strstr(problem, "escape") || strstr(problem, "hexdecimal"))
        return "put a value with backslashes in single quotes";
    if (strstr(problem, "any token") || strstr(problem, "tag"))
        return "put a value that starts with @, %, ! or ` in quotes";
    return "check the indentation, the quotes and brackets, and the space after each colon";
}

bool syntax_explain(const yaml_parser_t *parser, const char *origin, const char *bytes,
                    size_t length, struct error *err)
{
    const char *problem = parser->problem ? parser->problem : "out of memory";

    if (parser->error == YAML_READER_ERROR)
        return fail(err, ERR_INVALID, "%s:%zu: %s" FIX "save the file as plain UTF-8 text", origin,
                    count_lines(bytes, MIN(parser->problem_offset, length)) + 1, problem);

    /* An open quote or a missing colon is noticed lines after the mistake. */
    bool noticed_late =
        parser->context &&
        (strstr(parser->context, "quoted scalar") || strstr(parser->context, "simple key") ||
         strstr(parser->context, "flow sequence") || strstr(parser->context, "flow mapping"));
    size_t number = noticed_late ? parser->context_mark.line : parser->problem_mark.line;
    AUTO(drop_secret) char *line = copy_line(bytes, length, number);

    return fail(err, ERR_INVALID, "%s:%zu: not valid YAML (%s)" FIX "%s", origin, number + 1,
                problem, advice(line, problem));
}
