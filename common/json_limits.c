#include "common/json_limits.h"

#include <stdio.h>

#include "common/text.h"

/* What jansson allocates on a 64-bit machine, with malloc's overhead, besides the text itself. */
#define CONTAINER_COST 240
#define VALUE_COST 88
#define KEY_COST 104

struct json_shape {
    size_t memory;
    int depth;
};

static struct json_shape measure(const char *text, size_t length)
{
    struct json_shape shape = { 0 };
    bool quoted = false;
    int depth = 0;

    for (size_t i = 0; i < length; i++) {
        if (text[i] == '"') {
            quoted = !quoted;
        } else if (quoted) {
            i += text[i] == '\\';
            shape.memory++;
        } else if (text[i] == '{' || text[i] == '[') {
            depth++;
            shape.depth = MAX(shape.depth, depth);
            shape.memory += CONTAINER_COST;
        } else if (text[i] == '}' || text[i] == ']') {
            depth--;
        } else if (text[i] == ',' || text[i] == ':') {
            shape.memory += text[i] == ',' ? VALUE_COST : KEY_COST;
        }
    }
    return shape;
}

json_t *json_decode_reserved(const void *bytes, size_t length, size_t flags,
                             struct reservation *reservation, json_error_t *why)
{
    struct json_shape shape = measure(bytes, length);
    json_error_t refusal = { .line = 1 };

    if (shape.depth > JSON_MAX_DEPTH) {
        snprintf(refusal.text, sizeof refusal.text, "it nests deeper than the limit of %d levels",
                 JSON_MAX_DEPTH);
    } else if (shape.memory > JSON_MAX_MEMORY) {
        snprintf(refusal.text, sizeof refusal.text,
                 "it has so many values that they would take more than the limit of %s of memory",
                 human_size(JSON_MAX_MEMORY).text);
        /* This is where json_error_code looks. */
        refusal.text[sizeof refusal.text - 1] = json_error_out_of_memory;
    } else {
        *reservation = budget_reserve(BUDGET_PARSED, shape.memory);
        return json_loadb(length ? bytes : "", length, flags, why);
    }
    if (why)
        *why = refusal;
    return NULL;
}

bool json_was_too_large(const json_error_t *why)
{
    return json_error_code(why) == json_error_out_of_memory;
}
