/* A list of images in any of its forms. Whatever is taken from it is a valid name. */
#include "registry/images/lists/image_list.h"
#include "common/oci/reference.h"
#include "tests/fuzz/fuzz.h"

static char *lookup(const char *name)
{
    static char value[] = "v1";

    return *name == 'S' ? value : NULL;
}

void fuzz(char *input, size_t length)
{
    struct image_file file = { "fuzz", input, length, lookup };
    struct error err = { 0 };
    struct reference reference;
    struct repo repo;

    for (int for_removal = 0; for_removal < 2; for_removal++) {
        AUTO(image_list_drop) struct image_list list = { .for_removal = for_removal };

        explained(image_list_add_file(&list, &file, &err), &err);
        for (size_t i = 0; i < list.names.count; i++)
            assert(is_plain(list.names.items[i], ",;#$") &&
                   image_parse(list.names.items[i], &repo, &reference, &err));
    }
}
