/* The TLS relay, with the test in the place of both the client and the HTTP server. */
#include "tests/unit/check.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/encoding.h"
#include "common/thread.h"
#include "registry/net/net.h"

/* More than the kernel's buffers and the relay's hold together. */
#define STREAM_SIZE (24 * MIB)
#define MAX_WAIT (30 * SECOND)

struct fixture {
    char folder[32];
    struct net *net;
    int mailbox[2]; /* carries a hand-over to the test's thread */
    SSL *client;
    int socket, http;
    struct net_conn *_Atomic conn;
};

static char stream[STREAM_SIZE], copy[STREAM_SIZE];

static void on_connection(void *arg, int fd, struct net_conn *conn)
{
    struct fixture *f = arg;

    f->conn = conn;
    if (write(f->mailbox[1], &fd, sizeof fd) != sizeof fd)
        abort();
}

static int set_up(void **state)
{
    struct fixture *f = *state = xalloc(sizeof *f);
    AUTO(config_drop) struct config *config = NULL;
    struct error err;

    TEXT_COPY(f->folder, "/tmp/stowage-relay-XXXXXX");
    if (!mkdtemp(f->folder) || chdir(f->folder) < 0 || pipe(f->mailbox) < 0)
        return -1;
    config = config_load(&(struct config_source){ .listen = "127.0.0.1:0", .data_dir = f->folder },
                         &err);
    f->net = config ? net_open(config, &err) : NULL;
    return f->net && net_start(f->net, on_connection, f, &err) ? 0 : -1;
}

static int tear_down(void **state)
{
    AUTO(drop_mem) struct fixture *f = *state;

    SSL_free(f->client);
    drop_fd(&f->socket);
    drop_fd(&f->http);
    if (f->conn)
        net_conn_release(f->conn);

    unsigned cut = net_drain(f->net);
    net_drop(&f->net);
    drop_fd(&f->mailbox[0]);
    drop_fd(&f->mailbox[1]);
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
    assert_int_equal(read(f->mailbox[0], &f->http, sizeof f->http), sizeof f->http);
    assert_int_not_equal(net_conn_peer(f->conn)->transport, NET_PLAIN);
    net_conn_enter(f->conn, NET_BUSY);
    fcntl(f->http, F_SETFL, 0);
}

static void send_stream(void *arg)
{
    struct fixture *f = arg;

    if (send(f->http, stream, sizeof stream, MSG_NOSIGNAL) == sizeof stream)
        drop_fd(&f->http);
}

static void echo(void *arg)
{
    struct fixture *f = arg;
    char chunk[50000];

    for (ssize_t got; (got = read(f->http, chunk, sizeof chunk)) > 0;)
        send(f->http, chunk, (size_t)got, MSG_NOSIGNAL);
    drop_fd(&f->http);
}

static pthread_t serve(struct fixture *f, void (*how)(void *))
{
    pthread_t thread;
    struct error err;

    assert_true(thread_start(&thread, "http", how, f, &err));
    return thread;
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
    open_connection(f, version, TLSEXT_max_fragment_length_DISABLED);

    pthread_t server = serve(f, echo);
    size_t received = send_stream_under_pressure(f);
    shutdown(f->socket, SHUT_WR);
    expect_rest_and_goodbye(f, received);
    pthread_join(server, NULL);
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
    open_connection(*state, TLS1_2_VERSION, TLSEXT_max_fragment_length_512);

    pthread_t server = serve(*state, send_stream);
    expect_rest_and_goodbye(*state, 0);
    pthread_join(server, NULL);
}

static void reply_survives_a_key_update_and_an_unread_request(void **state)
{
    struct fixture *f = *state;

    open_connection(f, TLS1_3_VERSION, TLSEXT_max_fragment_length_DISABLED);

    pthread_t server = serve(f, send_stream);
    assert_int_equal(SSL_key_update(f->client, SSL_KEY_UPDATE_REQUESTED), 1);
    assert_int_equal(SSL_write(f->client, "unread", 6), 6);
    expect_rest_and_goodbye(f, 0);
    pthread_join(server, NULL);
}

static void vanished_client_fails_the_writer(void **state)
{
    struct fixture *f = *state;

    open_connection(f, TLS1_3_VERSION, TLSEXT_max_fragment_length_DISABLED);

    pthread_t server = serve(f, send_stream);
    assert_int_equal(SSL_read(f->client, copy, 1), 1);
    drop_fd(&f->socket);
    pthread_join(server, NULL);
    assert_int_equal(send(f->http, "x", 1, MSG_NOSIGNAL), -1);
}

#define WITH_NET(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_NET(both_directions_flow_at_once_in_tls_1_2),
        WITH_NET(both_directions_flow_at_once_in_tls_1_3),
        WITH_NET(smallest_records_fit_a_batch),
        WITH_NET(reply_survives_a_key_update_and_an_unread_request),
        WITH_NET(vanished_client_fails_the_writer),
    };

    random_bytes(stream, sizeof stream);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
