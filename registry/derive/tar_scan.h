/* Lists the entries of a layer with libarchive, and says which bytes make up each.
 * Private to derive/. Threads: reentrant. */
#pragma once

#include "registry/derive/layer_reader.h"

#define TAR_BLOCK 512
#define TAR_MAX_HEADERS MIB /* of one entry, with its long names, xattrs and sparse map */

enum tar_type {
    TAR_FILE,
    TAR_SPECIAL, /* a device or a FIFO */
    TAR_SYMLINK,
    TAR_FOLDER,
    TAR_HARD_LINK,
};

/* Each entry starts where the one before it ends. Only TAR_FILE has more than headers. */
struct tar_entry {
    enum tar_type type;
    const char *path;
    const char *target; /* of a link */
    bool is_inherited;  /* it has the setgid bit or a default ACL, which affect new children */
    bool has_data;
    uint64_t length; /* of its headers, data and padding */
    const char *headers;
};

/* The entry is valid only during the call. */
typedef bool tar_visitor(void *arg, const struct tar_entry *entry, struct error *err);

/* Runtimes read layers with Go's archive/tar. This fails with ERR_INVALID at an entry that they
 * might read otherwise than libarchive does, or that has a meaning to overlayfs itself. */
bool tar_scan(const struct source_layer *layer, tar_visitor *visit, void *arg, struct error *err);
