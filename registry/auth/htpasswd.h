/* The users of an htpasswd file, which is read again whenever it changes. Hashes must be bcrypt.
 *
 * Ownership: start from { 0 }. Threads: any function, any thread. */
#pragma once

#include "common/file.h"
#include "common/table.h"
#include "common/thread.h"

#define USER_MAX_LENGTH 255

struct htpasswd {
    pthread_mutex_t lock;
    pthread_mutex_t hashing; /* one bcrypt at a time, so that guesses cannot take every core */
    struct file_stamp stamp;
    bool unreadable;
    struct table users;
    uint8_t salt[16];
};

/* Reads the file if it has changed. While it cannot be read there are no users, and each call tries
 * again and fails. */
bool htpasswd_refresh(struct htpasswd *file, const char *path, struct error *err);
void htpasswd_drop(struct htpasswd *file);

/* A number that changes with the user's password; 0 for an unknown user. */
uint64_t htpasswd_version(struct htpasswd *file, const char *user);

/* A password that was right before costs one SHA-256. Any other costs one bcrypt, whether or not
 * the user exists. */
bool htpasswd_verify(struct htpasswd *file, const char *user, const char *password);
