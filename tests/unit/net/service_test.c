/* A TLS connection, with the test in the place of both the client and the HTTP server. */
#include "tests/unit/check.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/encoding.h"
#include "common/file.h"
#include "registry/net/net.h"

/* More than the kernel's buffers hold. */
#define STREAM_SIZE (12 * MIB + 1)
#define MAX_WAIT (30 * SECOND)

struct fixture {
    char folder[32];
    struct net *net;
    SSL *client;
    int socket;

    /* The HTTP server's side. */
    enum net_need (*_Atomic behavior)(struct fixture *f);
    struct net_conn *conn;
    int http, file;
    uint64_t sent;
    int cause;
    bool broken;
};

static char stream[STREAM_SIZE], copy[STREAM_SIZE];

static void *open_http(void *arg, int fd, struct net_conn *conn)
{
    struct fixture *f = arg;

    f->http = fd;
    f->conn = conn;
    return f;
}

static enum net_need run_http(void *arg)
{
    struct fixture *f = arg;

    return f->behavior(f);
}

static void close_http(void *arg)
{
    struct fixture *f = arg;

    drop_fd(&f->http);
}

static int set_up(void **state)
{
    struct fixture *f = *state = xalloc(sizeof *f);
    AUTO(config_drop) struct config *config = NULL;
    struct error err;

    f->file = memfd_create("blob", 0);
    TEXT_COPY(f->folder, "/tmp/stowage-net-XXXXXX");
    if (!mkdtemp(f->folder) || chdir(f->folder) < 0 || f->file < 0 ||
        !file_write_at(f->file, stream, sizeof stream, 0))
        return -1;
    config = config_load(&(struct config_source){ .listen = "127.0.0.1:0", .data_dir = f->folder },
                         &err);
    f->net = config ? net_open(config, &err) : NULL;

    struct net_handler handler = { f, open_http, run_http, close_http };
    return f->net && net_start(f->net, handler, &err) ? 0 : -1;
}

static int tear_down(void **state)
{
    AUTO(drop_mem) struct fixture *f = *state;

    SSL_free(f->client);
    drop_fd(&f->socket);

    unsigned cut = net_drain(f->net);
    net_drop(&f->net);
    drop_fd(&f->file);
    return cut || unlink("tls/ca.crt") || unlink("tls/ca.key") || rmdir("tls") || chdir("/") ||
           rmdir(f->folder);
}

static void open_connection(struct fixture *f, int version, uint8_t fragment_length)
{
    struct sockaddr_in to = { AF_INET, htons(net_port(f->net)), { htonl(INADDR_LOOPBACK) } };
    SSL_CTX *context = must(SSL_CTX_new(TLS_client_method()));

    f->client = must(SSL_new(context));
    SSL_CTX_free(context);
    SSL_set_max_proto_version(f->client, version);
    SSL_set_tlsext_max_fragment_length(f->client, fragment_length);
    SSL_set_mode(f->client, SSL_MODE_ENABLE_PARTIAL_WRITE);
    f->socket = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(connect(f->socket, (struct sockaddr *)&to, sizeof to), 0);
    SSL_set_fd(f->client, f->socket);
    assert_int_equal(SSL_connect(f->client), 1);
}

static enum net_need send_file(struct fixture *f)
{
    char request;

    if (read(f->http, &request, 1) < 0)
        return NET_NEEDS_INPUT;
    f->sent = net_conn_send_file(f->conn, f->file, 0, sizeof stream);
    f->cause = errno;
    f->broken = net_conn_is_broken(f->conn);
    return NET_NEEDS_CLOSE;
}

static void request_file(struct fixture *f, int version, uint8_t fragment_length)
{
    f->behavior = send_file;
    open_connection(f, version, fragment_length);
    assert_int_equal(SSL_write(f->client, "?", 1), 1);
}

static enum net_need echo(struct fixture *f)
{
    char chunk[50000];
    ssize_t got = read(f->http, chunk, sizeof chunk);

    if (got < 0)
        return NET_NEEDS_INPUT;
    return write(f->http, chunk, (size_t)got) == got ? NET_NEEDS_RUN : NET_NEEDS_CLOSE;
}

