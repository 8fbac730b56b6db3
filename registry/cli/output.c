#include "registry/cli/output.h"

#include <errno.h>
#include <stdio.h>

#include "registry/cli/client.h"

const char *member_text(const json_t *object, const char *key)
{
    return json_member(object, key) ?: "";
}

uint64_t member_count(const json_t *object, const char *key)
{
    return (uint64_t)MAX(json_integer_value(json_object_get(object, key)), 0);
}

bool member_flag(const json_t *object, const char *key)
{
    return json_is_true(json_object_get(object, key));
}

const char *plural(uint64_t count)
{
    return count == 1 ? "" : "s";
}

void join_strings(struct buf *out, const json_t *array, const char *suffix)
{
    buf_add_str(out, "");
    for (size_t i = 0; i < json_array_size(array); i++)
        buf_printf(out, "%s%s%s", out->length ? ", " : "",
                   json_string_value(json_array_get(array, i)) ?: "", suffix);
}

void print_json_line(const json_t *value)
{
    json_dumpf(value, stdout, JSON_COMPACT);
    putchar('\n');
}

void print_image_line(FILE *out, const char *verb, const json_t *result)
{
    size_t attachments = member_count(result, "attachments");
    AUTO(buf_drop) struct buf details = { 0 };

    buf_add_str(&details, human_size(member_count(result, "size")).text);
    join_strings(&details, json_object_get(result, "platforms"), "");
    if (attachments)
        buf_printf(&details, ", %zu attachment%s", attachments, attachments > 1 ? "s" : "");
    if (member_flag(result, "attachment"))
        buf_add_str(&details, ", an attachment");
    fprintf(out, "%s %s (%s)\n", verb, member_text(result, "image"), make_printable(details.data));
    fflush(out);
}

int finish_output(int status)
{
    if (fflush(stdout) == 0 && !ferror(stdout))
        return status;
    if (errno != EPIPE) /* as with `| head`, which needs no comment */
        perror("stowage: writing the output");
    return EXIT_FAILED;
}
