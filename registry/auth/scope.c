#include "registry/auth/scope.h"

#include <string.h>

#include "common/buf.h"
#include "registry/config/config.h"

struct scope {
    const char *type, *name;
    unsigned rights;
};

bool scopes_gather(const struct params *params, char **out, struct error *err)
{
    AUTO(buf_drop) struct buf scopes = { 0 };

    for (size_t i = 0; i < params->names.count; i++)
        if (text_equal(params->names.items[i], "scope") && *params->values.items[i])
            buf_printf(&scopes, "%s%s", scopes.length ? " " : "", params->values.items[i]);
    if (scopes.length > MAX_SCOPES_SIZE)
        return fail(err, ERR_INVALID,
                    "the scopes take more than the limit of %s" FIX "ask for fewer",
                    human_size(MAX_SCOPES_SIZE).text);

    /* A query may write a space as a plus, which no scope contains. */
    for (char *plus = scopes.data; plus && (plus = strchr(plus, '+'));)
        *plus = ' ';
    *out = scopes.length ? buf_take(&scopes) : NULL;
    return true;
}

static unsigned parse_actions(char *actions)
{
    unsigned rights = 0;

    for (const char *action; (action = strsep(&actions, ","));)
        rights |= text_equal(action, "pull")     ? RIGHT_PULL
                  : text_equal(action, "push")   ? RIGHT_PUSH
                  : text_equal(action, "delete") ? RIGHT_DELETE
                  : text_equal(action, "*")      ? RIGHT_PULL | RIGHT_PUSH | RIGHT_DELETE
                                                 : 0;
    return rights;
}

/* Removes the next scope from `*rest`. A malformed one asks for no rights. */
static bool next_scope(char **rest, struct scope *out)
{
    char *text = strtok_r(NULL, " ", rest);

    if (!text)
        return false;

    /* The name may hold a host with a port, and the type a class: "repository(plugin)". */
    char *name = strchr(text, ':'), *actions = strrchr(text, ':');
    *out = (struct scope){ "", "" };
    if (name != actions) {
        *actions = text[strcspn(text, "(:")] = '\0';
        *out = (struct scope){ text, name + 1, parse_actions(actions + 1) };
    }
    return true;
}

static unsigned rights_on(const char *scopes, const char *type, const char *name)
{
    AUTO(drop_str) char *copy = xstrdup(scopes);
    unsigned rights = 0;
    struct scope scope;

    for (char *rest = copy; next_scope(&rest, &scope);)
        if (text_equal(scope.type, type) && text_equal(scope.name, name))
            rights |= scope.rights;
    return rights;
}

unsigned scopes_rights(const char *scopes, const char *repository)
{
    return rights_on(scopes, "repository", repository);
}

bool scopes_have_catalog(const char *scopes)
{
    return rights_on(scopes, "registry", "catalog") & RIGHT_PULL;
}

bool scopes_only_pull(const char *scopes)
{
    AUTO(drop_str) char *copy = xstrdup(scopes);
    struct scope scope;

    for (char *rest = copy; rest && next_scope(&rest, &scope);)
        if (scope.rights != RIGHT_PULL)
            return false;
    return scopes;
}
