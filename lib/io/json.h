/* JSON, as Python writes it. Only json.c knows that json-c does the parsing. */
#ifndef TDI_JSON_H
#define TDI_JSON_H

#include "base/buffer.h"
#include "dict/field.h"

/* NULL is JSON's null. Every accessor takes any value, and says no to one of the wrong type. */
typedef struct json_object tdi_json;

tdict_status tdi_json_parse(const char *text, size_t length, tdi_json **out);
void tdi_json_release_at(tdi_json **value);
#define TDI_AUTO_JSON TDI_CLEANUP(tdi_json_release_at)

bool tdi_json_is_object(const tdi_json *value);
bool tdi_json_is_true(const tdi_json *value);
bool tdi_json_integer(const tdi_json *value, int64_t *out);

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
