#include "common/meter.h"

#include <sys/resource.h>

#include "common/clock.h"

/* A read that is quicker than this has not waited for a disk, which saves asking the kernel. */
#define QUICK_READ_US 200

const char *const source_names[] = { "store", "upstream", "peer", "bucket" };
const char *const pace_names[] = { "upstream", "queue", "disk", "client" };

static _Thread_local struct meter *current;

void meter_start(struct meter *meter, enum metric metric)
{
    meter->metric = metric;
    meter->pace = PACE_CLIENT;
    meter->since_us = clock_us();
    current = meter;
}

/* Being preempted also makes a read slow, but is no voluntary context switch. */
static bool has_slept(struct meter *meter)
{
    struct rusage usage = { 0 };
    long before = meter->sleeps;

    getrusage(RUSAGE_THREAD, &usage);
    meter->sleeps = usage.ru_nvcsw;
    return meter->sleeps != before;
}

void meter_wait(enum pace pace)
{
    struct meter *meter = current;

    if (!meter || (pace == meter->pace && !meter->reads_disk))
        return;

    int64_t now = clock_us(), took = now - meter->since_us;
    enum pace ended = meter->pace;

    if (meter->reads_disk && (took < QUICK_READ_US || !has_slept(meter)))
        ended = PACE_CLIENT;
    meter->since_us = now;
    meter->waited_us[ended] += took;
    meter->pace = pace;
    meter->reads_disk = false;
}

void meter_begin_read(void)
{
    meter_wait(PACE_DISK);
    if (current)
        current->reads_disk = true;
}

void meter_note_sleep(void)
{
    if (current)
        has_slept(current);
}

void meter_stop(void)
{
    if (!current)
        return;
    meter_wait(PACE_COUNT);
    for (enum pace pace = 0; pace < PACE_COUNT && current->metric != METRIC_PEER_BYTES_SERVED;
         pace++)
        metric_add(METRIC_WAIT_UPSTREAM + pace, (uint64_t)current->waited_us[pace]);
    current = NULL;
}

void meter_set_source(enum byte_source source)
{
    if (current)
        current->source = source;
}

void meter_add_bytes(uint64_t count)
{
    if (!current)
        return;
    current->bytes[current->source] += count;
    metric_add(current->metric, count);
}

void meter_read(const struct meter *meter, struct meter_reading *sum)
{
    enum pace waiting = meter->pace;

    for (enum byte_source source = 0; source < SOURCE_COUNT; source++)
        sum->bytes[source] += meter->bytes[source];
    for (enum pace pace = 0; pace < PACE_COUNT; pace++)
        sum->waited_us[pace] += meter->waited_us[pace];

    int64_t since = meter->since_us;
    if (since && waiting < PACE_COUNT)
        sum->waited_us[waiting] += clock_us() - since;
}

void reading_add(struct meter_reading *sum, const struct meter_reading *more)
{
    for (enum byte_source source = 0; source < SOURCE_COUNT; source++)
        sum->bytes[source] += more->bytes[source];
    for (enum pace pace = 0; pace < PACE_COUNT; pace++)
        sum->waited_us[pace] += more->waited_us[pace];
}

uint64_t reading_bytes(const struct meter_reading *reading)
{
    uint64_t total = 0;

    for (enum byte_source source = 0; source < SOURCE_COUNT; source++)
        total += reading->bytes[source];
    return total;
}

enum pace reading_pace(const struct meter_reading *reading)
{
    enum pace longest = 0;

    for (enum pace pace = 1; pace < PACE_COUNT; pace++)
        if (reading->waited_us[pace] > reading->waited_us[longest])
            longest = pace;
    return longest;
}
