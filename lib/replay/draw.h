/* Choosing the rows of a sample. What is drawn is a "unit": one row, or one slice. */
#ifndef TDI_REPLAY_DRAW_H
#define TDI_REPLAY_DRAW_H

#include "base/buffer.h"
#include "replay/ring.h"

typedef struct tdi_draw {
    tdict_replay *ring;
    tdict_sampler sampler;
    bool may_be_short;
    int64_t units, length; /* of the sample; of a unit */
    uint64_t random;
    int64_t *slots;   /* for each row */
    uint64_t *stamps; /* that it had when drawn: whole ones */
    int64_t epoch;
    int64_t misses;  /* random tries that found nothing, since the last scan */
    tdi_buffer ends; /* the last slot of every unit there is, if a scan was needed */
} tdi_draw;

/* Draw a whole sample, and return how many units that is: 0 if there is nothing to draw. */
int64_t tdi_draw_all(tdi_draw *self);

/* Draw one unit again. False if that cannot be done for this sample. */
bool tdi_draw_again(tdi_draw *self, int64_t unit);

#endif
