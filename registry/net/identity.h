/* The server's current certificate and names, kept up to date by a thread of its own.
 *
 * That thread reads only the files that the config names, never the data folder, and holds no lock
 * meanwhile: a disk that hangs stops no handshake.
 * Ownership: borrows the config until identity_drop. Threads: any function, any thread. */
#pragma once

#include <openssl/types.h>

#include "common/buf.h"
#include "registry/config/config.h"

struct identity;

struct identity *identity_open(const struct config *config, struct error *err);
void identity_drop(struct identity **identity); /* accepts NULL; suits AUTO */

/* Returns a reference, which the caller releases with SSL_CTX_free. */
SSL_CTX *identity_context(struct identity *identity);

/* These implement the net_ functions of the same names in net.h. */
const char *identity_ca_path(const struct identity *identity);
bool identity_ca_pem(struct identity *identity, struct buf *out);
int64_t identity_expiry(struct identity *identity);
void identity_certificate_names(struct identity *identity, struct strings *out);
bool identity_has_name(struct identity *identity, const char *name);
