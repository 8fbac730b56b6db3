#include "registry/node/daemon_socket.h"

#include <arpa/inet.h>
#include <curl/curl.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "common/clock.h"

#define CALL_TIMEOUT (5 * SECOND)
#define GRPC_UNIMPLEMENTED "grpc-status: 12\r"
#define MAX_REPLY_SIZE (1 * MIB)

static size_t collect(char *bytes, UNUSED size_t one, size_t length, void *reply)
{
    struct buf *out = reply;

    if (out->length + length > MAX_REPLY_SIZE)
        return 0;
    buf_add(out, bytes, length);
    return length;
}

static CURLcode perform(struct daemon_request request, const char *socket, struct buf *out)
{
    AUTO(drop_str) char *url = xformat("http://localhost%s", request.path);
    AUTO(buf_drop) struct buf frame = { 0 };
    struct curl_slist *headers = must(curl_slist_append(NULL, "Content-Type: application/grpc"));
    CURL *curl = must(curl_easy_init());

    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_UNIX_SOCKET_PATH, socket);
    curl_easy_setopt(curl, CURLOPT_PROXY, "");
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, (long)CALL_TIMEOUT);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, collect);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, out);
    if (request.grpc_message) {
        uint32_t length = htonl((uint32_t)request.grpc_message->length);

        buf_add(&frame, "", 1); /* not compressed */
        buf_add(&frame, &length, sizeof length);
        buf_add(&frame, request.grpc_message->data, request.grpc_message->length);
        curl_easy_setopt(curl, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_2_PRIOR_KNOWLEDGE);
        curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
        curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE, (long)frame.length);
        curl_easy_setopt(curl, CURLOPT_POSTFIELDS, frame.data);
        curl_easy_setopt(curl, CURLOPT_HEADERDATA, out);
    }

    CURLcode code = curl_easy_perform(curl);
    curl_easy_cleanup(curl);
    curl_slist_free_all(headers);
    return code;
}

enum running daemon_call(struct daemon_request request, struct buf *out, struct error *why)
{
    AUTO(drop_str) char *real = root_resolve(request.root, request.socket, why);
    AUTO(drop_fd) int fd = real ? open(real, O_PATH | O_CLOEXEC) : -1;

    /* Under a root, the path may be longer than a socket's address can be. */
    AUTO(drop_str) char *short_path = xformat("/proc/self/fd/%d", fd);

    if (fd < 0 || access(short_path, W_OK) < 0) {
        error_set_errno(why, "opening %s", request.socket);
        return RUNNING_UNKNOWN;
    }

    CURLcode code = perform(request, short_path, out);
    buf_add_str(out, "");

    /* gRPC may reset the stream for a service that it lacks before libcurl has taken the reply. */
    if (request.grpc_message &&
        (code == CURLE_HTTP2_STREAM || strstr(out->data, GRPC_UNIMPLEMENTED)))
        return RUNNING_CRI_FAILED;
    if (code == CURLE_OK)
        return RUNNING_CURRENT;
    error_set(why, ERR_IO, "no answer on %s: %s", request.socket, curl_easy_strerror(code));
    return code == CURLE_COULDNT_CONNECT ? RUNNING_STOPPED : RUNNING_UNKNOWN;
}
