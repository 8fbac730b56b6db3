/* Time. Durations and deadlines are milliseconds on the monotonic clock. Threads: any. */
#pragma once

#include "common/base.h"

#define SECOND ((int64_t)1000)
#define MINUTE (60 * SECOND)
#define HOUR (60 * MINUTE)

int64_t clock_ms(void);
int64_t clock_us(void);

/* Since 1970, for what must outlast the process. May jump. */
int64_t clock_wall_ms(void);
int64_t clock_wall_us(void);
