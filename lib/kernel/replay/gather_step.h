/* Filling a batch on a GPU from the rows that were drawn. One launch fills many leaves, each of
 * which is a column, and a step writes a word or a few. */
#ifndef TDI_KERNEL_REPLAY_GATHER_STEP_H
#define TDI_KERNEL_REPLAY_GATHER_STEP_H

#include "kernel/replay/ring_step.h"

enum { TDI_COLUMNS_AT_ONCE = 16, TDI_WORDS_AT_ONCE = 4 };

/* A leaf of the rows. If it is a frame stack, `data` lists the chunks of its pool, and in a row its
 * frames take turns in runs of bytes. */
typedef struct tdi_column_source {
    const char *data;
    uint64_t bytes, run; /* of a row or a frame; of a run */
    uint32_t first_number;
    uint16_t frames, chunk_bits; /* 0 unless it is a frame stack */
} tdi_column_source;

typedef enum tdi_column_kind { TDI_VALUES, TDI_MASK, TDI_RETURNS, TDI_DISCOUNTS } tdi_column_kind;

/* Values and masks are windows, and an ordinary leaf is a window of one step. */
typedef struct tdi_column {
    char *dst;
    uint64_t end;        /* of its steps, which follow those of the column before */
    uint64_t row_bytes;  /* in the batch */
    uint64_t step_bytes; /* in which the window's steps take turns */
    /* A piece lies together in the source too. Its `lanes` steps take its words in turn. */
    uint64_t piece_bytes, lanes;
    tdi_column_source source[2]; /* the second is the next source */
    int32_t start, length;
    uint8_t kind, word;
    uint8_t dtype, item_size; /* of the rewards */
    bool next, has_next_source, pads_with_zeros;
} tdi_column;

typedef struct tdi_gather_job {
    uint64_t steps;
    tdi_gpu_ring ring;
    tdi_drawn drawn;
    const uint32_t *frame_numbers;
    int64_t numbers_in_row, n_step;
    double gamma;
    bool counts_draw;     /* which the draw cannot, as its threads read the count */
    uint64_t unused : 56; /* named, so that initializers clear it */
    tdi_column columns[TDI_COLUMNS_AT_ONCE];
} tdi_gather_job;

TDI_STEP const char *tdi_source_byte(const tdi_gather_job *job, const tdi_column_source *source,
                                     int64_t slot, uint64_t at)
{
    if (!source->frames)
        return source->data + (uint64_t)slot * source->bytes + at;
    uint64_t run = at / source->run, turn = run / source->frames;
    const uint32_t *numbers = job->frame_numbers + slot * job->numbers_in_row;
    uint32_t number = numbers[source->first_number + run - turn * source->frames];
    const char *chunk = ((const char *const *)source->data)[number >> source->chunk_bits];
    return chunk + (number & ((1u << source->chunk_bits) - 1)) * source->bytes +
           (at - (run - turn) * source->run);
}

/* A step's first word in the batch, and the steps of the episode around its row. */
typedef struct tdi_cell {
    char *dst;
    uint64_t at, left; /* the bytes before it in its row, and from it on in its piece */
    const int64_t *slots;
    tdi_reach reach;
} tdi_cell;

/* Zeros, if `from` is NULL. Finding it takes several loads in a row, so a step that has come that
 * far keeps more than one word in flight. */
TDI_STEP void tdi_move_words(const tdi_column *column, tdi_cell cell, const char *from)
{
    typedef uint64_t widest __attribute__((vector_size(TDI_WIDEST_WORD)));
    if (column->word != sizeof(widest)) {
        tdi_gpu_store(cell.dst, column->word, from ? tdi_gpu_load(from, column->word) : 0);
        return;
    }
    widest words[TDI_WORDS_AT_ONCE] = {{0, 0}};
    TDI_UNROLLED
    for (uint64_t i = 0; i < TDI_WORDS_AT_ONCE; i++)
        if (from && i * column->lanes * sizeof(widest) < cell.left)
            words[i] = ((const widest *)from)[i * column->lanes];
    TDI_UNROLLED
    for (uint64_t i = 0; i < TDI_WORDS_AT_ONCE; i++)
        if (i * column->lanes * sizeof(widest) < cell.left)
            ((widest *)cell.dst)[i * column->lanes] = words[i];
}

TDI_STEP void tdi_fill_window(const tdi_gather_job *job, const tdi_column *column, tdi_cell cell)
{
    int64_t step = column->start + (column->next ? tdi_horizon(cell.reach, job->n_step) : 0);
    if (column->length > 1) {
        uint64_t piece = cell.at / column->step_bytes, turn = piece / (uint64_t)column->length;
        step += (int64_t)(piece - turn * (uint64_t)column->length);
        cell.at -= (piece - turn) * column->step_bytes;
    }
    bool is_real = tdi_is_real_step(cell.reach, step, column->has_next_source);
    if (column->kind == TDI_MASK) {
        *cell.dst = (char)is_real;
        return;
    }
    int side = column->has_next_source && step > cell.reach.ahead;
    const char *from = NULL;
    if (is_real || !column->pads_with_zeros)
        from = tdi_source_byte(job, &column->source[side],
                               cell.slots[tdi_nearest_step(cell.reach, step)], cell.at);
    tdi_move_words(column, cell, from);
}

TDI_STEP double tdi_reward_at(const tdi_gather_job *job, const tdi_column *column, int64_t slot,
                              uint64_t item)
{
    const char *at = tdi_source_byte(job, column->source, slot, item * column->item_size);
    tdi_gpu_value reward = tdi_gpu_widen(tdi_gpu_load(at, column->item_size), column->dtype);
    return TDI_GPU_AS(double, reward);
}

TDI_STEP void tdi_fill_return(const tdi_gather_job *job, const tdi_column *column, tdi_cell cell)
{
    int64_t steps = tdi_horizon(cell.reach, job->n_step);
    double value = 0, discount = 1;
    for (int64_t step = 0; step < steps; step++, discount *= job->gamma)
        if (column->kind == TDI_RETURNS)
            value +=
                discount * tdi_reward_at(job, column, cell.slots[step], cell.at / column->word);
    if (column->kind == TDI_DISCOUNTS && !tdi_terminates_at(&job->ring, cell.slots[steps - 1]))
        value = discount;
    if (column->word == sizeof(double))
        *(double *)cell.dst = value;
    else
        *(float *)cell.dst = (float)value;
}

TDI_STEP void tdi_replay_gather_step(const tdi_gather_job *job, uint64_t step)
{
    if (!step && job->counts_draw)
        job->ring.counters->draws++;
    int which = 0;
    uint64_t first = 0;
    TDI_ROLLED
    for (; step >= job->columns[which].end; first = job->columns[which++].end)
        if (which == TDI_COLUMNS_AT_ONCE - 1)
            return;
    const tdi_column *column = &job->columns[which];
    uint64_t piece = (step - first) / column->lanes,
             in_piece = (step - first - piece * column->lanes) * column->word,
             byte = piece * column->piece_bytes + in_piece, row = byte / column->row_bytes;
    tdi_cell cell = {column->dst + byte,
                     byte - row * column->row_bytes,
                     column->piece_bytes - in_piece,
                     tdi_own_step(job->drawn, (int64_t)row),
                     {0, 0}};
    if (*cell.slots < 0) {
        tdi_move_words(column, cell, NULL);
        return;
    }
    if (job->drawn.reach)
        cell.reach = job->drawn.reach[row];
    if (column->kind >= TDI_RETURNS)
        tdi_fill_return(job, column, cell);
    else
        tdi_fill_window(job, column, cell);
}

#endif
