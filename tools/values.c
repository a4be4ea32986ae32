/* Going through a leaf of any size, dtype and strides. */
#include "tool.h"

#define VALUES TDICT_KEY("values")

bool is_complex(tdict_dtype dtype)
{
    return dtype >= TDICT_COMPLEX32 && dtype <= TDICT_COMPLEX128;
}

block first_block(const entry *leaf)
{
    block self = {.row_major = true};
    MUST(tdict_peek(leaf->td, own_key(leaf), &self.leaf));
    for (int64_t d = self.leaf.rank - 1, step = 1; d >= 0; step *= self.leaf.shape[d--])
        self.row_major &= self.leaf.shape[d] == 1 || self.leaf.strides[d] == step;
    return self;
}

static const char *element_at(const tdict_array *leaf, int64_t position)
{
    int64_t offset = 0;
    for (int d = leaf->rank - 1; d >= 0; position /= leaf->shape[d--])
        offset += position % leaf->shape[d] * leaf->strides[d];
    return (const char *)leaf->data + offset * (int64_t)tdict_dtype_size(leaf->dtype);
}

bool next_block(block *self)
{
    int64_t total = 1;
    for (int d = 0; d < self->leaf.rank; d++)
        total *= self->leaf.shape[d];
    self->first += self->count;
    self->count = MIN(total - self->first, BLOCK_ELEMENTS);
    if (self->count <= 0)
        return false;
    size_t size = tdict_dtype_size(self->leaf.dtype);
    bool in_place = self->row_major && (uintptr_t)self->leaf.data % size == 0;
    if (!in_place && !self->gathered)
        self->gathered = reallocate(NULL, (size_t)self->count, size);
    if (!in_place && self->row_major)
        memcpy(self->gathered, element_at(&self->leaf, self->first), (size_t)self->count * size);
    for (int64_t i = 0; !self->row_major && i < self->count; i++)
        memcpy(self->gathered + (size_t)i * size, element_at(&self->leaf, self->first + i), size);
    self->raw = in_place ? element_at(&self->leaf, self->first) : self->gathered;
    return true;
}

const double *block_values(block *self)
{
    tdict_dtype dtype = self->leaf.dtype,
                wide = is_complex(dtype) ? TDICT_COMPLEX128 : TDICT_FLOAT64;
    if (dtype >= TDICT_FLOAT8_E4M3FN)
        return NULL;
    if (!self->wide) {
        MUST(tdict_new(TDICT_SHAPE(self->first ? BLOCK_ELEMENTS : self->count), &self->wide));
        MUST(tdict_add(self->wide, VALUES, wide, TDICT_NO_DIMS));
    }
    MUST(tdict_set_at_(self->wide, VALUES, TDICT_ARRAY(self->raw, dtype, TDICT_SHAPE(self->count)),
                       TDICT_RANGE(0, self->count)));
    return tdict_data(self->wide, VALUES, wide);
}

void free_block(block *self)
{
    free(self->gathered);
    tdict_release(self->wide);
}
