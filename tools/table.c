/* Columns that are as wide as their contents. */
#include "tool.h"

#include <stdarg.h>

enum { MOST_COLUMNS = 24, GAP = 2 };

void add_cell(table *self, cell_type type, const char *format, ...)
{
    char text[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    text_stream escaped;
    print_escaped(begin_text(&escaped), text, strlen(text), AS_TEXT);
    self->cells = reallocate(self->cells, self->count, sizeof *self->cells);
    self->cells[self->count++] = (cell){.text = end_text(&escaped), .type = type};
}

void end_row(table *self)
{
    self->cells[self->count - 1].ends_row = true;
}

/* Leave out columns of one type from the right, by making their widths 0. */
static void make_room(const table *self, cell_type type, int *widths, int room)
{
    int count = 0, total = -GAP;
    do
        total += widths[count] ? widths[count] + GAP : 0;
    while (!self->cells[count++].ends_row);
    while (count-- && total > room) {
        if (self->cells[count].type == type) {
            total -= widths[count] + GAP;
            widths[count] = 0;
        }
    }
}

void finish_table(FILE *out, table *self, int width)
{
    if (!self->count)
        return;
    int widths[MOST_COLUMNS] = {0};
    for (size_t i = 0, column = 0; i < self->count; i++) {
        widths[column] = MAX(widths[column], columns_of(self->cells[i].text));
        column = self->cells[i].ends_row ? 0 : column + 1;
    }
    make_room(self, MINOR_NUMBER, widths, width);
    make_room(self, NUMBER, widths, width);
    int blanks = 0; /* printed only if something follows them */
    for (size_t i = 0, column = 0; i < self->count; i++) {
        const cell *it = &self->cells[i];
        if (widths[column]) {
            int padding = widths[column] - columns_of(it->text);
            fprintf(out, "%*s%s", blanks + (it->type == TEXT ? 0 : padding), "", it->text);
            blanks = GAP + (it->type == TEXT ? padding : 0);
        }
        column++;
        if (it->ends_row) {
            fputc('\n', out);
            column = blanks = 0;
        }
        free(it->text);
    }
    free(self->cells);
    *self = (table){0};
}
