#include <signal.h>
#include <stdio.h>

#include "common/text.h"
#include "registry/cli/command.h"

static const struct command *const commands[] = {
    &serve_command,  &check_command,  &node_config_command, &doctor_command, &status_command,
    &health_command, &warm_command,   &ls_command,          &du_command,     &rm_command,
    &prune_command,  &pin_command,    &unpin_command,       &verify_command, &move_command,
    &export_command, &import_command,
};

static int print_commands(FILE *out, int status)
{
    fputs("Stowage is an OCI pull-through cache and local registry.\n\n"
          "Usage: stowage COMMAND [FLAGS]\n\nCommands:\n",
          out);
    for (size_t i = 0; i < LENGTH(commands); i++)
        fprintf(out, "  %-12s %s\n", commands[i]->name, commands[i]->summary);
    fputs("\nstowage COMMAND --help explains one; stowage --version prints the version.\n"
          "Exit status: 0 done, 1 failed, 2 wrong usage or config.\n",
          out);
    return status;
}

int main(int argc, char **argv)
{
    /* A closed connection or a file size limit should give an error, not kill the process. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);

    if (argc < 2)
        return print_commands(stderr, EXIT_USAGE);
    if (text_equal(argv[1], "--help") || text_equal(argv[1], "-h") || text_equal(argv[1], "help"))
        return print_commands(stdout, EXIT_DONE);
    if (text_equal(argv[1], "--version")) {
        puts("stowage " STOWAGE_VERSION);
        return EXIT_DONE;
    }
    for (size_t i = 0; i < LENGTH(commands); i++)
        if (text_equal(argv[1], commands[i]->name))
            return commands[i]->run(commands[i], argc - 1, argv + 1);
    return usage_error(NULL, "unknown command \"%s\"", argv[1]);
}
