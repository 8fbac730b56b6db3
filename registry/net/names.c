#include "registry/net/names.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/file.h"

#define HOSTS_FILE_MAX_SIZE MIB

struct subject_name {
    char text[254];
    bool is_address;
};

/* The canonical form of a name or an address; empty if it is too long to be either. */
static struct subject_name spell(const char *name)
{
    int family = strchr(name, ':') ? AF_INET6 : AF_INET;
    struct subject_name out = { 0 };
    struct in6_addr address;

    out.is_address = inet_pton(family, name, &address) == 1;
    if (out.is_address)
        inet_ntop(family, &address, out.text, sizeof out.text);
    else if (!TEXT_COPY(out.text, name))
        return (struct subject_name){ 0 };

    text_lower(out.text);
    if (text_ends_with(out.text, "."))
        out.text[strlen(out.text) - 1] = '\0';
    return out;
}

static bool is_host_name(const char *name)
{
    for (const char *label = text_after(name, "*.") ?: name;; label++) {
        size_t length = strspn(label, "abcdefghijklmnopqrstuvwxyz0123456789-_");

        label += length;
        if (length == 0 || *label != '.')
            return length > 0 && !*label;
    }
}

bool name_is_address(const char *name)
{
    return spell(name).is_address;
}

void names_add(struct strings *names, const char *name)
{
    struct subject_name spelled = spell(name);

    if ((spelled.is_address || is_host_name(spelled.text)) && !strings_contain(names, spelled.text))
        strings_add(names, spelled.text);
}

bool names_match(const struct strings *names, const char *name)
{
    struct subject_name spelled = spell(name);
    const char *parent = spelled.is_address ? NULL : strchr(spelled.text, '.');

    for (size_t i = 0; parent && parent != spelled.text && i < names->count; i++)
        if (text_equal(text_after(names->items[i], "*"), parent))
            return true;
    return strings_contain(names, spelled.text);
}

bool names_equal(const struct strings *a, const struct strings *b)
{
    if (a->count != b->count)
        return false;
    for (size_t i = 0; i < a->count; i++)
        if (!text_equal(a->items[i], b->items[i]))
            return false;
    return true;
}

/* What `hostname -f` would find without DNS: a longer name beside the short one in /etc/hosts. */
static void add_qualified_names(struct strings *names, const char *short_name)
{
    AUTO(buf_drop) struct buf hosts = { 0 };
    struct error ignored;

    if (!file_read("/etc/hosts", HOSTS_FILE_MAX_SIZE, &hosts, &ignored))
        return;

    for (char *rest = hosts.data, *line; (line = strsep(&rest, "\n"));) {
        const char *qualified = NULL;
        bool is_ours = false;

        line[strcspn(line, "#")] = '\0';
        for (const char *word; (word = strsep(&line, " \t\r"));) {
            const char *after = text_after_nocase(word, short_name);

            is_ours |= after && !*after;
            if (after && *after == '.' && !qualified)
                qualified = word;
        }
        if (is_ours && qualified)
            names_add(names, qualified);
    }
}

static void add_host_names(struct strings *names)
{
    char name[HOST_NAME_MAX + 1] = "";

    if (gethostname(name, sizeof name) < 0)
        return;
    names_add(names, name);
    name[strcspn(name, ".")] = '\0';
    names_add(names, name);
    add_qualified_names(names, name);
}

/* False for link-local IPv6, which no registry URL can hold and which changes with every pod. */
static bool address_text(const struct sockaddr *address, char out[INET6_ADDRSTRLEN])
{
    const struct sockaddr_in6 *v6 = (const void *)address;
    const struct sockaddr_in *v4 = (const void *)address;

    if (address->sa_family == AF_INET)
        return inet_ntop(AF_INET, &v4->sin_addr, out, INET6_ADDRSTRLEN);
    return address->sa_family == AF_INET6 && !IN6_IS_ADDR_LINKLOCAL(&v6->sin6_addr) &&
           inet_ntop(AF_INET6, &v6->sin6_addr, out, INET6_ADDRSTRLEN);
}

bool names_visit_addresses(address_visitor *visit, void *arg, struct error *err)
{
    char text[INET6_ADDRSTRLEN];
    struct ifaddrs *list;

    if (getifaddrs(&list) < 0)
        return fail_errno(err, "listing this machine's addresses");

    /* kube-proxy keeps every service's address on an interface that is down. */
    for (struct ifaddrs *at = list; at; at = at->ifa_next)
        if ((at->ifa_flags & IFF_UP) && at->ifa_addr && address_text(at->ifa_addr, text) &&
            !visit(at->ifa_name, text, arg))
            break;
    freeifaddrs(list);
    return true;
}

struct bounded_names {
    struct strings *names;
    size_t most;
};

static bool add_address(UNUSED const char *interface, const char *address, void *arg)
{
    struct bounded_names *list = arg;

    names_add(list->names, address);
    return list->names->count < list->most;
}

static int compare(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

bool names_gather(const struct config *config, struct strings *names, struct error *err)
{
    const char *bound = config->listen_host;

    names_add(names, "localhost");
    names_add(names, "127.0.0.1");
    names_add(names, "::1");
    add_host_names(names);
    if (bound && !text_equal(bound, "0.0.0.0") && !text_equal(bound, "::"))
        names_add(names, bound);
    for (size_t i = 0; i < config->tls.names.count; i++)
        names_add(names, config->tls.names.items[i]);

    struct bounded_names list = { names, names->count + NAMES_MAX_ADDRESSES };
    bool complete = names_visit_addresses(add_address, &list, err);
    qsort(names->items, names->count, sizeof *names->items, compare);
    return complete;
}
