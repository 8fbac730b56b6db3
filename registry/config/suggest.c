#include "registry/config/suggest.h"

#include <ctype.h>
#include <limits.h>
#include <string.h>

#include "common/buf.h"
#include "registry/config/values.h"

#define WORD_MAX 48

/* Keeps only letters and digits, in lowercase, so that maxSize, max-size and max_size are equal. */
static size_t fold(const char *text, char out[WORD_MAX])
{
    size_t length = 0;

    for (; *text && length < WORD_MAX; text++)
        if (isalnum((unsigned char)*text))
            out[length++] = (char)tolower((unsigned char)*text);
    return length;
}

/* The Levenshtein distance, with a swap of adjacent characters counted as one edit. */
static unsigned edit_distance(const char *first, const char *second)
{
    char a[WORD_MAX], b[WORD_MAX];
    size_t rows = fold(first, a), columns = fold(second, b);
    unsigned cost[WORD_MAX + 1][WORD_MAX + 1];

    for (size_t i = 0; i <= rows; i++) {
        for (size_t j = 0; j <= columns; j++) {
            unsigned best = (unsigned)(i + j);

            if (i > 0 && j > 0)
                best = MIN(MIN(cost[i - 1][j], cost[i][j - 1]) + 1,
                           cost[i - 1][j - 1] + (a[i - 1] != b[j - 1]));
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = MIN(best, cost[i - 2][j - 2] + 1);
            cost[i][j] = best;
        }
    }
    return cost[rows][columns];
}

/* Whether `key` is the setting with its section in front, as in log_level or tls.cert. */
static bool is_flattened(const char *key, const char *parent, const char *name)
{
    AUTO(drop_str) char *joined = xformat("%s%s", parent, name);

    return edit_distance(key, joined) == 0;
}

static unsigned distance(const char *key, const char *parent, const struct setting *setting)
{
    AUTO(drop_str) char *delimited = xformat("|%s|", key);

    if ((setting->known_as && strcasestr(setting->known_as, delimited)) ||
        is_flattened(key, parent, setting->key))
        return 0;
    return edit_distance(key, setting->key);
}

struct key_suggestion {
    const char *key;
    const struct section *home; /* where the key was written */
    const struct section *section;
    const struct setting *setting;
    unsigned score; /* lower is likelier */
};

static void search(struct key_suggestion *guess, const struct section *section, const char *parent)
{
    for (const struct setting *setting = section->settings; setting->key; setting++) {
        unsigned edits = distance(guess->key, parent, setting);
        bool away = section != guess->home;
        /* Another section wins only with a closer match, and only with a good one. */
        unsigned score = 2 * edits + away;

        if (score < guess->score && (!away || edits <= strlen(setting->key) / 4)) {
            guess->section = section;
            guess->setting = setting;
            guess->score = score;
        }
        if (setting->section)
            search(guess, setting->section, setting->key);
    }
}

/* In {password: a,b}, YAML takes the rest of the password for a key. */
static bool may_be_secret(const struct node *map, const struct node *member)
{
    for (const struct node *other = map->first; other != member; other = other->next)
        if (other->line == member->line && member->kind == NODE_EMPTY &&
            (text_equal(other->key, "password") || text_equal(other->key, "proxy") ||
             text_equal(other->key, "url")))
            return true;
    return false;
}

bool suggest_key(const struct section *section, const struct node *map, const struct node *member,
                 struct error *err)
{
    /* What follows a colon that lacks its space is a value, and may be a secret. */
    AUTO(drop_str) char *word = must(strndup(member->key, strcspn(member->key, ":= ")));
    struct key_suggestion guess = { word, section, section, section->settings, UINT_MAX };
    struct value_shown key = value_shown(word);
    AUTO(buf_drop) struct buf valid = { 0 };

    if (may_be_secret(map, member))
        return fail_at(err, member, "a comma cuts a value short" FIX "put the value in quotes");

    if (schema_find(section, word))
        return fail_at(err, member, "%s needs a colon and then a space before its value", word);

    search(&guess, &schema_root, "");
    if (guess.section != section)
        return fail_at(err, member, "unknown key \"%s\" %s" FIX "\"%s\" belongs %s", key.text,
                       section->name, guess.setting->key, guess.section->name);
    if (guess.score > 0 && strchr(word, '.') && member->kind != NODE_TEXT)
        return fail_at(err, member,
                       "unknown key \"%s\" %s" FIX "a host belongs directly under upstreams",
                       key.text, section->name);

    for (const struct setting *setting = section->settings; setting->key; setting++)
        buf_printf(&valid, "%s%s", valid.length ? ", " : "", setting->key);
    return fail_at(err, member, "unknown key \"%s\" %s" FIX "the nearest is \"%s\" (valid: %s)%s",
                   key.text, section->name, guess.setting->key, valid.data,
                   text_non_ascii_note(word));
}

bool suggest_check_product(const struct node *root, struct error *err)
{
    const struct node *version = node_get(root, "version");

    if (!version ||
        !(node_get(root, "storage") || node_get(root, "http") || node_get(root, "proxy")))
        return true;
    return fail_at(err, version,
                   "this is a config.yml of distribution (registry:2)" FIX
                   "Stowage has listen for http.addr, tls for http.tls, data_dir for "
                   "storage.filesystem.rootdirectory, auth.htpasswd for auth.htpasswd.path, and "
                   "upstreams with default_upstream for proxy; start from config.example");
}
