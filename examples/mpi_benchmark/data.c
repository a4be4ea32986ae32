/* Dicts of floats, written and checked through plain pointers. */
#include "mpibench.h"

static cell name_of(int leaf)
{
    cell name;
    snprintf(name.text, sizeof name.text, "leaf%d", leaf);
    return name;
}

/* Its pages have been written, so that no run reads the kernel's one page of zeros. */
tdict *new_floats(extent size, tdict_backing backing)
{
    tdict *element, *td;
    MUST(tdict_new(TDICT_NO_DIMS, &element));
    for (int leaf = 0; leaf < size.leaves; leaf++) {
        cell name = name_of(leaf);
        MUST(tdict_add(element, TDICT_KEY(name.text), TDICT_FLOAT32, TDICT_NO_DIMS));
    }
    MUST(tdict_empty_like(element, TDICT_SHAPE(size.length),
                          TDICT_OPTS(tdict_place, .backing = backing), &td));
    tdict_release(element);
    fill(td, size, values_of(rank));
    return td;
}

float *leaf_of(const tdict *td, int leaf)
{
    cell name = name_of(leaf);
    float *data = tdict_data(td, TDICT_KEY(name.text), TDICT_FLOAT32);
    if (!data)
        give_up(tdict_last_error());
    return data;
}

values values_of(int owner)
{
    return (values){(float)owner + 1, 1};
}

values mean_of_all(void)
{
    return (values){((float)ranks + 1) / 2, 1};
}

values sum_of_all(void)
{
    return (values){mean_of_all().base * (float)ranks, (float)ranks};
}

/* Small whole numbers, so that sums over ranks are exact in any order. */
static float value_at(values of, int leaf, int64_t position)
{
    return of.base + of.times * (float)((uint32_t)(position + 17L * leaf) % 1021);
}

void fill(tdict *td, extent size, values with)
{
    for (int leaf = 0; leaf < size.leaves; leaf++) {
        float *data = leaf_of(td, leaf);
        for (int64_t i = 0; i < size.length; i++)
            data[i] = value_at(with, leaf, i);
    }
}

bool holds(const tdict *td, extent size, values expected)
{
    for (int leaf = 0; leaf < size.leaves; leaf++) {
        const float *data = leaf_of(td, leaf);
        for (int64_t i = 0; i < size.length; i++)
            if (data[i] != value_at(expected, leaf, i))
                return false;
    }
    return true;
}
