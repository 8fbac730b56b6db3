/* The XML replies of S3 and STS, as a tree: an object maps the name of each child element to an
 * array of them, and "" to the element's own text. Attributes are left out.
 *
 * Ownership: the caller's, until json_decref. Threads: all are reentrant. */
#pragma once

#include <jansson.h>

#include "common/buf.h"

#define XML_MAX_SIZE (4 * MIB)

/* An object whose only child is the root element. NULL if the text is not well formed, has a DTD,
 * or is nested more than 8 deep or has more than 32,768 elements. */
json_t *xml_parse(const void *bytes, size_t length);

/* These accept a NULL `parent`, and give NULL for a child that is not there. */
json_t *xml_child(const json_t *parent, const char *name, size_t index);
const char *xml_text(const json_t *parent, const char *name);

void xml_escape(struct buf *out, const char *text);

/* Such as 2013-05-24T00:00:00.000Z, as clock_wall_ms() in whole seconds; 0 for NULL or other text.
 */
int64_t time_from_iso8601(const char *text);
int64_t milliseconds_of(const char *text); /* which that leaves out */