static void expect_rest_and_goodbye(struct fixture *f, size_t received)
{
    for (int got = 0; received < sizeof copy; received += (size_t)got) {
        got = SSL_read(f->client, copy + received, (int)(sizeof copy - received));
        assert_true(got > 0);
    }
    assert_memory_equal(copy, stream, sizeof stream);
    assert_int_equal(SSL_get_error(f->client, SSL_read(f->client, copy, 1)), SSL_ERROR_ZERO_RETURN);
}

/* Reads only when it cannot write, so that every buffer on the way fills. */
static size_t send_stream_under_pressure(struct fixture *f)
{
    size_t sent = 0, received = 0;

    fcntl(f->socket, F_SETFL, O_NONBLOCK);
    while (sent < sizeof stream) {
        int moved = SSL_write(f->client, stream + sent, (int)(sizeof stream - sent));

        if (moved > 0)
            sent += (size_t)moved;
        else if ((moved = SSL_read(f->client, copy + received, (int)(sizeof copy - received))) > 0)
            received += (size_t)moved;
        else
            assert_int_equal(poll(&(struct pollfd){ f->socket, POLLIN | POLLOUT }, 1, MAX_WAIT), 1);
    }
    fcntl(f->socket, F_SETFL, 0);
    return received;
}

static void check_echo(struct fixture *f, int version)
{
    f->behavior = echo;
    open_connection(f, version, TLSEXT_max_fragment_length_DISABLED);

    size_t received = send_stream_under_pressure(f);
    shutdown(f->socket, SHUT_WR);
    expect_rest_and_goodbye(f, received);
}

static void both_directions_flow_at_once_in_tls_1_2(void **state)
{
    check_echo(*state, TLS1_2_VERSION);
}

static void both_directions_flow_at_once_in_tls_1_3(void **state)
{
    check_echo(*state, TLS1_3_VERSION);
}

static void smallest_records_fit_a_batch(void **state)
{
    request_file(*state, TLS1_2_VERSION, TLSEXT_max_fragment_length_512);
    expect_rest_and_goodbye(*state, 0);
}

static void reply_survives_key_updates_and_an_unread_request(void **state)
{
    struct fixture *f = *state;

    f->behavior = send_file;
    open_connection(f, TLS1_3_VERSION, TLSEXT_max_fragment_length_DISABLED);
    assert_int_equal(SSL_key_update(f->client, SSL_KEY_UPDATE_REQUESTED), 1);
    assert_int_equal(SSL_write(f->client, "?", 1), 1);
    assert_int_equal(SSL_read(f->client, copy, 1), 1);

    assert_int_equal(SSL_key_update(f->client, SSL_KEY_UPDATE_REQUESTED), 1);
    assert_int_equal(SSL_write(f->client, "unread", 6), 6);
    expect_rest_and_goodbye(f, 1);
}

static void vanished_client_breaks_the_connection(void **state)
{
    struct fixture *f = *state;

    request_file(f, TLS1_3_VERSION, TLSEXT_max_fragment_length_DISABLED);
    assert_int_equal(SSL_read(f->client, copy, 1), 1);
    drop_fd(&f->socket);

    assert_int_equal(net_drain(f->net), 0);
    assert_true(f->broken);
    assert_in_range(f->sent, 0, sizeof stream - 1);
}

static void short_file_is_told_from_a_broken_connection(void **state)
{
    struct fixture *f = *state;
    size_t received = 0;

    assert_int_equal(ftruncate(f->file, MIB), 0);
    request_file(f, TLS1_3_VERSION, TLSEXT_max_fragment_length_DISABLED);
    for (int got; (got = SSL_read(f->client, copy, sizeof copy)) > 0;)
        received += (size_t)got;

    assert_int_equal(net_drain(f->net), 0);
    assert_false(f->broken);
    assert_int_equal(f->cause, EIO);
    assert_int_equal(f->sent, MIB);
    assert_int_equal(received, MIB);
}

#define WITH_NET(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_NET(both_directions_flow_at_once_in_tls_1_2),
        WITH_NET(both_directions_flow_at_once_in_tls_1_3),
        WITH_NET(smallest_records_fit_a_batch),
        WITH_NET(reply_survives_key_updates_and_an_unread_request),
        WITH_NET(vanished_client_breaks_the_connection),
        WITH_NET(short_file_is_told_from_a_broken_connection),
    };

    random_bytes(stream, sizeof stream);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
