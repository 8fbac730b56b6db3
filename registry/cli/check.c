#include <stdio.h>

#include "registry/cli/command.h"
#include "registry/config/config.h"

static void print_logins(const struct config *config)
{
    printf("  logins    ");
    if (config->auth.htpasswd)
        printf(" htpasswd");
    for (size_t i = 0; i < config->auth.issuer_count; i++)
        printf(" oidc:%s", config->auth.issuers[i].name);
    if (config_has_certificate_logins(config))
        printf(" certificates");
    puts(config_has_logins(config) ? "" : " none");
}

static void print_summary(const struct config *config)
{
    printf("%s: ok\n", config->path ? config->path : "the default settings");
    printf("  listen     %s port %u\n",
           config->listen_host ? config->listen_host : "all addresses,", config->listen_port);
    printf("  data_dir   %s\n", config->data_dir);
    printf("  max_size   %s\n", config->max_size ? human_size(config->max_size).text
                                                 : "while 10% of the filesystem stays free");
    if (config->s3.bucket)
        printf("  s3         %s%s at %s, in %s\n", config->s3.bucket, config->s3.prefix,
               config->s3.endpoint ?: "AWS", config->s3.region);
    print_logins(config);
    printf("  upstreams ");
    for (size_t i = 0; i < config->upstream_count; i++)
        printf(" %s", config->upstreams[i].name);
    puts(config->upstream_count ? "" : " none");
}

static int run(const struct command *command, int argc, char **argv)
{
    struct config_source source = { 0 };
    const struct flag flags[] = {
        { "config", "FILE", "the file to check (default: $STOWAGE_CONFIG)", &source.path },
        { 0 },
    };
    AUTO(config_drop)
    struct config *config = options_load_config(command, flags, &source, argc, argv);

    for (size_t i = 0; i < config->warnings.count; i++)
        fprintf(stderr, "stowage: warning: %s\n", config->warnings.items[i]);
    print_summary(config);
    return EXIT_DONE;
}

const struct command check_command = {
    .name = "check",
    .summary = "check a config file",
    .arguments = "--config FILE",
    .help =
        "Reads the file and the environment as serve would, and reports the first mistake with\n"
        "its line. It touches neither the network nor the data folder.\n\n"
        "Example: stowage check --config /etc/stowage/config.yaml",
    .run = run,
};
