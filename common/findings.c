#include "common/findings.h"

#include <stdarg.h>
#include <stdio.h>

#include "common/encoding.h"
#include "common/text.h"

static const char *const statuses[] = {
    [VERDICT_OK] = "ok",
    [VERDICT_SKIPPED] = "skipped",
    [VERDICT_WARNING] = "warning",
    [VERDICT_FAILED] = "failed",
};

bool finding_add(json_t *findings, enum verdict verdict, const char *step, const char *fix,
                 const char *fmt, ...)
{
    char detail[2 * KIB];
    va_list args;

    va_start(args, fmt);
    vsnprintf(detail, sizeof detail, fmt, args);
    va_end(args);

    json_array_append_new(findings,
                          json_pack("{ss ss so so}", "step", step, "status", statuses[verdict],
                                    "detail", json_text(detail), "fix", json_text(fix)));
    return verdict != VERDICT_FAILED;
}

bool step_error(json_t *findings, const char *step, const struct error *err, const char *fix)
{
    return step_failed(findings, step, *err->fix ? err->fix : fix, "%s", err->cause);
}

static json_t *find_failure(const json_t *findings)
{
    json_t *finding;
    size_t i;

    json_array_foreach (findings, i, finding)
        if (text_equal(json_member(finding, "status"), statuses[VERDICT_FAILED]))
            return finding;
    return NULL;
}

bool findings_failed(const json_t *findings)
{
    return find_failure(findings);
}

void findings_downgrade(json_t *findings)
{
    json_object_set_new(find_failure(findings), "status", json_string(statuses[VERDICT_WARNING]));
}
