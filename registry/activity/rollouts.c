/* Sums up the pulls of each image over the nodes. */
#include <stdlib.h>

#include "registry/activity/private.h"

struct image_tally {
    size_t place;       /* in the array of rollouts */
    struct table nodes; /* name -> its struct pull_record that counts */
    uint64_t largest;   /* of the pulls' sizes */
};

static void tally_free(void *value)
{
    struct image_tally *tally = value;

    table_clear(&tally->nodes, NULL);
    free(tally);
}

/* A node's latest pull counts, but checking the tag again does not undo a finished one. */
static bool adds_to(const struct pull_record *older, const struct pull_record *counted)
{
    return older->layers && older->state == PULL_DONE && !counted->layers &&
           counted->state != PULL_FAILED;
}

struct rollout_sum {
    struct rollout *rollouts;
    const struct image_tally *tally;
};

static bool add_node(UNUSED const char *name, void *value, void *arg)
{
    const struct rollout_sum *sum = arg;
    const struct pull_record *pull = value;
    struct rollout *rollout = &sum->rollouts[sum->tally->place];

    rollout->nodes++;
    rollout->states[pull->state]++;
    rollout->started = MIN(rollout->started, pull->started);
    rollout->size += pull->state == PULL_DONE ? pull->size : sum->tally->largest;
    reading_add(&rollout->reading, &pull->reading);
    if (pull->state == PULL_RUNNING &&
        (!rollout->slowest ||
         reading_bytes(&pull->reading) < reading_bytes(&rollout->slowest->reading)))
        rollout->slowest = pull;
    return true;
}

static bool add_image(UNUSED const char *name, void *value, void *rollouts)
{
    struct image_tally *tally = value;

    table_filter(&tally->nodes, add_node, &(struct rollout_sum){ rollouts, tally });
    return true;
}

struct rollout *snapshot_rollouts(const struct snapshot *snapshot, size_t *count)
{
    struct rollout *rollouts = xresize(NULL, snapshot->pull_count, sizeof *rollouts);
    struct table images = { 0 };

    for (size_t i = 0; i < snapshot->pull_count; i++) {
        struct pull_record *pull = &snapshot->pulls[i];
        AUTO(drop_str)
        char *key = xformat("%s %s %s", pull->repo.host, pull->repo.name, pull->reference.text);
        struct image_tally *tally = table_get_or_add(&images, key, sizeof *tally);
        const struct pull_record *counted = table_get(&tally->nodes, pull->node.text);

        if (!tally->nodes.count) {
            tally->place = images.count - 1;
            rollouts[tally->place] = (struct rollout){ pull, .started = pull->started };
        }
        if (!counted || adds_to(pull, counted))
            table_put(&tally->nodes, pull->node.text, pull);
        tally->largest = MAX(tally->largest, pull->size);
    }
    table_filter(&images, add_image, rollouts);

    /* Nodes that only check a tag which they have already are no rollout. */
    *count = 0;
    for (size_t i = 0; i < images.count; i++)
        if (rollouts[i].nodes > 1 && (rollouts[i].size || rollouts[i].states[PULL_FAILED]))
            rollouts[(*count)++] = rollouts[i];
    table_clear(&images, tally_free);
    return rollouts;
}
