#include "io/codec/json_scan.h"

#include "base/utf8.h"

#include <ctype.h>
#include <inttypes.h>

/* The bytes that json-c 0.16 allocates for each, and the copies made of the text. */
enum { OBJECT_COST = 800, ARRAY_COST = 400, VALUE_COST = 112, TEXT_COPIES = 4 };

#define BYTE_ORDER_MARK "\xEF\xBB\xBF"

typedef struct scanner {
    const char *start, *at, *end;
    const char *copied; /* up to where the text is in `out` */
    tdi_buffer *out, *delimiters;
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

static const char *skip_plain(const char *at, const char *end)
{
    while (at < end && *at >= ' ' && *at <= '~' && *at != '"' && *at != '\\')
        at++;
    return at;
}

static tdict_status scan_string(scanner *self)
{
    self->at++;
    while ((self->at = skip_plain(self->at, self->end)) < self->end && *self->at != '"') {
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

/* json-c takes "01.5", "-.5" and "1.", and would print them as they came, which is not JSON. */
static void respell_float(scanner *self, const char *digits_end, const char *end)
{
    while (*self->at == '0' && self->at + 1 < digits_end)
        respell(self, 1, "", 0);
    if (self->at == digits_end)
        respell(self, 0, "0", 1);
    self->at = digits_end + 1;
    if (*digits_end == '.' && (self->at == end || !isdigit((unsigned char)*self->at)))
        respell(self, 0, "0", 1);
}

static const char *skip_digits(const char *at, const char *end)
{
    while (at < end && isdigit((unsigned char)*at))
        at++;
    return at;
}

static const char *skip_fraction_and_exponent(const char *at, const char *end)
{
    if (at < end && *at == '.')
        at = skip_digits(at + 1, end);
    if (end - at < 2 || (*at != 'e' && *at != 'E'))
        return at;
    const char *exponent = at + 1 + (at[1] == '+' || at[1] == '-');
    const char *after = skip_digits(exponent, end);
    return after > exponent ? after : at;
}

static tdict_status check_integer(const scanner *self, const char *digits, const char *end)
{
    bool negative = digits > self->at, too_large = false;
    uint64_t magnitude = 0;
    for (const char *at = digits; at < end; at++)
        too_large |= __builtin_mul_overflow(magnitude, 10u, &magnitude) ||
                     __builtin_add_overflow(magnitude, (unsigned)(*at - '0'), &magnitude);
    if (too_large || (negative && magnitude > (uint64_t)INT64_MAX + 1))
        return bad_json(self, "an integer that does not fit in 64 bits");
    if (!negative && magnitude > tdi_json_largest_integer())
        return bad_json(self, "an integer of all 64 bits, which needs json-c 0.14 or newer");
    return *digits == '0' && magnitude ? bad_json(self, "a leading zero") : TDICT_OK;
}

static tdict_status scan_word(scanner *self)
{
    static const char *const words[] = {"true", "false", "null", "NaN", "Infinity", "-Infinity"};
    tdi_name rest = {self->at, (size_t)(self->end - self->at)};
    for (size_t i = 0; i < TDI_COUNT(words); i++)
        if (tdi_name_starts_with(rest, tdi_name_of(words[i]))) {
            self->at += strlen(words[i]);
            return TDICT_OK;
        }
    return bad_json(self, "an unexpected character (the text must be UTF-8)");
}

static tdict_status scan_number_or_word(scanner *self)
{
    const char *digits = self->at + (*self->at == '-');
    const char *digits_end = skip_digits(digits, self->end);
    const char *end = skip_fraction_and_exponent(digits_end, self->end);
    bool is_bare_fraction = digits > self->at && end > digits + 1 && *digits == '.';
    if (digits_end == digits && !is_bare_fraction)
        return scan_word(self);
    if (end == digits_end) {
        TDI_TRY(check_integer(self, digits, end));
    } else {
        self->at = digits;
        respell_float(self, digits_end, end);
    }
    self->at = end;
    return TDICT_OK;
}

static void scan_punctuation(scanner *self)
{
    char mark = *self->at;
    bool opens = mark == '{' || mark == '[', closes = mark == '}' || mark == ']';
    bool separates = mark == ',' || mark == ':';
    if (opens) {
        self->cost += VALUE_COST + (mark == '{' ? OBJECT_COST : ARRAY_COST);
        self->depth++;
        self->deepest = TDI_MAX(self->deepest, self->depth);
    }
    if (self->delimiters && self->depth == 1 && (opens || closes || separates)) {
        size_t place = self->out->size + (size_t)(self->at - self->copied);
        tdi_buffer_append(self->delimiters, &place, sizeof place);
    }
    self->depth -= closes;
    self->cost += separates ? VALUE_COST : 0;
    self->at++;
}

static tdict_status scan_token(scanner *self, char previous)
{
    if (previous && self->depth <= 0)
        return bad_json(self, "text after the value");
    switch (*self->at) {
    case '"':
        return scan_string(self);
    case '}':
    case ']':
        if (previous == ',')
            return bad_json(self, "a comma with nothing after it");
        /* fall through */
    case '{':
    case '[':
    case ',':
    case ':':
        scan_punctuation(self);
        return TDICT_OK;
    default:
        return scan_number_or_word(self);
    }
}

static tdict_status scan(scanner *self)
{
    if (self->end - self->at >= 3 && memcmp(self->at, BYTE_ORDER_MARK, 3) == 0)
        respell(self, 3, "", 0);
    for (char previous = '\0'; self->at < self->end;) {
        char first = *self->at;
        if (tdi_json_is_space(first)) {
            self->at++;
            continue;
        }
        TDI_TRY(scan_token(self, previous));
        previous = first;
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

tdict_status tdi_json_scan(const char *text, size_t length, int64_t *budget, tdi_buffer *safe,
                           tdi_buffer *delimiters)
{
    scanner self = {.start = text,
                    .at = text,
                    .end = text + length,
                    .copied = text,
                    .out = safe,
                    .delimiters = delimiters,
                    .cost = TEXT_COPIES * (int64_t)length};
    TDI_TRY(scan(&self));
    if (delimiters)
        TDI_TRY(tdi_buffer_status(delimiters));
    if (self.deepest >= TDI_JSON_MAX_NESTING)
        return tdi_fail(TDICT_E_FORMAT, "bad JSON: its nesting is too deep");
    if (self.cost > *budget)
        return tdi_too_much_structure();
    *budget -= self.cost;
    return TDICT_OK;
}

/* A quarter of the budget is left for the dict that a reader makes from the JSON. */
tdict_status tdi_json_check_readable(const tdi_buffer *text)
{
    TDI_BUFFER(safe);
    TDI_TRY(tdi_buffer_status(text));
    TDI_TRY(tdi_json_check_size((int64_t)text->size));
    return tdi_json_scan(text->data, text->size, &(int64_t){TDI_STRUCTURE_BUDGET * 3L / 4}, &safe,
                         NULL);
}

bool tdi_json_may_be_object(tdi_name text)
{
    size_t at = tdi_name_starts_with(text, tdi_name_of(BYTE_ORDER_MARK)) ? 3 : 0;
    while (at < text.length && tdi_json_is_space(text.text[at]))
        at++;
    return at < text.length && text.text[at] == '{';
}
