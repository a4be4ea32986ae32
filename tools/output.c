/* Errors, and printing text from files safely. */
#include "tool.h"

#include <ctype.h>
#include <stdarg.h>
#include <time.h>

int failure_status = EXIT_FAILURE;

__attribute__((format(printf, 1, 0))) static void complain(const char *format, va_list args)
{
    char message[8192];
    vsnprintf(message, sizeof message, format, args);
    fflush(stdout);
    fprintf(stderr, "tdict: ");
    print_escaped(stderr, message, strlen(message), AS_TEXT);
    fprintf(stderr, "\n");
}

void warn(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    complain(format, args);
    va_end(args);
}

void quit(int status, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    complain(format, args);
    va_end(args);
    _Exit(status);
}

void *reallocate(void *memory, size_t count, size_t size)
{
    memory = reallocarray(memory, count + 1, size);
    if (!memory)
        quit(failure_status, "out of memory");
    return memory;
}

char *copy_text(const char *text)
{
    return memcpy(reallocate(NULL, strlen(text), 1), text, strlen(text) + 1);
}

double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

FILE *begin_text(text_stream *self)
{
    self->out = open_memstream(&self->text, &self->length);
    if (!self->out)
        quit(failure_status, "out of memory");
    return self->out;
}

char *end_text(text_stream *self)
{
    if (fclose(self->out))
        quit(failure_status, "out of memory");
    return self->text;
}

bool continues_character(char byte)
{
    return (byte & 0xC0) == 0x80;
}

int columns_of(const char *text)
{
    int columns = 0;
    for (; *text; text++)
        columns += !continues_character(*text);
    return columns;
}

/* The bytes in the character at `text`, and its value; 0 if it is not UTF-8. */
static size_t decode(const unsigned char *text, size_t available, uint32_t *point)
{
    size_t length = text[0] < 0x80   ? 1
                    : text[0] < 0xC2 ? 0
                    : text[0] < 0xE0 ? 2
                    : text[0] < 0xF0 ? 3
                                     : 4;
    *point = length > 1 ? text[0] & (0x7Fu >> length) : text[0];
    for (size_t i = 1; i < length; i++) {
        if (i == available || (text[i] & 0xC0) != 0x80)
            return 0;
        *point = *point << 6 | (text[i] & 0x3F);
    }
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    bool is_surrogate = *point >= 0xD800 && *point <= 0xDFFF;
    return text[0] > 0xF4 || *point < least[length] || *point > 0x10FFFF || is_surrogate ? 0
                                                                                         : length;
}

/* Line separators and bidirectional controls count too. */
static bool is_control(uint32_t point)
{
    return point < ' ' || (point >= 0x7F && point <= 0x9F) ||
           (point >= 0x2028 && point <= 0x202E) || (point >= 0x2066 && point <= 0x2069);
}

void print_escaped(FILE *out, const char *text, size_t length, escaping how)
{
    const char *special = how == AS_KEY_PART ? "\\/" : how == AS_JSON_STRING ? "\\\"" : "";
    bool json = how == AS_JSON || how == AS_JSON_STRING;
    for (size_t at = 0, size; at < length; at += size) {
        uint32_t point;
        size = decode((const unsigned char *)text + at, length - at, &point);
        if (size && !is_control(point)) {
            fprintf(out, "%s%.*s", strchr(special, text[at]) ? "\\" : "", (int)size, text + at);
            continue;
        }
        if (json)
            fprintf(out, "\\u%04x", size ? point : 0xFFFD);
        size += !size;
        for (size_t i = 0; !json && i < size; i++)
            fprintf(out, "\\x%02x", (unsigned char)text[at + i]);
    }
}

void print_json_string(FILE *out, const char *text, size_t length)
{
    fputc('"', out);
    print_escaped(out, text, length, AS_JSON_STRING);
    fputc('"', out);
}

/* The length of the string, word or other character at `json`. */
static size_t token_length(const char *json)
{
    size_t length = 1;
    if (*json != '"') {
        length = strspn(json, "-INafinty");
        return length ? length : 1;
    }
    while (json[length] && json[length] != '"')
        length += json[length] == '\\' && json[length + 1] ? 2 : 1;
    return length + (json[length] != '\0');
}

void print_strict_json(FILE *out, const char *json)
{
    for (size_t length; *json; json += length) {
        char first = json[*json == '-'];
        length = token_length(json);
        if (first == 'I' || first == 'N')
            fprintf(out, "\"%.*s\"", (int)length, json);
        else if (!isspace((unsigned char)*json))
            print_escaped(out, json, length, AS_JSON);
    }
}

char *format_key(tdict_key key)
{
    text_stream text;
    FILE *out = begin_text(&text);
    for (size_t i = 0; i < key.count; i++) {
        fputs(i ? "/" : "", out);
        print_escaped(out, key.parts[i], key.lengths[i], AS_KEY_PART);
    }
    return end_text(&text);
}

tdict_key parse_key(char *text)
{
    const char **parts = reallocate(NULL, strlen(text), sizeof *parts);
    size_t *lengths = reallocate(NULL, strlen(text), sizeof *lengths), count = 0;
    parts[0] = text;
    for (char *from = text, *to = text;; from++) {
        if (!*from || *from == '/') {
            lengths[count] = (size_t)(to - parts[count]);
            if (!*from)
                return (tdict_key){count + 1, parts, lengths};
            parts[++count] = to;
        } else if (from[0] == '\\' && from[1] == 'x' && isxdigit((unsigned char)from[2]) &&
                   isxdigit((unsigned char)from[3])) {
            *to++ = (char)strtol((char[]){from[2], from[3], '\0'}, NULL, 16);
            from += 3;
        } else {
            from += from[0] == '\\' && from[1];
            *to++ = *from;
        }
    }
}

int print_shape(FILE *out, int rank, const int64_t *dims)
{
    int columns = fprintf(out, "[");
    for (int d = 0; d < rank; d++)
        columns += fprintf(out, "%s%" PRId64, d ? ", " : "", dims[d]);
    return columns + fprintf(out, "]");
}

size_text as_size(int64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
    double value = (double)bytes;
    size_t unit = 0;
    for (; value >= 1024 && unit + 1 < COUNT(units); unit++)
        value /= 1024;
    size_text shown;
    snprintf(shown.text, sizeof shown.text, "%.*f %s", unit > 0, value, units[unit]);
    return shown;
}
