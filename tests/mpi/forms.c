#include "forms.h"

#include "support/gpu.h"

static formed alone(tdict *td)
{
    return (formed){td, td};
}

static formed on_heap(const tdict *content)
{
    return alone(copy_of(content));
}

static formed in_shm(const tdict *content)
{
    return alone(MADE(tdict_clone, content, TDICT_IN_SHM(NULL)));
}

static formed in_file(const tdict *content)
{
    return alone(MADE(tdict_clone, content, TDICT_IN_FILE(NULL)));
}

static formed in_ram_device(const tdict *content)
{
    return alone(MADE(tdict_clone, content, TDICT_ON(TDICT_RAM_DEVICE)));
}

#ifdef HAVE_CUDA
static formed on_gpu(const tdict *content)
{
    use_gpu();
    return alone(MADE(tdict_clone, content, TDICT_ON(TDICT_CUDA_DEVICE(0))));
}
#endif

static formed scattered(const tdict *content)
{
    tdict *td = copy_of(content);
    OK(tdict_set(td, OBS, TENSOR(tdict_get_copy, content, OBS)));
    OK(tdict_set(td, FLAGS, TENSOR(tdict_get_copy, content, FLAGS)));
    return alone(td);
}

static formed reordered(const tdict *content)
{
    tdict *td = copy_of(content), *moved = MADE(tdict_select, td, KEYS(REWARD, OBS), 0);
    OK(tdict_delete(td, OBS));
    OK(tdict_delete(td, REWARD));
    OK(tdict_update(td, moved));
    return on_heap(td);
}

static formed named(const tdict *content)
{
    tdict *td = copy_of(content);
    OK(tdict_set_dim_names(td, NAMES("env", "time", NULL)));
    return alone(td);
}

static tdict *filler_for(const tdict *content)
{
    tdict *td = MADE(tdict_empty_like, content, tdict_batch_size(content), NULL);
    OK(tdict_fill_(td, TDICT_ROOT, tdict_int(-77)));
    return td;
}

/* `parent[index]`, where the parent is thrice as long along dim 0. */
static formed inside(const tdict *content, tdict_idx index, bool is_sub_dict)
{
    tdict *filler = filler_for(content);
    tdict *parent = MADE(tdict_cat, DICTS(filler, filler, filler), 0, NULL);
    tdict *td = is_sub_dict ? MADE(tdict_sub, parent, index) : MADE(tdict_index, parent, index);
    OK(tdict_copy_(td, content));
    return (formed){td, parent};
}

static int64_t length_of(const tdict *content)
{
    return tdict_batch_size(content).dims[0];
}

static formed first_rows(const tdict *content)
{
    return inside(content, TDICT_RANGE(0, length_of(content)), false);
}

static formed last_rows(const tdict *content)
{
    return inside(content, TDICT_RANGE(-length_of(content), TDICT_END), false);
}

static formed strided(const tdict *content)
{
    return inside(content, TDICT_INDEX(tdict_term_slice(1, TDICT_END, 3)), false);
}

static formed picked(const tdict *content)
{
    int64_t rows[MOST_RANKS];
    for (int64_t i = 0; i < length_of(content); i++)
        rows[i] = -2 - 2 * i;
    return inside(content, TDICT_ROWS(rows, length_of(content)), true);
}

static formed middle_row(const tdict *content)
{
    tdict *filler = filler_for(content);
    tdict *parent = MADE(tdict_stack, DICTS(filler, copy_of(content), filler), 0, NULL);
    return (formed){MADE(tdict_index, parent, TDICT_AT(1)), parent};
}

static formed transposed(const tdict *content)
{
    return alone(MADE(tdict_transpose, copy_of(MADE(tdict_transpose, content, 0, 1)), 0, 1));
}

static formed stacked(const tdict *content)
{
    return on_heap(lazy_rows(content, 0));
}

static formed stacked_in_shm(const tdict *content)
{
    return in_shm(lazy_rows(content, 0));
}

static formed stacked_on_dim_1(const tdict *content)
{
    return on_heap(lazy_rows(content, 1));
}

static formed stack_of_stacks(const tdict *content)
{
    tdict *members[MOST_RANKS];
    for (int64_t i = 0; i < length_of(content); i++)
        members[i] = stacked(MADE(tdict_index, content, TDICT_AT(i))).td;
    return alone(MADE(tdict_lazy_stack, members, (size_t)length_of(content), 0));
}

static formed with_nested_stack(const tdict *content)
{
    tdict *td = copy_of(content);
    OK(tdict_set_dict(td, TDICT_KEY("next"),
                      stacked(MADE(tdict_get_dict, content, TDICT_KEY("next"))).td));
    return alone(td);
}

static formed picked_from_stack(const tdict *content)
{
    tdict *parent =
        stacked(MADE(tdict_cat, DICTS(copy_of(content), filler_for(content)), 0, NULL)).td;
    int64_t rows[MOST_RANKS];
    for (int64_t i = 0; i < length_of(content); i++)
        rows[i] = i;
    return (formed){MADE(tdict_sub, parent, TDICT_ROWS(rows, length_of(content))), parent};
}

#define FORM(make)                                                                                 \
    {                                                                                              \
        make, #make                                                                                \
    }

static const struct {
    formed (*make)(const tdict *content);
    const char *name;
} forms[] = {
    FORM(on_heap),
    FORM(in_shm),
    FORM(in_file),
    FORM(in_ram_device),
    FORM(scattered),
    FORM(reordered),
    FORM(named),
    FORM(first_rows),
    FORM(last_rows),
    FORM(strided),
    FORM(picked),
    FORM(middle_row),
    FORM(transposed),
    FORM(stacked),
    FORM(stacked_in_shm),
    FORM(stacked_on_dim_1),
    FORM(stack_of_stacks),
    FORM(with_nested_stack),
    FORM(picked_from_stack),
#ifdef HAVE_CUDA
    FORM(on_gpu),
#endif
};

const int FORMS = COUNT(forms);

const char *form_name(int form)
{
    return forms[form].name;
}

formed in_form(int form, const tdict *content)
{
    return forms[form].make(content);
}
