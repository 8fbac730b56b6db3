/* Measures one blob's reply while it is sent: where its bytes come from, and what it waits for.
 *
 * The meter belongs to the thread that sends the reply, so the layers below the request handler
 * report to it without being given it. On any other thread, their calls do nothing.
 * Ownership: the request's; start from { 0 }. Threads: that one, but any may call meter_read. */
#pragma once

#include "common/metrics.h"

enum byte_source { SOURCE_STORE, SOURCE_UPSTREAM, SOURCE_PEER, SOURCE_BUCKET, SOURCE_COUNT };

/* What sets the pace. A peer or a bucket counts as the upstream, and the client includes the
 * network to it. The order is that of the METRIC_WAIT_ counters. */
enum pace { PACE_UPSTREAM, PACE_QUEUE, PACE_DISK, PACE_CLIENT, PACE_COUNT };

extern const char *const source_names[SOURCE_COUNT];
extern const char *const pace_names[PACE_COUNT];

struct meter_reading {
    uint64_t bytes[SOURCE_COUNT];
    int64_t waited_us[PACE_COUNT];
};

struct meter {
    _Atomic uint64_t size; /* of the reply's body, once that is known */
    _Atomic uint64_t bytes[SOURCE_COUNT];
    _Atomic int64_t waited_us[PACE_COUNT], since_us;
    _Atomic enum pace pace;

    enum metric metric;
    enum byte_source source;
    bool reads_disk;
    long sleeps; /* of the thread, when they were last counted */
};

/* Makes it the calling thread's meter, until meter_stop. Its bytes are added to `metric` too. */
void meter_start(struct meter *meter, enum metric metric);
void meter_stop(void);

void meter_set_source(enum byte_source source); /* of the bytes from now on */
void meter_add_bytes(uint64_t count);

/* Each says what the time from now until the next such call is spent on. A read counts for the disk
 * only if it blocks, since copying from the page cache goes as fast as the client takes it. */
void meter_wait(enum pace pace);
void meter_begin_read(void);

/* For after any other sleep, so that it is not taken for a read that blocked. */
void meter_note_sleep(void);

/* Adds the figures so far, with the wait that is under way, to `sum`. */
void meter_read(const struct meter *meter, struct meter_reading *sum);

void reading_add(struct meter_reading *sum, const struct meter_reading *more);
uint64_t reading_bytes(const struct meter_reading *reading);
enum pace reading_pace(const struct meter_reading *reading); /* the longest wait */
