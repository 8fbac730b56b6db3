/* What `stowage doctor` has found on the route of a pull: a JSON array, in order, of
 * { "step", "status", "detail", "fix" }. A fix is null where nothing needs doing.
 *
 * Ownership: the caller's array. Threads: one at a time. */
#pragma once

#include <jansson.h>

#include "common/error.h"

enum verdict { VERDICT_OK, VERDICT_SKIPPED, VERDICT_WARNING, VERDICT_FAILED };

/* Returns false if the step failed, which ends the check. */
bool finding_add(json_t *findings, enum verdict verdict, const char *step, const char *fix,
                 const char *fmt, ...) PRINTF(5, 6);

#define step_passed(findings, step, ...) finding_add(findings, VERDICT_OK, step, NULL, __VA_ARGS__)
#define step_skipped(findings, ...) finding_add(findings, VERDICT_SKIPPED, __VA_ARGS__)
#define step_warned(findings, ...) finding_add(findings, VERDICT_WARNING, __VA_ARGS__)
#define step_failed(findings, ...) (finding_add(findings, VERDICT_FAILED, __VA_ARGS__), failed())

/* A failed step with the error's own fix, or else with `fix`, which may be NULL. Always false. */
bool step_error(json_t *findings, const char *step, const struct error *err, const char *fix);

bool findings_failed(const json_t *findings);

/* Turns the failure into a warning, for a pull that works in spite of it. */
void findings_downgrade(json_t *findings);
