/* Survives a fault in a mapped file. LMDB reads its files through a mapping, so one that another
 * program truncates or overwrites would otherwise end the process. Private to storage/.
 *
 * Threads: any. Calls do not nest. */
#pragma once

#include "common/base.h"

/* Installs the signal handlers. Faults outside guard_run end the process as they would without. */
void guard_install(void);

/* False if `run` was cut short by a fault. Whatever it had locked or allocated stays so. */
bool guard_run(int (*run)(void *arg), void *arg, int *result);

/* Cuts the current guard_run short, and returns only if there is none. */
void guard_abandon(void);
