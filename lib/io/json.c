#include "io/json.h"

#include "base/utf8.h"

#include <ctype.h>
#include <inttypes.h>
#include <json-c/json.h>
#include <limits.h>

/* A manifest takes three levels for each of a dict's. The costs are those of json-c 0.16. */
enum { MAX_NESTING = 256, OBJECT_COST = 800, ARRAY_COST = 400, VALUE_COST = 112, TEXT_COPIES = 4 };

#define BYTE_ORDER_MARK "\xEF\xBB\xBF"

/* The parser clamps integers that are too large, mangles some surrogate pairs, and does not check
 * UTF-8 fully. One pass beforehand refuses or respells whatever it would misread. */
typedef struct scanner {
    const char *start, *at, *end;
    const char *copied; /* up to where the text is in `out` */
    tdi_buffer *out;
    int64_t cost;
    int depth, deepest;
} scanner;

static tdict_status bad_json(const scanner *self, const char *problem)
{
    return tdi_fail(TDICT_E_FORMAT, "bad JSON at byte %td: %s", self->at - self->start, problem);
}

static void respell(scanner *self, size_t length, const char *spelling, size_t spelling_length)
{
    tdi_buffer_append(self->out, self->copied, (size_t)(self->at - self->copied));
    tdi_buffer_append(self->out, spelling, spelling_length);
    self->copied = self->at += length;
}

/* The value of the \uXXXX at `at`; -1 if there is none. */
static long unicode_escape(const char *at, const char *end)
{
    char digits[5] = {0};
    if (end - at < 6 || at[0] != '\\' || at[1] != 'u')
        return -1;
    for (int i = 0; i < 4; i++)
        if (!isxdigit((unsigned char)(digits[i] = at[2 + i])))
            return -1;
    return strtol(digits, NULL, 16);
}

static tdict_status scan_escape(scanner *self)
{
    long unit = unicode_escape(self->at, self->end);
    if (unit == 0) {
        respell(self, 6, TDI_JSON_NUL, 2);
    } else if (unit >= 0xD800 && unit <= 0xDFFF) {
        long low = unicode_escape(self->at + 6, self->end);
        if (unit > 0xDBFF || low < 0xDC00 || low > 0xDFFF)
            return bad_json(self, "half of a surrogate pair");
        char bytes[4];
        uint32_t point = (uint32_t)(0x10000 + ((unit - 0xD800) << 10) + (low - 0xDC00));
        respell(self, 12, bytes, tdi_utf8_encode(point, bytes));
    } else {
        self->at += TDI_MIN(self->end - self->at, 2);
    }
    return TDICT_OK;
}

static tdict_status scan_string(scanner *self)
{
    for (self->at++; self->at < self->end && *self->at != '"';) {
        unsigned char byte = (unsigned char)*self->at;
        size_t length = byte < 0x80 ? 1 : tdi_utf8_char(self->at, (size_t)(self->end - self->at));
        if (!length || byte < ' ')
            return bad_json(self, length ? "a control character in a string" : "not UTF-8");
        if (byte == '\\')
            TDI_TRY(scan_escape(self));
        else
            self->at += length;
    }
    self->at += self->at < self->end;
    return TDICT_OK;
}

static tdict_status scan_number(scanner *self)
{
    bool negative = self->at > self->start && self->at[-1] == '-', too_large = false;
    uint64_t magnitude = 0;
    const char *at = self->at;
    for (; at < self->end && isdigit((unsigned char)*at); at++)
        too_large |= __builtin_mul_overflow(magnitude, 10u, &magnitude) ||
                     __builtin_add_overflow(magnitude, (unsigned)(*at - '0'), &magnitude);
    const char *digits_end = at;
    while (at < self->end && *at && strchr("0123456789.eE+-", *at))
        at++;
    if (at == digits_end && (too_large || (negative && magnitude > (uint64_t)INT64_MAX + 1)))
        return bad_json(self, "an integer that does not fit in 64 bits");
    self->at = at;
    return TDICT_OK;
}

static void scan_punctuation(scanner *self)
{
    char mark = *self->at++;
    if (mark == '{' || mark == '[') {
        self->cost += VALUE_COST + (mark == '{' ? OBJECT_COST : ARRAY_COST);
        self->depth++;
        self->deepest = TDI_MAX(self->deepest, self->depth);
    }
    self->depth -= mark == '}' || mark == ']';
    self->cost += mark == ',' || mark == ':' ? VALUE_COST : 0;
}

