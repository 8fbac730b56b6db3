/* What the files of activity/ share. */
#pragma once

#include <sys/queue.h>

#include "common/table.h"
#include "registry/activity/snapshot.h"

#define MAX_PULLS 2048
#define MAX_FAILURES 50
#define MAX_AGENTS 4096

/* A node's request joins its pull of that repository unless there was none for this long. */
#define PULL_GAP MINUTE

struct activity_log {
    struct cache *cache;

    pthread_mutex_t pulls_lock;
    struct table open_pulls;           /* node and repository -> the pull that requests join */
    TAILQ_HEAD(pull_list, pull) pulls; /* the one that was last asked for first */
    size_t pull_count;

    pthread_mutex_t lock;            /* guards the rest */
    struct failure_record *failures; /* the newest first */
    size_t failure_count;
    struct table agents; /* address and name -> struct agent_record */
    int64_t agents_expired_at;

    struct snapshot remote; /* what the other members last said */
    int64_t remote_at;
    bool is_asking;
    pthread_cond_t answered;
};

/* Appends an item to one of a snapshot's arrays, which doubles as it fills. */
#define APPEND(array, count, item)                                       \
    do {                                                                 \
        if (((count) & ((count)-1)) == 0)                                \
            (array) = xresize(array, MAX(2 * (count), 1), sizeof(item)); \
        (array)[(count)++] = (item);                                     \
    } while (0)

/* Each adds this server's own records to a snapshot. */
void pulls_copy(struct activity_log *log, size_t limit, struct snapshot *out);
void failures_copy(struct activity_log *log, size_t limit, struct snapshot *out);
void agents_copy(struct activity_log *log, struct snapshot *out);

void pulls_clear(struct activity_log *log);
bool failures_are_alike(const struct failure_record *a, const struct failure_record *b);

/* Reads the fields that an agent sends. */
bool agent_parse(const json_t *report, struct agent_record *out);

/* members.c: adds the other members' records to this server's own, and a record of each member. */
void members_copy(struct activity_log *log, struct snapshot *out);
