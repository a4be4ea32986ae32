/* JSON, as Python writes it. Only json.c knows that json-c does the parsing. */
#ifndef TDI_IO_CODEC_JSON_H
#define TDI_IO_CODEC_JSON_H

#include "base/buffer.h"
#include "dict/core/field.h"

/* NULL is JSON's null. Every accessor takes any value, and gives false, NULL or -1 for one of the
 * wrong type. */
typedef struct json_object tdi_json;

/* json-c ends a key at a NUL, so inside it NUL is spelled as these bytes, which are not UTF-8. */
#define TDI_JSON_NUL "\xC0\x80"

/* Parsed JSON takes up to 300 times the memory of its text, and dict handles take still more. So
 * each file has a budget, which fits well inside 1 GiB. */
enum { TDI_MAX_JSON_BYTES = 100 << 20, TDI_STRUCTURE_BUDGET = 640 << 20 };

#define tdi_too_much_structure()                                                                   \
    tdi_fail(TDICT_E_LIMIT,                                                                        \
             "its keys and values would take over %d MiB, which is the limit for every format "    \
             "but the native one",                                                                 \
             TDI_STRUCTURE_BUDGET >> 20)

tdict_status tdi_json_check_size(int64_t bytes);

/* UINT64_MAX, or INT64_MAX with json-c 0.13. Text with a larger one is refused. */
uint64_t tdi_json_largest_integer(void);

/* For writers: whether such text could be read back. */
tdict_status tdi_json_check_readable(const tdi_buffer *text);

/* Whether the text starts as an object does. */
bool tdi_json_may_be_object(tdi_name text);

/* tdi_json_parse_within() takes what the result will cost out of `*budget`, before any of it is
 * allocated. */
tdict_status tdi_json_parse_within(const char *text, size_t length, int64_t *budget,
                                   tdi_json **out);
tdict_status tdi_json_parse(const char *text, size_t length, tdi_json **out);

/* As tdi_json_parse_within(), but faster for an object in which many members have the same text for
 * a value, as the leaves of one dtype and shape do: those share one parsed value. */
tdict_status tdi_json_parse_repetitive(const char *text, size_t length, int64_t *budget,
                                       tdi_json **out);

void tdi_json_release_at(tdi_json **value);
#define TDI_AUTO_JSON TDI_CLEANUP(tdi_json_release_at)

bool tdi_json_is_object(const tdi_json *value);
bool tdi_json_is_bool(const tdi_json *value);
bool tdi_json_is_true(const tdi_json *value);
bool tdi_json_integer(const tdi_json *value, int64_t *out);
bool tdi_json_number(const tdi_json *value, double *out);

/* -1 if it is not an object. */
int64_t tdi_json_member_count(const tdi_json *object);
bool tdi_json_has(const tdi_json *object, const char *key);
tdi_json *tdi_json_get(const tdi_json *object, const char *key);

/* -1 if it is not an array. */
int64_t tdi_json_length(const tdi_json *array);
tdi_json *tdi_json_at(const tdi_json *array, int64_t position);

/* A string to compare with ones that hold no NUL; NULL if it is not a string. */
const char *tdi_json_word(const tdi_json *value);

/* Append the exact bytes of a string. */
void tdi_json_append_string(const tdi_json *value, tdi_buffer *out);

typedef tdict_status tdi_json_member_fn(void *context, tdi_name key, tdi_json *value);
tdict_status tdi_json_each_member(const tdi_json *object, tdi_json_member_fn *visit, void *context);

/* Append a value as compact JSON, or a UTF-8 string in quotes in the same spelling. */
void tdi_json_print(tdi_json *value, tdi_buffer *out);
void tdi_json_print_string(tdi_name string, tdi_buffer *out);

#endif
