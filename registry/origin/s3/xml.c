#include "registry/origin/s3/xml.h"

#include <expat.h>
#include <string.h>
#include <time.h>

#include "common/clock.h"
#include "common/encoding.h"

#define MAX_DEPTH 8
#define MAX_ELEMENTS 32768

struct xml_reader {
    XML_Parser parser;
    json_t *open[MAX_DEPTH + 1];
    unsigned depth, elements;
    bool stopped; /* expat may call a handler once more */
    struct buf text;
};

static void stop(struct xml_reader *reader)
{
    reader->stopped = true;
    XML_StopParser(reader->parser, XML_FALSE);
}

static void on_start(void *arg, const char *name, UNUSED const char **attributes)
{
    struct xml_reader *reader = arg;

    if (reader->depth == MAX_DEPTH || ++reader->elements > MAX_ELEMENTS)
        stop(reader);
    if (reader->stopped)
        return;

    json_t *parent = reader->open[reader->depth++];
    if (!json_object_get(parent, name))
        json_object_set_new_nocheck(parent, name, json_array());
    reader->open[reader->depth] = must(json_object());
    json_array_append_new(json_object_get(parent, name), reader->open[reader->depth]);
    buf_drop(&reader->text);
}

static void on_text(void *arg, const char *text, int length)
{
    buf_add(&((struct xml_reader *)arg)->text, text, (size_t)length);
}

static void on_end(void *arg, UNUSED const char *name)
{
    struct xml_reader *reader = arg;

    if (!reader->stopped)
        json_object_set_new(reader->open[reader->depth--], "", json_text(reader->text.data ?: ""));
    buf_drop(&reader->text);
}

static void on_doctype(void *arg, UNUSED const char *name, UNUSED const char *system,
                       UNUSED const char *public, UNUSED int has_subset)
{
    stop(arg);
}

json_t *xml_parse(const void *bytes, size_t length)
{
    json_auto_t *document = json_object();
    struct xml_reader reader = { must(XML_ParserCreate(NULL)), { document } };
    const char *text = bytes;

    /* A store sends white space, even before the declaration, to keep a slow request alive. */
    for (; length > 0 && *text && strchr(" \r\n", *text); length--)
        text++;
    XML_SetUserData(reader.parser, &reader);
    XML_SetElementHandler(reader.parser, on_start, on_end);
    XML_SetCharacterDataHandler(reader.parser, on_text);
    XML_SetStartDoctypeDeclHandler(reader.parser, on_doctype);

    bool ok = length <= XML_MAX_SIZE &&
              XML_Parse(reader.parser, text, (int)length, XML_TRUE) == XML_STATUS_OK;
    XML_ParserFree(reader.parser);
    buf_drop(&reader.text);
    return ok ? TAKE(document) : NULL;
}

json_t *xml_child(const json_t *parent, const char *name, size_t index)
{
    return json_array_get(json_object_get(parent, name), index);
}

const char *xml_text(const json_t *parent, const char *name)
{
    return json_member(xml_child(parent, name, 0), "");
}

void xml_escape(struct buf *out, const char *text)
{
    for (; *text; text++)
        if (strchr("<>&", *text))
            buf_printf(out, "&#%d;", *text);
        else
            buf_add(out, text, 1);
}

int64_t time_from_iso8601(const char *text)
{
    struct tm utc = { 0 };

    return text && strptime(text, "%Y-%m-%dT%H:%M:%S", &utc) ? timegm(&utc) * SECOND : 0;
}

int64_t milliseconds_of(const char *text)
{
    const char *point = text ? strchr(text, '.') : NULL;
    int64_t milliseconds = 0;

    for (int unit = 100; point && unit > 0 && *++point >= '0' && *point <= '9'; unit /= 10)
        milliseconds += (int64_t)unit * (*point - '0');
    return milliseconds;
}
