/* Checking and encoding UTF-8, and quoting names for messages. */
#ifndef TDI_BASE_UTF8_H
#define TDI_BASE_UTF8_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Bytes in the character at `text`; 0 if it is not well-formed UTF-8. */
size_t tdi_utf8_char(const char *text, size_t available);
bool tdi_utf8_valid(const char *text, size_t length);
size_t tdi_utf8_encode(uint32_t code_point, char out[4]);

/* A name made safe for a message or a terminal: in quotes, escaped, and cut short if long. */
typedef struct tdi_quoted {
    char text[128];
} tdi_quoted;

tdi_quoted tdi_quote(const char *name, size_t length);
#define TDI_QUOTE(name, length) (tdi_quote(name, length).text)

#endif
