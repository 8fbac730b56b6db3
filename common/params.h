/* The parameters of a query or a form, decoded. Threads: all are reentrant. */
#pragma once

#include "common/error.h"
#include "common/text.h"

#define MAX_PARAMS 128

/* Start from { 0 }; params_drop wipes the values, and suits AUTO. */
struct params {
    struct strings names, values;
};

/* Only in a form is `+` a space: in a query it is far more often part of a media type. */
bool params_parse(const char *text, bool is_form, struct params *out, struct error *err);
const char *params_get(const struct params *params, const char *name); /* the first, or NULL */

/* All but `omitted`, as a query for the caller to free; NULL if that leaves none. */
char *params_encode(const struct params *params, const char *omitted);
void params_drop(struct params *params);
