/** @file
 * Entries that hold a JSON value, such as a string: one for the whole batch, or one per element.
 *
 * They are indexed, copied, stacked and saved with the leaves. Which kind an entry is never depends
 * on its values. It is per element in a stack, after tdict_cat() or tdict_where(), and once part of
 * the batch or an entry of that kind has been written to it.
 *
 * On the heap a value may have any length, and threads may read and write even the same one at
 * once. When a dict gets another batch size, a private entry of the first kind is bound anew to
 * fit.
 *
 * In shm or a native file all processes see the writes, and both the kind and the room are fixed
 * when the arena is made. Each value has room for 63 bytes of JSON, or for
 * tdict_place.non_tensor_bytes if that is set, and for the longest of the entry's values. Where the
 * last would take over 64 KiB and twice the room that they need, each has its own length instead.
 * A write that does not fit is TDICT_E_NO_SPACE. Those of a memmap directory opened to write are
 * read-only, since they are not in a mapped file.
 */
#ifndef TDICT_NON_TENSOR_H
#define TDICT_NON_TENSOR_H

#include <tdict/types.h>

TDICT_BEGIN_DECLS

/** Bind @p key to one JSON value for the whole batch. NaN and Infinity are allowed. */
TDICT_API tdict_status tdict_set_json(tdict *td, tdict_key key, const char *json);

/** Bind @p key to a value per element: @p json is lists, nested in the shape of the batch size. */
TDICT_API tdict_status tdict_set_json_per_element(tdict *td, tdict_key key, const char *json);

/** The same for lists nested in @p shape, which starts with the batch size and may be longer. */
TDICT_API tdict_status tdict_set_json_in_shape(tdict *td, tdict_key key, const char *json,
                                               tdict_shape shape);

/** Write one value to every element of an existing entry. On a view, that is part of the batch. */
TDICT_API tdict_status tdict_set_json_(tdict *td, tdict_key key, const char *json);

/** The value as compact JSON, or nested lists if tdict_describe() says that it is per element.
 *  Free it with tdict_string_free(). */
TDICT_API tdict_status tdict_get_json(const tdict *td, tdict_key key, char **out);

/** tdict_set_json() for a plain UTF-8 string. */
TDICT_API tdict_status tdict_set_string(tdict *td, tdict_key key, const char *value);

/** tdict_set_json_() for a plain UTF-8 string. */
TDICT_API tdict_status tdict_set_string_(tdict *td, tdict_key key, const char *value);

/** tdict_get_json() for a value that is one string, without its quotes and escapes. */
TDICT_API tdict_status tdict_get_string(const tdict *td, tdict_key key, char **out);

TDICT_END_DECLS

#endif
