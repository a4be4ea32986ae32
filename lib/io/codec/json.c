#include "io/codec/json.h"

#include "base/random.h"
#include "io/codec/json_scan.h"

#include <json-c/json.h>
#include <limits.h>

enum { RECENT_VALUES = 256 };

uint64_t tdi_json_largest_integer(void)
{
    return JSON_C_VERSION_NUM < (14 << 8) ? INT64_MAX : UINT64_MAX;
}

static tdi_name trimmed(const char *start, const char *end)
{
    while (start < end && tdi_json_is_space(*start))
        start++;
    while (start < end && tdi_json_is_space(end[-1]))
        end--;
    return (tdi_name){start, (size_t)(end - start)};
}

/* `text` is followed by a NUL, which tells the parser that a number at the very end is complete. */
static tdict_status parse_text(struct json_tokener *parser, tdi_name text, tdi_json **out)
{
    json_tokener_reset(parser);
    *out = json_tokener_parse_ex(parser, text.text, (int)text.length + 1);
    enum json_tokener_error error = json_tokener_get_error(parser);
    size_t stopped = (size_t)parser->char_offset; /* json-c 0.13 has no getter */
    if (error != json_tokener_success)
        return tdi_fail(TDICT_E_FORMAT, "bad JSON near byte %zu: %s", stopped,
                        error == json_tokener_continue ? "it ends early"
                                                       : json_tokener_error_desc(error));
    if (stopped >= text.length)
        return TDICT_OK;
    /* Before 0.17, json-c only stops when memory runs out, and what it gives looks like a value. */
    json_object_put(TDI_TAKE(*out));
    return tdi_no_memory();
}

/* An outermost object that is being put together from its members. */
typedef struct object_builder {
    struct json_tokener *parser;
    tdi_json *object;
    struct recent {
        tdi_name text;
        tdi_json *value;
    } recent[RECENT_VALUES];
} object_builder;

static void free_builder(object_builder *self)
{
    for (int i = 0; i < RECENT_VALUES; i++)
        json_object_put(self->recent[i].value);
    json_object_put(self->object);
}

/* The value is borrowed. */
static bool parse_or_recall(object_builder *self, char *start, char *end, tdi_json **value)
{
    tdi_name text = {start, (size_t)(end - start)};
    struct recent *recent = &self->recent[tdi_fingerprint(start, text.length) % RECENT_VALUES];
    if (!recent->text.text || !tdi_same_name(recent->text, text)) {
        char mark = *end;
        *end = '\0';
        json_object_put(recent->value);
        tdict_status status = parse_text(self->parser, text, &recent->value);
        recent->text = text;
        *end = mark;
        if (status)
            return false;
    }
    *value = recent->value;
    return true;
}

/* Add the "key": value between three delimiters. False if the key has escapes. */
static bool add_member(object_builder *self, char *before, char *colon, char *after)
{
    tdi_name quoted = trimmed(before + 1, colon);
    tdi_json *value;
    if (*colon != ':' || quoted.length < 2 || quoted.text[0] != '"')
        return false;
    char *key = before + (quoted.text - before) + 1, *quote = key + quoted.length - 2;
    if (key + strcspn(key, "\"\\") != quote || *quote != '"' ||
        !parse_or_recall(self, colon + 1, after, &value))
        return false;
    *quote = '\0';
    bool added = json_object_object_add(self->object, key, value) == 0;
    *quote = '"';
    if (added)
        json_object_get(value);
    return added;
}

/* NULL unless the text is a valid object with plain keys. The caller then parses it whole. */
static tdi_json *parse_members(struct json_tokener *parser, const tdi_buffer *safe,
                               const tdi_buffer *delimiters)
{
    char *text = safe->data;
    const size_t *at = (const size_t *)delimiters->data, count = TDI_ITEMS(delimiters, size_t);
    if (count < 3 || count % 2 == 0 || !tdi_name_is(trimmed(text, text + at[0] + 1), "{") ||
        !tdi_name_is(trimmed(text + at[count - 1], text + safe->size), "}"))
        return NULL;
    TDI_CLEANUP(free_builder) object_builder self = {parser, .object = json_object_new_object()};
    for (size_t i = 0; self.object && i + 2 < count; i += 2)
        if ((i && text[at[i]] != ',') ||
            !add_member(&self, text + at[i], text + at[i + 1], text + at[i + 2]))
            return NULL;
    return TDI_TAKE(self.object);
}

static void free_parser(struct json_tokener **parser)
{
    if (*parser)
        json_tokener_free(*parser);
}

static tdict_status parse(const char *text, size_t length, bool repetitive, int64_t *budget,
                          tdi_json **out)
{
    TDI_BUFFER(safe);
    TDI_BUFFER(delimiters);
    TDI_TRY(tdi_json_scan(text, length, budget, &safe, repetitive ? &delimiters : NULL));
    TDI_CLEANUP(free_parser)
    struct json_tokener *parser = json_tokener_new_ex(TDI_JSON_MAX_NESTING);
    if (!parser)
        return tdi_no_memory();
    if (repetitive && (*out = parse_members(parser, &safe, &delimiters)))
        return TDICT_OK;
    return parse_text(parser, (tdi_name){safe.data, safe.size}, out);
}

