#include "registry/auth/htpasswd.h"

#include <crypt.h>
#include <openssl/crypto.h>
#include <stdlib.h>
#include <string.h>

#include "common/encoding.h"
#include "common/log.h"
#include "common/oci/digest.h"
#include "common/text.h"

#define MAX_FILE_SIZE (4 * MIB)
#define BCRYPT_LENGTH 60

struct user {
    char hash[BCRYPT_LENGTH + 1];
    uint64_t version;
    struct digest proven; /* a salted hash of the password, once bcrypt has accepted it */
};

static const char *add_user(struct table *users, char *line)
{
    char *hash = line, *name = strsep(&hash, ":");

    if (!hash || !*name || strlen(name) > USER_MAX_LENGTH)
        return "it is not NAME:HASH";
    if (!text_after(hash, "$2") || strlen(hash) != BCRYPT_LENGTH)
        return "its hash is not bcrypt; write it again with htpasswd -B";

    struct user *user = xalloc(sizeof *user);
    TEXT_COPY(user->hash, hash);
    memcpy(&user->version, digest_of(DIGEST_SHA256, hash, BCRYPT_LENGTH).bytes,
           sizeof user->version);
    user->version |= 1;
    free(table_put(users, name, user));
    return NULL;
}

bool htpasswd_refresh(struct htpasswd *file, const char *path, struct error *err)
{
    AUTO(buf_drop) struct buf text = { 0 };
    size_t number = 1;

    LOCKED(&file->lock);
    if (!file_changed(path, &file->stamp) && !file->unreadable)
        return true;

    bool was_unreadable = file->unreadable;
    table_clear(&file->users, free);
    file->unreadable = !file_read_text(path, MAX_FILE_SIZE, &text, err);
    if (file->unreadable) {
        if (!was_unreadable)
            log_event(LOG_ERROR, "logins are refused until auth.htpasswd can be read",
                      LOG_ERR(err));
        return fail_context(err, "auth.htpasswd");
    }
    random_bytes(file->salt, sizeof file->salt);
    for (char *rest = text.data, *line; (line = strsep(&rest, "\n")); number++) {
        line = text_trim(line);

        const char *mistake = *line && *line != '#' ? add_user(&file->users, line) : NULL;
        if (mistake)
            log_printf(LOG_WARN, "%s:%zu is ignored: %s", path, number, mistake);
    }
    log_event(LOG_INFO, "users loaded", LOG_STR("path", path), LOG_NUM("users", file->users.count));
    return true;
}

void htpasswd_drop(struct htpasswd *file)
{
    table_clear(&file->users, free);
}

uint64_t htpasswd_version(struct htpasswd *file, const char *name)
{
    LOCKED(&file->lock);
    const struct user *user = table_get(&file->users, name);

    return user ? user->version : 0;
}

/* The caller holds the lock. */
static struct digest proof_of(const struct htpasswd *file, const char *password)
{
    AUTO(hasher_drop) struct hasher *hasher = hasher_new(DIGEST_SHA256);

    hasher_add(hasher, file->salt, sizeof file->salt);
    hasher_add(hasher, password, strlen(password));
    return hasher_result(hasher);
}

static bool copy_hash(UNUSED const char *name, void *user, void *copy)
{
    TEXT_COPY(((struct user *)copy)->hash, ((struct user *)user)->hash);
    return true;
}

/* Copies the user. An unknown user gets another's hash, so that the check takes as long. */
static bool is_proven(struct htpasswd *file, const char *name, const char *password,
                      struct user *copy)
{
    LOCKED(&file->lock);
    const struct user *user = table_get(&file->users, name);
    struct digest proof = proof_of(file, password);

    *copy = user ? *user : (struct user){ 0 };
    if (!user)
        table_filter(&file->users, copy_hash, copy);
    return CRYPTO_memcmp(&proof, &copy->proven, sizeof proof) == 0;
}

static bool bcrypt_matches(const char *hash, const char *password)
{
    AUTO(drop_mem) struct crypt_data *scratch = xalloc(sizeof *scratch);
    const char *result = crypt_rn(password, hash, scratch, sizeof *scratch);

    return result && strlen(result) == BCRYPT_LENGTH &&
           CRYPTO_memcmp(result, hash, BCRYPT_LENGTH) == 0;
}

static bool remember(struct htpasswd *file, const char *name, const char *password,
                     uint64_t version)
{
    LOCKED(&file->lock);
    struct user *user = table_get(&file->users, name);

    if (!user || user->version != version)
        return false;
    user->proven = proof_of(file, password);
    return true;
}

bool htpasswd_verify(struct htpasswd *file, const char *name, const char *password)
{
    struct user user;

    if (is_proven(file, name, password, &user))
        return true;

    /* Concurrent logins with one password cost one bcrypt, because the later ones find the cached
     * result once they have the lock. */
    LOCKED(&file->hashing);
    return is_proven(file, name, password, &user) ||
           (!client_is_gone() && bcrypt_matches(user.hash, password) &&
            remember(file, name, password, user.version));
}
