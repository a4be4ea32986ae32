#include "base/utf8.h"

#include <stdio.h>
#include <string.h>

size_t tdi_utf8_char(const char *text, size_t available)
{
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;
    if (bytes[0] < 0x80)
        return 1;
    size_t length = bytes[0] >= 0xF0 ? 4 : bytes[0] >= 0xE0 ? 3 : 2;
    if (bytes[0] < 0xC0 || bytes[0] > 0xF4 || length > available)
        return 0;
    uint32_t point = bytes[0] & (0x7Fu >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xC0) != 0x80)
            return 0;
        point = point << 6 | (bytes[i] & 0x3Fu);
    }
    bool surrogate = point >= 0xD800 && point <= 0xDFFF;
    return point < smallest[length] || point > 0x10FFFF || surrogate ? 0 : length;
}

bool tdi_utf8_valid(const char *text, size_t length)
{
    for (size_t at = 0, step; at < length; at += step) {
        step = (unsigned char)text[at] < 0x80 ? 1 : tdi_utf8_char(text + at, length - at);
        if (!step)
            return false;
    }
    return true;
}

size_t tdi_utf8_encode(uint32_t code_point, char out[4])
{
    static const uint32_t lead[] = {0, 0, 0xC0, 0xE0, 0xF0};
    size_t length = code_point < 0x80 ? 1 : code_point < 0x800 ? 2 : code_point < 0x10000 ? 3 : 4;
    for (size_t i = length - 1; i > 0; i--, code_point >>= 6)
        out[i] = (char)(0x80 | (code_point & 0x3F));
    out[0] = (char)(lead[length] | code_point);
    return length;
}

tdi_quoted tdi_quote(const char *name, size_t length)
{
    tdi_quoted quoted = {"'"};
    size_t used = 1, at = 0;
    while (at < length && used + sizeof "\\x00...'" < sizeof quoted.text) {
        unsigned char byte = (unsigned char)name[at];
        size_t step = tdi_utf8_char(name + at, length - at);
        bool c1_control = step == 2 && byte == 0xC2 && (unsigned char)name[at + 1] < 0xA0;
        if (!step || byte < 0x20 || byte == 0x7F || c1_control) {
            used += (size_t)snprintf(quoted.text + used, 5, "\\x%02x", byte);
            at++;
        } else {
            memcpy(quoted.text + used, name + at, step);
            used += step;
            at += step;
        }
    }
    snprintf(quoted.text + used, sizeof quoted.text - used, "%s'", at < length ? "..." : "");
    return quoted;
}
