/* Moving an upload from the member that has it to the one that its next request has reached. */
#include "common/file.h"
#include "registry/fleet/private.h"
#include "registry/pull/peers/pushed.h"

#define PART_SIZE (4 * MIB)
#define PART_MAX_WAIT (10 * SECOND) /* longer than upload_borrow waits for a request to end */

struct upload_holder {
    struct member_name member;
    uint64_t size;
};

static bool note_holder(void *arg, const char *member, struct peer_reply *reply,
                        const struct error *err)
{
    struct upload_holder *holder = arg;

    if (err->kind)
        return true;
    TEXT_COPY(holder->member.text, member);
    holder->size = message_number(reply->fields, "size", 0);
    return false;
}

/* The digest at the end of the upload checks these bytes too. */
static bool copy_parts(struct peers *peers, json_t *request, const struct upload_holder *holder,
                       struct upload *upload, struct error *err)
{
    AUTO(peer_reply_drop) struct peer_reply reply = { 0 };

    while (upload_size(upload) < holder->size) {
        AUTO(buf_drop) struct buf part = { 0 };

        message_set_number(request, "offset", upload_size(upload));
        if (!peer_call(peers, &(struct peer_call){ holder->member.text, request, PART_MAX_WAIT },
                       &reply, err) ||
            (reply.body && !http_read_all(reply.body, PART_SIZE,
                                          (struct deadline){ clock_ms() + MINUTE }, &part, err)))
            return false;
        if (!part.length)
            return fail(err, ERR_UPSTREAM, "it has become shorter");
        if (!upload_write(upload, part.data, part.length, err))
            return false;
    }
    return true;
}

struct upload *fleet_borrow_upload(const struct fleet *fleet, const struct repo *repo,
                                   const char *owner, const char *id, struct error *err)
{
    struct upload *upload = upload_borrow(fleet->uploads, repo, owner, id, err);
    struct peers *peers = cache_pushed_peers(fleet->cache);
    struct upload_holder holder = { 0 };

    if (upload || !peers || err->kind != ERR_NOT_FOUND)
        return upload;

    json_auto_t *request = message_new("upload", repo);
    message_set_text(request, "owner", owner);
    message_set_text(request, "upload", id);
    peers_broadcast(peers, &(struct broadcast){ request, .pushed_only = true, .wait = PART_MAX_WAIT,
                                                .visit = note_holder, .arg = &holder });
    if (!*holder.member.text)
        return NULL;

    pushed_announce(fleet->cache);
    upload = upload_begin(fleet->uploads, repo, owner, id, DIGEST_SHA256, err);
    if (!upload)
        return NULL;

    bool copied =
        upload_expect(upload, holder.size, err) && copy_parts(peers, request, &holder, upload, err);
    if (!copied) {
        error_prefix(err, "taking the upload over from %s", holder.member.text);
        upload_cancel(upload);
    }
    /* Releasing it records its size, so that a request which breaks off goes back only to there. */
    upload_release(&upload);
    if (!copied)
        return NULL;

    AUTO(peer_reply_drop) struct peer_reply reply = { 0 };
    message_set_flag(request, "cancel", true);
    peer_call(peers, &(struct peer_call){ holder.member.text, request, PART_MAX_WAIT }, &reply,
              err);
    return upload_borrow(fleet->uploads, repo, owner, id, err);
}

bool answer_upload(const struct fleet *fleet, const json_t *request, struct fleet_answer *out,
                   struct error *err)
{
    uint64_t offset = message_number(request, "offset", SIZE_UNKNOWN);
    AUTO(upload_release) struct upload *upload = NULL;
    struct repo repo;

    if (!message_repo(request, &repo, err) ||
        !(upload = upload_borrow(fleet->uploads, &repo, message_text(request, "owner"),
                                 message_text(request, "upload"), err)))
        return false;

    uint64_t size = upload_size(upload), length = offset < size ? MIN(size - offset, PART_SIZE) : 0;
    message_set_number(out->fields, "size", size);
    if (message_flag(request, "cancel"))
        upload_cancel(upload);
    else if (length &&
             !file_read_at(upload_fd(upload), buf_extend(&out->body, length), length, offset))
        return fail_errno(err, "reading the upload");
    return true;
}
