/* The input is a schedule of connections and readers. The plan must agree with a plain map of what
 * has arrived, never hand out a byte twice, and in the end hand out every one. */
#include "registry/pull/download/plan.h"

#include "tests/fuzz/fuzz.h"

#define UNIT (MIB / 2)
#define CONNECTIONS 4

struct model {
    struct plan plan;
    struct piece *held[CONNECTIONS];
    bool arrived[256 + 1];
    uint64_t units;
    uint64_t supplied[2]; /* by each origin */
};

static void fill(struct model *model, struct piece *piece, uint64_t units)
{
    for (; units > 0 && piece->filled < piece->end; units--, piece->filled += UNIT) {
        assert(piece->filled / UNIT < model->units && !model->arrived[piece->filled / UNIT]);
        model->arrived[piece->filled / UNIT] = true;
        model->supplied[piece->origin] += UNIT;
    }
}

static void compare(const struct model *model, uint64_t unit)
{
    uint64_t run = 0, total = 0;

    while (model->arrived[unit + run])
        run++;
    for (uint64_t i = 0; i < model->units; i++)
        total += model->arrived[i];
    assert(plan_available(&model->plan, unit * UNIT) == run * UNIT);
    assert(plan_arrived(&model->plan) == total * UNIT);
    for (int origin = 0; origin < 2; origin++)
        assert(plan_supplied(&model->plan, origin) == model->supplied[origin]);
}

/* A write of up to PLAN_NEAR / 2 may be under way in any claimed piece. */
static void want(struct model *model, uint64_t offset)
{
    uint64_t safe[CONNECTIONS] = { 0 };

    for (size_t i = 0; i < CONNECTIONS; i++)
        if (model->held[i])
            safe[i] = MIN(model->held[i]->end, model->held[i]->filled + PLAN_NEAR / 2);
    plan_want(&model->plan, offset);
    for (size_t i = 0; i < CONNECTIONS; i++)
        assert(!model->held[i] || model->held[i]->end >= safe[i]);
}

static void step(struct model *model, uint8_t action, uint8_t amount)
{
    struct piece **piece = &model->held[action % CONNECTIONS];

    if (action & 4) {
        want(model, amount * UNIT + action);
    } else if (!*piece) {
        *piece = plan_claim(&model->plan, (amount + 1) * UNIT, action & 8, action >> 7);
        assert(!*piece || (*piece)->end - (*piece)->filled <= (amount + 1) * UNIT);
    } else if (action & 8) {
        plan_release(&model->plan, TAKE(*piece));
    } else {
        fill(model, *piece, amount);
    }
    compare(model, amount);
}

void fuzz(char *input, size_t length)
{
    const uint8_t *bytes = (const uint8_t *)input;
    struct model model = { .units = bytes[0] };
    uint64_t resumed = length > 1 && bytes[1] < model.units ? bytes[1] : 0;

    plan_init(&model.plan, model.units * UNIT, resumed * UNIT);
    memset(model.arrived, true, resumed);
    for (size_t i = 2; i + 1 < length; i += 2)
        step(&model, bytes[i], bytes[i + 1]);

    for (size_t i = 0; i < CONNECTIONS; i++)
        if (model.held[i])
            plan_release(&model.plan, model.held[i]);
    for (struct piece *piece; (piece = plan_claim(&model.plan, SIZE_UNKNOWN, false, 0));) {
        fill(&model, piece, model.units);
        plan_release(&model.plan, piece);
    }
    assert(plan_available(&model.plan, 0) == model.units * UNIT);
    plan_drop(&model.plan);
}
