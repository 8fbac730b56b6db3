#include "registry/bucket/parts.h"

#include <stdlib.h>

#include "storage/blob_writer.h"

struct part_in_flight {
    const struct parts *parts;
    struct blob_writer *file;
    size_t number;
    uint64_t length;
    pthread_t thread;

    char *etag; /* NULL after a failure */
    struct error err;
};

static void send_main(void *arg)
{
    struct part_in_flight *part = arg;
    struct http_upload body = { .fd = blob_writer_fd(part->file), .length = part->length };

    part->etag =
        s3_multipart_put(part->parts->s3, part->parts->multipart, part->number, body, &part->err);
}

/* Its file is used again for the next part, unless one is being filled already. */
static bool await_oldest(struct parts *parts, struct error *err)
{
    AUTO(drop_mem) struct part_in_flight *part = parts->in_flight[0];

    parts->in_flight_count--;
    for (size_t i = 0; i < parts->in_flight_count; i++)
        parts->in_flight[i] = parts->in_flight[i + 1];
    pthread_join(part->thread, NULL);
    if (!parts->filling)
        parts->filling = TAKE(part->file);
    blob_writer_drop(&part->file);
    if (!part->etag) {
        *err = part->err;
        return false;
    }
    strings_add(parts->etags, part->etag);
    free(part->etag);
    return true;
}

/* The first file grows as it is written. Without room for another, fewer parts are in flight. */
static bool open_part(struct parts *parts, uint64_t part_size, struct error *err)
{
    if (parts->in_flight_count < PARTS_IN_FLIGHT) {
        parts->filling = blob_writer_new(parts->store, NULL, err);
        if (parts->in_flight_count == 0)
            return parts->filling;
        if (parts->filling && blob_writer_reserve(parts->filling, part_size, err))
            return true;
        blob_writer_drop(&parts->filling);
    }
    return await_oldest(parts, err);
}

bool parts_write(struct parts *parts, const void *bytes, size_t length, uint64_t offset,
                 uint64_t part_size, struct error *err)
{
    return (parts->filling || open_part(parts, part_size, err)) &&
           blob_writer_append(parts->filling, bytes, length, offset, err);
}

struct http_upload parts_range(const struct parts *parts, uint64_t from, uint64_t to)
{
    if (from == to)
        return (struct http_upload){ "" };
    return (struct http_upload){ NULL, blob_writer_fd(parts->filling), from, to - from };
}

bool parts_send(struct parts *parts, uint64_t length, struct error *err)
{
    AUTO(drop_mem) struct part_in_flight *part = xalloc(sizeof *part);

    *part = (struct part_in_flight){ parts, parts->filling,
                                     parts->etags->count + parts->in_flight_count + 1, length };
    if (!thread_start(&part->thread, "upload part", send_main, part, err))
        return false;
    parts->filling = NULL;
    parts->in_flight[parts->in_flight_count++] = TAKE(part);
    return true;
}

bool parts_await(struct parts *parts, struct error *err)
{
    while (parts->in_flight_count > 0)
        if (!await_oldest(parts, err))
            return false;
    return true;
}

void parts_drop(struct parts *parts)
{
    struct error ignored;

    while (parts->in_flight_count > 0)
        await_oldest(parts, &ignored);
    blob_writer_drop(&parts->filling);
}