static tdict_status scan(scanner *self)
{
    if (self->end - self->at >= 3 && memcmp(self->at, BYTE_ORDER_MARK, 3) == 0)
        respell(self, 3, "", 0);
    while (self->at < self->end) {
        if (*self->at == '"')
            TDI_TRY(scan_string(self));
        else if (isdigit((unsigned char)*self->at))
            TDI_TRY(scan_number(self));
        else if (!*self->at || *self->at == '\'' || (unsigned char)*self->at >= 0xFE)
            return bad_json(self, "an unexpected character (the text must be UTF-8)");
        else
            scan_punctuation(self);
    }
    respell(self, 0, "", 0);
    return tdi_buffer_status(self->out);
}

tdict_status tdi_json_check_size(int64_t bytes)
{
    if (bytes > TDI_MAX_JSON_BYTES)
        return tdi_fail(TDICT_E_LIMIT, "%" PRId64 " bytes of JSON are over the limit of %d", bytes,
                        TDI_MAX_JSON_BYTES);
    return TDICT_OK;
}

static tdict_status make_safe(const char *text, size_t length, int64_t *budget, tdi_buffer *safe)
{
    scanner self = {text, text, text + length, text, safe, TEXT_COPIES * (int64_t)length, 0, 0};
    TDI_TRY(scan(&self));
    if (self.deepest >= MAX_NESTING)
        return tdi_fail(TDICT_E_FORMAT, "bad JSON: its nesting is too deep");
    if (self.cost > *budget)
        return tdi_too_much_structure();
    *budget -= self.cost;
    return TDICT_OK;
}

/* The rest of the budget is for what is made of it. */
tdict_status tdi_json_check_readable(const tdi_buffer *text)
{
    TDI_BUFFER(safe);
    TDI_TRY(tdi_buffer_status(text));
    TDI_TRY(tdi_json_check_size((int64_t)text->size));
    return make_safe(text->data, text->size, &(int64_t){TDI_STRUCTURE_BUDGET * 3L / 4}, &safe);
}

bool tdi_json_may_be_object(tdi_name text)
{
    size_t at = tdi_name_starts_with(text, tdi_name_of(BYTE_ORDER_MARK)) ? 3 : 0;
    while (at < text.length && text.text[at] && strchr(" \t\r\n", text.text[at]))
        at++;
    return at < text.length && text.text[at] == '{';
}

static tdict_status parse(const char *text, size_t length, int64_t *budget, tdi_json **out)
{
    TDI_BUFFER(safe);
    TDI_TRY(make_safe(text, length, budget, &safe));
    struct json_tokener *parser = json_tokener_new_ex(MAX_NESTING);
    if (!parser)
        return tdi_no_memory();
    json_tokener_set_flags(parser, JSON_TOKENER_STRICT);
    /* The final NUL tells the parser that a number at the very end is complete. */
    *out = json_tokener_parse_ex(parser, safe.data, (int)safe.size + 1);
    enum json_tokener_error error = json_tokener_get_error(parser);
    size_t stopped = json_tokener_get_parse_end(parser);
    json_tokener_free(parser);
    if (error == json_tokener_success)
        return TDICT_OK;
    return tdi_fail(TDICT_E_FORMAT, "bad JSON near byte %zu: %s", stopped,
                    error == json_tokener_continue ? "it ends early"
                                                   : json_tokener_error_desc(error));
}

tdict_status tdi_json_parse_within(const char *text, size_t length, int64_t *budget, tdi_json **out)
{
    TDI_TRY(tdi_json_check_size((int64_t)length));
    return parse(text, length, budget, out);
}

tdict_status tdi_json_parse(const char *text, size_t length, tdi_json **out)
{
    if (length >= INT_MAX)
        return tdi_fail(TDICT_E_LIMIT, "%zu bytes of JSON are too many", length);
    return parse(text, length, &(int64_t){INT64_MAX}, out);
}

void tdi_json_release_at(tdi_json **value)
{
    json_object_put(*value);
}

bool tdi_json_is_object(const tdi_json *value)
{
    return json_object_is_type(value, json_type_object);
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
