#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length);

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length)
{
    AUTO(drop_str) char *input = memcpy(xalloc(length + 1), bytes, length);

    fuzz(input, length);
    return 0;
}

char *next_line(char **input)
{
    char *line = *input;

    *input += strcspn(line, "\n");
    if (**input)
        *(*input)++ = '\0';
    return line;
}

bool explained(bool ok, struct error *err)
{
    assert(ok || (err->kind && *error_message(err).text));
    *err = (struct error){ 0 };
    return ok;
}

bool is_plain(const char *text, const char *banned)
{
    for (; *text; text++)
        if (*text <= ' ' || *text > '~' || strchr(banned, *text))
            return false;
    return true;
}
