#include "common/params.h"

#include <string.h>

#include "common/encoding.h"

bool params_parse(const char *text, bool is_form, struct params *out, struct error *err)
{
    AUTO(drop_secret) char *copy = xstrdup(text);
    char *rest = copy;

    for (char *plus = copy; is_form && (plus = strchr(plus, '+'));)
        *plus = ' ';
    for (char *value; (value = strsep(&rest, "&"));) {
        char *name = strsep(&value, "=");

        if (!percent_decode(name) || (value && !percent_decode(value)))
            return fail(err, ERR_INVALID, "a parameter has a broken %% escape, or an encoded NUL");
        if (out->names.count == MAX_PARAMS)
            return fail(err, ERR_INVALID, "there are more than the limit of %d parameters",
                        MAX_PARAMS);
        if (*name) {
            strings_add(&out->names, name);
            strings_add(&out->values, value ? value : "");
        }
        if (value)
            explicit_bzero(value, strlen(value));
    }
    return true;
}

const char *params_get(const struct params *params, const char *name)
{
    for (size_t i = 0; i < params->names.count; i++)
        if (text_equal(params->names.items[i], name))
            return params->values.items[i];
    return NULL;
}

char *params_encode(const struct params *params, const char *omitted)
{
    struct buf query = { 0 };

    for (size_t i = 0; i < params->names.count; i++) {
        if (text_equal(params->names.items[i], omitted))
            continue;
        buf_add_str(&query, query.length ? "&" : "");
        percent_encode(&query, params->names.items[i]);
        buf_add_str(&query, "=");
        percent_encode(&query, params->values.items[i]);
    }
    return query.data;
}

void params_drop(struct params *params)
{
    for (size_t i = 0; i < params->values.count; i++)
        drop_secret(&params->values.items[i]);
    strings_drop(&params->names);
    strings_drop(&params->values);
}
