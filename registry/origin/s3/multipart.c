/* Multipart uploads. */
#include <inttypes.h>

#include "common/encoding.h"
#include "registry/origin/s3/private.h"

/* A `number` of 0 means the whole upload. */
static char *query_for(const struct s3_multipart *upload, size_t number)
{
    struct buf query = { 0 };

    if (number)
        buf_printf(&query, "partNumber=%zu&", number);
    buf_add_str(&query, "uploadId=");
    percent_encode(&query, upload->id);
    return buf_take(&query);
}

static char *required(const struct s3 *s3, const char *text, struct error *err)
{
    if (text && *text)
        return xstrdup(text);
    s3_fail_malformed(s3, err);
    return NULL;
}

char *s3_multipart_begin(struct s3 *s3, const char *key, struct error *err)
{
    AUTO(s3_reply_drop) struct s3_reply reply = { 0 };
    struct s3_call call = { "POST", key, "uploads=", .body = &(struct http_upload){ "" },
                            .creates = true };

    return s3_send_and_parse(s3, &call, "InitiateMultipartUploadResult", &reply, err)
               ? required(s3, xml_text(reply.document, "UploadId"), err)
               : NULL;
}

char *s3_multipart_put(struct s3 *s3, const struct s3_multipart *upload, size_t number,
                       struct http_upload body, struct error *err)
{
    AUTO(s3_reply_drop) struct s3_reply reply = { 0 };
    AUTO(drop_str) char *query = query_for(upload, number);
    struct s3_call call = { "PUT", upload->key, query, .body = &body };

    return s3_send_and_read(s3, &call, XML_MAX_SIZE, &reply, err)
               ? required(s3, http_header(reply.stream, "ETag"), err)
               : NULL;
}

char *s3_multipart_copy(struct s3 *s3, const struct s3_multipart *upload, size_t number,
                        const char *from, uint64_t offset, uint64_t length, struct error *err)
{
    AUTO(s3_reply_drop) struct s3_reply reply = { 0 };
    AUTO(drop_str) char *query = query_for(upload, number);
    AUTO(drop_str) char *range = xformat("bytes=%" PRIu64 "-%" PRIu64, offset, offset + length - 1);
    struct s3_call call = { "PUT",
                            upload->key,
                            query,
                            .copy_from = from,
                            .copy_range = range,
                            .body = &(struct http_upload){ "" },
                            .slow = true };

    return s3_send_and_parse(s3, &call, "CopyPartResult", &reply, err)
               ? required(s3, xml_text(reply.document, "ETag"), err)
               : NULL;
}

bool s3_multipart_complete(struct s3 *s3, const struct s3_multipart *upload,
                           const struct strings *etags, struct error *err)
{
    AUTO(s3_reply_drop) struct s3_reply reply = { 0 };
    AUTO(drop_str) char *query = query_for(upload, 0);
    AUTO(buf_drop) struct buf parts = { 0 };

    buf_add_str(&parts,
                "<CompleteMultipartUpload xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\">");
    for (size_t i = 0; i < etags->count; i++) {
        buf_printf(&parts, "<Part><PartNumber>%zu</PartNumber><ETag>", i + 1);
        xml_escape(&parts, etags->items[i]);
        buf_add_str(&parts, "</ETag></Part>");
    }
    buf_add_str(&parts, "</CompleteMultipartUpload>");

    struct s3_call call = { "POST", upload->key, query, .slow = true,
                            .body = &(struct http_upload){ parts.data, .length = parts.length } };
    return s3_send_and_parse(s3, &call, "CompleteMultipartUploadResult", &reply, err);
}

bool s3_multipart_abort(struct s3 *s3, const struct s3_multipart *upload, struct error *err)
{
    AUTO(s3_reply_drop) struct s3_reply reply = { 0 };
    AUTO(drop_str) char *query = query_for(upload, 0);

    return s3_send_and_read(s3, &(struct s3_call){ "DELETE", upload->key, query }, XML_MAX_SIZE,
                            &reply, err) ||
           err->kind == ERR_NOT_FOUND;
}
