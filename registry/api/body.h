/* The body of a blob's reply. A handler lists what is to be sent, and this decides how it reaches
 * the socket: a stored file through net_conn_send_file, and a download through a buffer.
 *
 * Ownership: part of a request, which drops it. Start from { 0 }. Threads: the connection's. */
#pragma once

#include "common/buf.h"
#include "registry/api/v2/range.h"
#include "registry/pull/blob_reader.h"

struct request;

struct reply_body {
    struct blob_reader *reader; /* owned; the source of the ranges */
    bool has_file;              /* the reader's blob is complete, and `file` is open */
    int file;

    struct body_part *parts;
    size_t count;
    struct buf text; /* of all parts that are text */
    uint64_t length; /* or SIZE_UNKNOWN */
    bool is_reply;   /* no other reply has replaced it */
};

/* Takes the reader. */
void body_open(struct reply_body *body, struct blob_reader *reader);
void body_add_text(struct reply_body *body, const char *text);

/* A range that ends at SIZE_UNKNOWN must be the only part. */
void body_add_range(struct reply_body *body, struct byte_range range);

/* Make `request->reply_body` the reply; or no body, with the Content-Length of one. Both are true.
 */
bool reply_with_body(struct request *request, unsigned status);
bool reply_without_body(struct request *request, unsigned status, uint64_t length);

/* For reply.c: sends the head and the body. False if the connection must end. */
bool body_send(struct request *request, const struct buf *head);

/* Ends `request->reply_body`. If its file has shrunk, tells the store and sets the request's error.
 */
void body_close(struct request *request, bool sent);
