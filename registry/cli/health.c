/* The health check of an image that has neither a shell nor curl. */
#include <stdio.h>

#include "registry/cli/client.h"
#include "registry/config/config.h"

#define HEALTH_TIMEOUT (4 * SECOND)
#define MAX_REPLY_SIZE KIB

static int run(const struct command *command, int argc, char **argv)
{
    struct config_source source = { 0 };
    AUTO(client_drop) struct client client = { 0 };
    AUTO(buf_drop) struct buf reply = { 0 };
    const struct flag flags[] = {
        { "config", "FILE", "the server's settings (default: $STOWAGE_CONFIG)", &source.path },
        { "listen", "ADDR", "the server's address, if a flag gave it one", &source.listen },
        { 0 },
    };
    int first = options_parse(command, flags, argc, argv);
    struct error err;

    if (first < argc)
        return usage_error(command, "unexpected argument \"%s\"", argv[first]);

    AUTO(config_drop) struct config *config = config_load(&source, &err);
    /* /readyz takes plain HTTP even under tls.required. */
    AUTO(drop_str) char *address = config ? client_own_server(config) : NULL;

    client.server = address;
    if (!address || !client_open(&client, &err))
        return report(EXIT_USAGE, &err);
    client.timeout = HEALTH_TIMEOUT;
    if (client_get(&client, "/readyz", MAX_REPLY_SIZE, &reply, &err)) {
        puts("ok");
        return EXIT_DONE;
    }
    if (!client.status)
        error_set(&err, err.kind,
                  "no answer from %s" FIX
                  "if the server listens elsewhere, give this command the same --config or "
                  "--listen, or set STOWAGE_CONFIG or STOWAGE_LISTEN for both",
                  address);
    return report(EXIT_FAILED, &err);
}

const struct command health_command = {
    .name = "health",
    .summary = "ask whether this machine's server is ready",
    .arguments = "[--config FILE] [--listen ADDR]",
    .help = "Finds the server's address as serve does, and asks /readyz there. Exits with 0 if it\n"
            "answers within 4 seconds and its data folder takes writes.\n\n"
            "Example: stowage health --config /etc/stowage/config.yaml",
    .run = run,
};
