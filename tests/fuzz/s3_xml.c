/* The XML that a store or STS sends, and the text that goes back to it. */
#include "common/encoding.h"
#include "registry/origin/s3/xml.h"
#include "tests/fuzz/fuzz.h"

static void check_tree(json_t *element, unsigned depth)
{
    const char *name;
    json_t *children;

    assert(json_is_object(element) && depth <= 8);
    assert(depth == 0 || json_member(element, ""));
    json_object_foreach (element, name, children) {
        if (!*name)
            continue;

        size_t count = json_array_size(children);
        assert(count > 0 && !xml_child(element, name, count));
        time_from_iso8601(xml_text(element, name));
        for (size_t i = 0; i < count; i++)
            check_tree(xml_child(element, name, i), depth + 1);
    }
}

/* An ETag is sent back as it came, and cannot add elements to the request. */
static void check_escaping(const char *text)
{
    AUTO(buf_drop) struct buf request = { 0 };

    buf_add_str(&request, "<ETag>");
    xml_escape(&request, text);
    buf_add_str(&request, "</ETag>");

    json_auto_t *document = xml_parse(request.data, request.length);
    assert(!document || json_object_size(xml_child(document, "ETag", 0)) == 1);
    assert(!is_plain(text, "") || text_equal(xml_text(document, "ETag"), text));
}

void fuzz(char *input, size_t length)
{
    json_auto_t *document = xml_parse(input, length);

    if (document) {
        assert(json_object_size(document) == 1);
        check_tree(document, 0);
    }
    check_escaping(input);
}
