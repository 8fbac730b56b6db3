/* Writes an OCI image layout, as a folder or a tar file. Unless it is finished, nothing stays.
 *
 * Ownership: the opener's, until layout_writer_drop. Threads: one at a time. */
#pragma once

#include "registry/archive/byte_source.h"

struct layout_writer;

/* A name that ends in .tar is a tar file, and replaces any that exists. So is "-", which is
 * standard output. Any other is a folder, which must be new or empty. */
struct layout_writer *layout_writer_open(const char *path, struct error *err);
void layout_writer_drop(struct layout_writer **writer); /* accepts NULL; suits AUTO */

/* Checks the bytes against the digest and against `source.size`, which must be known. */
bool layout_writer_add_blob(struct layout_writer *writer, const struct digest *digest,
                            struct byte_source source, struct error *err);

/* Adds the two lists of images; `docker_manifest` may be NULL. True means durable. */
bool layout_writer_finish(struct layout_writer *writer, const char *index,
                          const char *docker_manifest, struct error *err);
