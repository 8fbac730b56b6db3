/* Runtimes' TOML files: spans lie within the text, and an edit reads back as it was meant. */
#include "registry/node/toml.h"

#include "registry/node/block.h"
#include "tests/fuzz/fuzz.h"

void fuzz(char *input, UNUSED size_t length)
{
    AUTO(toml_drop) struct toml toml = { 0 };
    struct error err = { 0 };
    AUTO(drop_str) char *text = block_strip(input, &err);

    if (!text || !explained(toml_parse(text, &toml, &err), &err))
        return;
    TOML_EACH (entry, &toml) {
        assert(entry->start < entry->end && entry->end <= strlen(text));
        assert(entry->table_length <= strlen(entry->path));
        if (toml_is_header(entry))
            assert(toml_table_end(&toml, entry) <= strlen(text));
    }

    AUTO(drop_str) char *edited = toml_set(&toml, "a" DOT "b", "k", "\"v\"");
    if (!edited || toml.count + 2 > TOML_MAX_ENTRIES)
        return;
    assert(toml_parse(edited, &toml, &err));
    assert(text_equal(toml_text(toml_find(&toml, "a" DOT "b" DOT "k")), "v"));
}
