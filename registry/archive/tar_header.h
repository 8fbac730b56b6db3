/* The little that it takes to write a tar file of regular files. Each of libarchive's writers links
 * all the others, and with them libxml2 and ICU. Threads: all are reentrant. */
#pragma once

#include "common/buf.h"

#define TAR_BLOCK ((size_t)512)

/* Appends what precedes a file's bytes. It has no owner and no time, so that the same files give
 * the same archive. */
void tar_add_header(struct buf *out, const char *path, uint64_t size);

/* How many zeros follow a file's bytes. Two more blocks of them end the archive. */
size_t tar_padding(uint64_t size);
