/** @file
 * Entries that hold a JSON value, such as a string: one for the whole batch, or one per element.
 *
 * They are indexed, copied, stacked and saved with the leaves. Writing a different value to part of
 * the batch turns the first kind into the second. When a dict gets another batch size, a private
 * entry of the first kind is made anew to fit, and earlier views keep the old one.
 *
 * On the heap they grow as needed, and growing moves the values: a write that could make one grow
 * must not run while another thread uses that entry, through any view. A dict made with
 * tdict_place.non_tensor_bytes does not grow for values that fit.
 *
 * In shm or a native file all processes see the writes, and the room is fixed when the arena is
 * made: each value gets the length of the longest, and at least 63 bytes, unless
 * tdict_place.non_tensor_bytes asks for more. A write that does not fit is TDICT_E_NO_SPACE. Those
 * of a memmap directory opened to write are read-only, since they are not in a mapped file.
 */
#ifndef TDICT_NON_TENSOR_H
#define TDICT_NON_TENSOR_H

#include <tdict/types.h>

TDICT_BEGIN_DECLS

/** Bind @p key to one JSON value for the whole batch. NaN and Infinity are allowed. */
TDICT_API tdict_status tdict_set_json(tdict *td, tdict_key key, const char *json);

/** Bind @p key to a value per element: @p json is lists, nested in the shape of the batch size. */
TDICT_API tdict_status tdict_set_json_per_element(tdict *td, tdict_key key, const char *json);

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
