/* What the readers of all formats share. Nothing in a file is trusted. */
#ifndef TDI_IO_READER_H
#define TDI_IO_READER_H

#include "dict/core/handle.h"
#include "dict/core/leaf.h"
#include "io/codec/json.h"

#include <tdict/file.h>

#define tdi_damaged(...) tdi_fail(TDICT_E_FORMAT, __VA_ARGS__)

typedef struct tdi_reader {
    tdict_open_opts opts;
    const char *path;
    tdi_storage *file;        /* all of it, mapped; NULL for a directory */
    tdi_storage *placeholder; /* for the data of a snapshot */
    bool named_in_error;      /* the last error already has the path */
    tdict_format format;
    bool has_batched;  /* see tdi_add_unmarked() */
    char misfit[256];  /* of the first leaf that did not start with its batch size; or empty */
    int64_t budget;    /* memory left for structure, as opposed to the leaves' data */
    int64_t expanded;  /* bytes of data that could not be mapped */
    int64_t unspilled; /* of those, in RAM although that is full */
} tdi_reader;

/* Map a whole file as the options ask. `name` is relative to `directory`. */
tdict_status tdi_reader_map(const tdi_reader *self, int directory, const char *name,
                            tdi_storage **out);

/* Take `count` things of `bytes` each from the budget. */
tdict_status tdi_reader_charge(tdi_reader *self, int64_t count, int64_t bytes);

/* Make private memory count as part of the file: read-only, unless that is copy-on-write. */
void tdi_reader_adopt(const tdi_reader *self, tdi_storage *copy);

/* Success if the pickle called `entry` is to be skipped. */
tdict_status tdi_reader_skip_pickle(const tdi_reader *self, const char *entry);

/* The keys of the options, as a dict to walk in step with the file's. NULL stands for all keys. */
tdict_status tdi_wanted_keys(const tdi_reader *self, tdict **out);

/* Whether any of the entry `key` is wanted, and in `inside`, which may be NULL, what of it. */
bool tdi_is_wanted(const tdict *wanted, tdi_name key, const tdict **inside);

/* Whether a failure to read a ragged leaf can be ignored. Such a leaf makes its dict a stack, so it
 * is read even if it is not wanted, and may then prove unsupported. */
static inline bool tdi_may_ignore_failure(tdict_status status, const tdict *wanted, tdi_name key)
{
    return (status == TDICT_E_UNSUPPORTED || status == TDICT_E_DTYPE) &&
           !tdi_is_wanted(wanted, key, NULL);
}

/* An error that a file's contents caused becomes TDICT_E_FORMAT, as it is not the caller's
 * mistake. */
static inline tdict_status tdi_as_format_error(tdict_status status)
{
    bool about_contents = status == TDICT_E_ARG || status == TDICT_E_INDEX ||
                          status == TDICT_E_KEY || status == TDICT_E_SHAPE ||
                          status == TDICT_E_DTYPE;
    return about_contents ? TDICT_E_FORMAT : status;
}

/* The failure for data of `bytes` where `leaf` takes another number. */
tdict_status tdi_wrong_size(int64_t bytes, const tdi_leaf *leaf);

/* An element of a row-major leaf of int32 or int64. */
tdict_status tdi_leaf_integer(const tdi_leaf *leaf, int64_t position, int64_t *out);

/* JSON that several formats have in common. */
tdict_status tdi_read_shape(const tdi_json *list, const char *what, tdi_dims *out);

/* A row-major leaf with no storage yet, from PyTorch's name for its dtype. */
tdict_status tdi_read_torch_leaf(const tdi_json *dtype, const tdi_json *shape, tdi_leaf *out);

/* An empty dense dict. `names` may be anything but a list of the right length, for none. */
tdict_status tdi_read_dict(const tdi_json *batch, const char *what, const tdi_json *names,
                           tdict **out);

/* Takes `members` over. */
tdict_status tdi_read_stack(tdict_list *members, const tdi_json *dim, const tdi_json *name,
                            tdict **out);

/* Add an entry to a dense dict that does not have the key yet. */
tdict_status tdi_add_leaf(tdict *td, tdi_name key, const tdi_leaf *leaf);
tdict_status tdi_add_child(tdict *td, tdi_name key, tdict *child);
tdict_status tdi_add_text(tdi_reader *self, tdict *td, tdi_name key, tdi_storage *text,
                          tdict_shape shape);

/* Older releases of tensordict saved an UnbatchedTensor like any other leaf, so a leaf that does
 * not start with the batch size is taken for one. But if no leaf in the file starts with it, the
 * batch size is damaged. tdi_check_any_batched() reports that, once all leaves are in. */
tdict_status tdi_add_unmarked(tdi_reader *self, tdict *td, tdi_name key, tdi_leaf *leaf);
tdict_status tdi_check_any_batched(const tdi_reader *self);

/* Note `name` as the class of `td`, if it is a tensorclass as Python prints one. */
tdict_status tdi_read_class(tdict *td, const tdi_json *name);

/* About what a view of one row takes. */
int64_t tdi_bytes_of_row(const tdict *td);

/* One value for the whole of `td`, or with `per_element`, lists nested in the `given` shape. If
 * that is NULL, they are nested in its batch size. */
tdict_status tdi_add_json(tdi_reader *self, tdict *td, tdi_name key, tdi_json *value,
                          bool per_element, const tdi_json *given);

/* Add a ragged leaf of `count` pieces, once all other entries are in. That makes `*td` a lazy stack
 * of its rows; if it has none, `key` becomes a lazy stack whose members have the leaf "value". */
typedef tdict_status tdi_piece_fn(void *context, int64_t position, tdi_leaf *piece);
tdict_status tdi_add_ragged(tdi_reader *self, tdict **td, tdi_name key, int64_t count,
                            tdi_piece_fn *get_piece, void *context);

#endif
