/* Edits of registries.yaml: the result is the input with bytes added, and none changed. */
#include "registry/node/yaml_edit.h"

#include "tests/fuzz/fuzz.h"

void fuzz(char *input, UNUSED size_t length)
{
    struct error err = { 0 };
    AUTO(drop_str) char *text = yaml_strip(input);
    AUTO(drop_str)
    char *edited = yaml_add(text, (const char *[]){ "a", "b", NULL }, "v", true, &err);
    AUTO(drop_str) char *undone = yaml_undo(input, input);
    const char *kept = text;

    assert(strlen(undone) <= strlen(text) + 1);
    if (!explained(edited, &err))
        return;
    for (const char *at = edited; *at; at++)
        kept += *at == *kept;
    assert(!*kept && strstr(edited, "\"v\""));
}