tdict_status tdi_json_parse_within(const char *text, size_t length, int64_t *budget, tdi_json **out)
{
    TDI_TRY(tdi_json_check_size((int64_t)length));
    return parse(text, length, false, budget, out);
}

tdict_status tdi_json_parse_repetitive(const char *text, size_t length, int64_t *budget,
                                       tdi_json **out)
{
    TDI_TRY(tdi_json_check_size((int64_t)length));
    return parse(text, length, true, budget, out);
}

tdict_status tdi_json_parse(const char *text, size_t length, tdi_json **out)
{
    if (length >= INT_MAX)
        return tdi_fail(TDICT_E_LIMIT, "%zu bytes of JSON are too many", length);
    return parse(text, length, false, &(int64_t){INT64_MAX}, out);
}

void tdi_json_release_at(tdi_json **value)
{
    json_object_put(*value);
}

bool tdi_json_is_object(const tdi_json *value)
{
    return json_object_is_type(value, json_type_object);
}

bool tdi_json_is_bool(const tdi_json *value)
{
    return json_object_is_type(value, json_type_boolean);
}

bool tdi_json_is_true(const tdi_json *value)
{
    return json_object_is_type(value, json_type_boolean) && json_object_get_boolean(value);
}

bool tdi_json_integer(const tdi_json *value, int64_t *out)
{
    *out = json_object_get_int64(value);
    return json_object_is_type(value, json_type_int) && *out != INT64_MAX;
}

bool tdi_json_number(const tdi_json *value, double *out)
{
    *out = json_object_get_double(value);
    return json_object_is_type(value, json_type_int) ||
           json_object_is_type(value, json_type_double);
}

int64_t tdi_json_member_count(const tdi_json *object)
{
    return tdi_json_is_object(object) ? json_object_object_length(object) : -1;
}

bool tdi_json_has(const tdi_json *object, const char *key)
{
    return json_object_object_get_ex(object, key, NULL);
}

tdi_json *tdi_json_get(const tdi_json *object, const char *key)
{
    return json_object_object_get(object, key);
}

int64_t tdi_json_length(const tdi_json *array)
{
    return json_object_is_type(array, json_type_array) ? (int64_t)json_object_array_length(array)
                                                       : -1;
}

tdi_json *tdi_json_at(const tdi_json *array, int64_t position)
{
    return position < tdi_json_length(array) ? json_object_array_get_idx(array, (size_t)position)
                                             : NULL;
}

const char *tdi_json_word(const tdi_json *value)
{
    return json_object_is_type(value, json_type_string) ? json_object_get_string((tdi_json *)value)
                                                        : NULL;
}

static void append_with_nuls_as(const char *text, tdi_name nul, tdi_buffer *out)
{
    for (const char *found; (found = strstr(text, TDI_JSON_NUL)); text = found + 2) {
        tdi_buffer_append(out, text, (size_t)(found - text));
        tdi_buffer_append(out, nul.text, nul.length);
    }
    tdi_buffer_append(out, text, strlen(text));
}

void tdi_json_append_string(const tdi_json *value, tdi_buffer *out)
{
    append_with_nuls_as(tdi_json_word(value), (tdi_name){"", 1}, out);
}

tdict_status tdi_json_each_member(const tdi_json *object, tdi_json_member_fn *visit, void *context)
{
    TDI_BUFFER(key);
    struct json_object_iterator at = json_object_iter_begin((tdi_json *)object);
    struct json_object_iterator end = json_object_iter_end(object);
    for (; !json_object_iter_equal(&at, &end); json_object_iter_next(&at)) {
        tdi_buffer_truncate(&key, 0);
        append_with_nuls_as(json_object_iter_peek_name(&at), (tdi_name){"", 1}, &key);
        TDI_TRY(tdi_buffer_status(&key));
        TDI_TRY(visit(context, (tdi_name){key.data, key.size}, json_object_iter_peek_value(&at)));
    }
    return TDICT_OK;
}

void tdi_json_print(tdi_json *value, tdi_buffer *out)
{
    const char *text = json_object_to_json_string_ext(value, JSON_C_TO_STRING_NOSLASHESCAPE);
    if (text)
        append_with_nuls_as(text, (tdi_name){"\\u0000", 6}, out);
    else
        out->failed = true;
}

void tdi_json_print_string(tdi_name string, tdi_buffer *out)
{
    TDI_AUTO_JSON tdi_json *value =
        string.length < INT_MAX ? json_object_new_string_len(string.text, (int)string.length)
                                : NULL;
    if (value)
        tdi_json_print(value, out);
    else
        out->failed = true;
}
