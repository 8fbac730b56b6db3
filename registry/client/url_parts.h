/* libcurl's URL parser, for the two files that use it. Threads: a handle is one thread's. */
#pragma once

#include <curl/curl.h>

#include "registry/client/url.h"

void url_handle_drop(CURLU **handle); /* suits AUTO */

/* A copy for the caller to free, or NULL if the URL lacks that part. */
char *url_part(CURLU *handle, CURLUPart part, unsigned flags);

/* The host as `struct url` spells it, and the port. False if either is unusable. */
bool url_host_and_port(CURLU *handle, uint16_t default_port, char host[NAME_MAX_LENGTH + 1],
                       uint16_t *port);
