#include <assert.h>
#include <getopt.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "registry/cli/command.h"

#define MAX_FLAGS 16
#define FIRST_FLAG 256 /* above every short option */

int usage_error(const struct command *command, const char *fmt, ...)
{
    va_list args;

    fputs("stowage: ", stderr);
    va_start(args, fmt);
    vfprintf(stderr, fmt, args);
    va_end(args);
    fprintf(stderr, "; see stowage %s%s--help\n", command ? command->name : "", command ? " " : "");
    return EXIT_USAGE;
}

int report(int status, const struct error *err)
{
    fprintf(stderr, "stowage: %s\n", error_message(err).text);
    return status;
}

static void print_help(const struct command *command, const struct flag *flags)
{
    printf("Usage: stowage %s %s\n\n%s\n\nFlags:\n", command->name, command->arguments,
           command->help);
    for (; flags->name; flags++) {
        AUTO(drop_str)
        char *form = xformat("--%s %s", flags->name, flags->given ? "" : flags->placeholder);

        printf("  %-22s %s\n", form, flags->help);
    }
}

int options_parse(const struct command *command, const struct flag *flags, int argc, char **argv)
{
    struct option options[MAX_FLAGS + 2] = { { "help", no_argument, NULL, 'h' } };

    for (int i = 0; flags[i].name; i++) {
        assert(i < MAX_FLAGS);
        options[i + 1] =
            (struct option){ flags[i].name, flags[i].given ? no_argument : required_argument, NULL,
                             FIRST_FLAG + i };
    }

    for (int found; (found = getopt_long(argc, argv, ":h", options, NULL)) != -1;) {
        if (found == 'h') {
            print_help(command, flags);
            exit(EXIT_DONE);
        }
        if (found < FIRST_FLAG)
            exit(usage_error(command, found == ':' ? "%s needs a value" : "unknown flag %s",
                             argv[optind - 1]));

        const struct flag *flag = &flags[found - FIRST_FLAG];
        if (flag->value)
            *flag->value = optarg;
        else if (flag->list)
            strings_add(flag->list, optarg);
        else
            *flag->given = true;
    }
    return optind;
}

struct config *options_load_config(const struct command *command, const struct flag *flags,
                                   const struct config_source *source, int argc, char **argv)
{
    int first = options_parse(command, flags, argc, argv);
    struct error err;

    if (first < argc)
        exit(usage_error(command, "unexpected argument \"%s\"; write --config FILE", argv[first]));

    struct config *config = config_load(source, &err);
    if (!config)
        exit(report(EXIT_USAGE, &err));
    return config;
}
