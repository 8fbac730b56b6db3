/* The parts of an upload on their way to the bucket. One is filled while others are sent. Each is a
 * file in the data folder that counts against max_size, so memory does not depend on their size.
 *
 * Ownership: start from the first four members, which it borrows; parts_drop suits AUTO.
 * Threads: one at a time; each part is sent by a thread of its own. */
#pragma once

#include "registry/bucket/private.h"

#define PARTS_IN_FLIGHT 4

struct parts {
    struct s3 *s3;
    struct store *store;
    const struct s3_multipart *multipart; /* needed from the first parts_send */
    struct strings *etags;                /* gains one for each part that has been sent, in order */

    struct blob_writer *filling;
    struct part_in_flight *in_flight[PARTS_IN_FLIGHT]; /* the oldest first */
    size_t in_flight_count;
};

/* Writes into the part that is being filled, which will have at most `part_size` bytes. */
bool parts_write(struct parts *parts, const void *bytes, size_t length, uint64_t offset,
                 uint64_t part_size, struct error *err);

/* Bytes [from, to) of that part. */
struct http_upload parts_range(const struct parts *parts, uint64_t from, uint64_t to);

/* Starts to send its first `length` bytes. The next write goes into another part. */
bool parts_send(struct parts *parts, uint64_t length, struct error *err);
bool parts_await(struct parts *parts, struct error *err); /* all that are being sent */
void parts_drop(struct parts *parts);                     /* waits for them too */
