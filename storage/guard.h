/* Survives a fault in a mapped file. LMDB reads its files through a mapping, so one that another
 * program truncates or overwrites would otherwise end the process. Private to storage/.
 *
 * Threads: any. Calls do not nest. */
#pragma once

#include "common/base.h"

/* Installs the signal handlers. Faults outside guard_run end the process as they would without. */
void guard_install(void);

/* False if a fault interrupted `run`. Its locks and memory are then not released. */
bool guard_run(int (*run)(void *arg), void *arg, int *result);

/* Aborts the current guard_run, and returns only if there is none. */
void guard_abandon(void);
