#include "tagged_rows.h"

#include "replay/ring.h"

#include <stdio.h>

typedef struct leaves {
    int64_t rows, width;
    int64_t *tag, *body;
    uint32_t *echo;
    uint8_t *episode;
    bool *done;
} leaves;

static void insist(tdict_status status)
{
    if (!status)
        return;
    fprintf(stderr, "cannot make or read proof rows: %s\n", tdict_last_error());
    abort();
}

static void *data_of(const tdict *td, tdict_key key)
{
    tdict_array leaf;
    insist(tdict_peek(td, key, &leaf));
    return leaf.data;
}

static leaves leaves_of(const tdict *td)
{
    tdict_array body;
    insist(tdict_peek(td, PROOF_BODY, &body));
    int64_t rows = 1;
    for (int d = 0; d < body.rank - 1; d++)
        rows *= body.shape[d];
    return (leaves){.rows = rows,
                    .width = body.shape[body.rank - 1],
                    .tag = data_of(td, PROOF_TAG),
                    .body = body.data,
                    .echo = data_of(td, PROOF_ECHO),
                    .episode = data_of(td, PROOF_EPISODE),
                    .done = data_of(td, PROOF_DONE)};
}

static uint8_t episode_of(int64_t tag)
{
    return (uint8_t)(tag / EPISODE_STEPS % 2 + 2 * (tag >> PROOF_STREAM_BIT));
}

static bool ends_episode(int64_t tag)
{
    return tag % EPISODE_STEPS == EPISODE_STEPS - 1;
}

static uint32_t echo_of(int64_t tag, int64_t column)
{
    return (uint32_t)(tag ^ tag >> 16) - (uint32_t)column;
}

tdict *new_proof(tdict_shape batch_size, int64_t width, int64_t first_tag)
{
    tdict *td;
    insist(tdict_new(batch_size, &td));
    insist(tdict_add(td, PROOF_TAG, TDICT_INT64, TDICT_NO_DIMS));
    insist(tdict_add(td, PROOF_BODY, TDICT_INT64, TDICT_SHAPE(width)));
    insist(tdict_add(td, PROOF_EPISODE, TDICT_UINT8, TDICT_NO_DIMS));
    insist(tdict_add(td, PROOF_ECHO, TDICT_UINT32, TDICT_SHAPE(width)));
    insist(tdict_add(td, PROOF_DONE, TDICT_BOOL, TDICT_NO_DIMS));
    write_proof(td, first_tag);
    return td;
}

void write_proof(tdict *td, int64_t first_tag)
{
    leaves to = leaves_of(td);
    for (int64_t row = 0, tag = first_tag; row < to.rows; row++, tag++) {
        to.tag[row] = tag;
        for (int64_t column = 0; column < to.width; column++) {
            to.body[row * to.width + column] = tag + column;
            to.echo[row * to.width + column] = echo_of(tag, column);
        }
        to.episode[row] = episode_of(tag);
        to.done[row] = ends_episode(tag);
    }
}

static bool row_proves(const leaves *in, int64_t row, int64_t tag)
{
    bool whole = in->tag[row] == tag && in->episode[row] == episode_of(tag) &&
                 in->done[row] == ends_episode(tag);
    for (int64_t column = 0; column < in->width; column++)
        whole &= in->body[row * in->width + column] == tag + column &&
                 in->echo[row * in->width + column] == echo_of(tag, column);
    return whole;
}

int64_t proven_run(const tdict *td, int64_t first_row, int64_t count)
{
    leaves in = leaves_of(td);
    int64_t first_tag = in.tag[first_row];
    for (int64_t i = 0; i < count; i++)
        if (!row_proves(&in, first_row + i, first_tag + i))
            return TORN;
    return first_tag;
}

int64_t proven_tag(const tdict *td, int64_t row)
{
    return proven_run(td, row, 1);
}

bool is_proven_slice(const tdict *td, int64_t first_row, int64_t length)
{
    int64_t first_tag = proven_run(td, first_row, length);
    return first_tag != TORN && first_tag % EPISODE_STEPS + length <= EPISODE_STEPS;
}

static bool node_is_exact(const tdi_priorities *tree, int level, int64_t node)
{
    double sum = 0;
    float least = 0;
    for (int i = 0; i < TDI_FAN_OUT; i++) {
        uint64_t child = tree->level[level - 1][node * TDI_FAN_OUT + i];
        float least_below = tdi_mass_in(level == 1 ? child : child >> 32);
        sum += tdi_mass_in(child);
        if (least_below && (!least || least_below < least))
            least = least_below;
    }
    uint64_t word = tree->level[level][node];
    return tdi_mass_in(word) == (float)sum && tdi_mass_in(word >> 32) == least;
}

bool priorities_are_exact(const tdict_replay *replay)
{
    const tdi_priorities *tree = &replay->priorities;
    for (int level = 1; level < tree->levels; level++)
        for (int64_t node = 0; node < tree->width[level]; node++)
            if (!node_is_exact(tree, level, node))
                return false;
    return tree->levels > 1;
}
