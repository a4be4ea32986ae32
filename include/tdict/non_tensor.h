/** @file
 * Entries that hold a JSON value, such as a string: one for the whole batch, or one per element.
 *
 * They are indexed, copied, stacked and saved with the leaves. Whether an entry has one value or a
 * value per element never depends on whether its values are equal. It is per element in a stack,
 * and in the result of tdict_cat() or tdict_where(). It also becomes per element when only part of
 * the batch is written, or when a per-element entry is copied into it.
 *
 * On the heap a value may have any length, and threads may read and write even the same one at
 * once. When a dict's batch size changes, a private entry that has one value for the whole batch is
 * rebound to fit the new size.
 *
 * In shm or a native file, all processes see the writes. There, whether an entry is per element,
 * and how much room each value has, are fixed when the arena is made. The room is 63 bytes of JSON,
 * or tdict_place.non_tensor_bytes if that is set, and is raised to fit the entry's longest value.
 * But if giving every value that much room would take over 64 KiB and over twice what the values
 * need, each is sized by its own length instead. A write that does not fit is TDICT_E_NO_SPACE.
 *
 * In a memmap directory, non-tensor entries are not in a mapped file, so they are read-only even if
 * the directory was opened to write.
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

/** Write one value to every element of an existing entry. Through a view, it writes only the view's
 *  part of the batch. */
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
