/* The model's arithmetic on shapes. */
#include "model.h"

int64_t numel(shape of)
{
    int64_t count = 1;
    for (int d = 0; d < of.rank; d++)
        count *= of.dims[d];
    return count;
}

shape head(shape of, int rank)
{
    of.rank = rank;
    return of;
}

shape tail(shape of, int skipped)
{
    shape rest = {0};
    for (int d = skipped; d < of.rank; d++)
        rest.dims[rest.rank++] = of.dims[d];
    return rest;
}

shape concat(shape first, shape second)
{
    for (int d = 0; d < second.rank; d++)
        first.dims[first.rank++] = second.dims[d];
    return first;
}

shape with_dim(shape of, int dim, int64_t length)
{
    return concat(concat(head(of, dim), (shape){1, {length}}), tail(of, dim));
}

shape without_dim(shape of, int dim)
{
    return concat(head(of, dim), tail(of, dim + 1));
}

bool same_shape(shape a, shape b)
{
    return broadcasts(a, b) && broadcasts(b, a);
}

bool broadcasts(shape from, shape to)
{
    if (from.rank > to.rank)
        return false;
    for (int d = 0; d < from.rank; d++)
        if (from.dims[d] != 1 && from.dims[d] != to.dims[d + to.rank - from.rank])
            return false;
    return true;
}

const char *show(shape of)
{
    const char *text = "";
    for (int d = 0; d < of.rank; d++)
        text = format("%s%s%d", text, d ? "," : "", (int)of.dims[d]);
    return format("[%s]", text);
}

shape coordinates(shape of, int64_t position)
{
    shape at = of;
    for (int d = of.rank - 1; d >= 0; d--) {
        at.dims[d] = position % of.dims[d];
        position /= of.dims[d];
    }
    return at;
}

int64_t position_at(shape of, shape at)
{
    int64_t position = 0;
    for (int d = 0; d < of.rank; d++)
        position = position * of.dims[d] + (of.dims[d] == 1 ? 0 : at.dims[d]);
    return position;
}

int64_t broadcast_position(shape from, shape to, int64_t position)
{
    return position_at(from, tail(coordinates(to, position), to.rank - from.rank));
}
