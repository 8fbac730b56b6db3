/* A config file, through the YAML tree and the schema. What is accepted is complete and bounded. */
#include "registry/config/reader.h"
#include "registry/config/suggest.h"
#include "tests/fuzz/fuzz.h"

/* Reading such a setting would look at whatever path the fuzzer has made up. */
static bool names_a_path(const struct node *map, const struct section *section)
{
    for (const struct node *member = map->first; member; member = member->next) {
        const struct setting *setting = member->key ? schema_find(section, member->key) : NULL;

        if (setting && setting->type == SETTING_PATH)
            return true;
        if (names_a_path(member, section) ||
            (setting && setting->section && names_a_path(member, setting->section)))
            return true;
    }
    return false;
}

void fuzz(char *input, size_t length)
{
    AUTO(config_drop) struct config *config = config_ref(xalloc(sizeof *config));
    AUTO(tree_drop) struct tree tree = { 0 };
    struct error err = { 0 };
    struct config_reader reader = { &tree, config, "/", &err };

    if (!explained(tree_parse(&tree, "fuzz.yaml", input, length, &err), &err) ||
        !explained(suggest_check_product(tree.root, &err), &err) ||
        names_a_path(tree.root, &schema_root) || !explained(reader_run(&reader), &err))
        return;

    assert(config->limits.connections > 0 && config->limits.idle_timeout >= 10);
    assert(config->max_size == 0 || config->max_size >= 4 * MIB);
    assert(config->upstream_count <= CONFIG_MAX_UPSTREAMS);
    assert(!config->default_upstream || config_find_upstream(config, config->default_upstream));
    for (size_t i = 0; i < config->upstream_count; i++) {
        const struct config_upstream *upstream = &config->upstreams[i];

        assert(upstream->connections >= 1 && upstream->connections <= 32);
        assert(upstream->is_pattern ||
               (upstream->url && config_find_upstream(config, upstream->name) == upstream));
    }
}
