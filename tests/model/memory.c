/* Memory that lasts for one round, so that the model needs no ownership rules. */
#include "model.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct block {
    struct block *next;
    max_align_t room[];
} block;

static block *blocks;

void *allocate(int64_t count, size_t size)
{
    block *fresh = calloc(1, sizeof *fresh + (size_t)count * size);
    if (!fresh)
        abort();
    fresh->next = blocks;
    blocks = fresh;
    return fresh->room;
}

char *format(const char *pattern, ...)
{
    va_list arguments;
    va_start(arguments, pattern);
    int size = vsnprintf(NULL, 0, pattern, arguments) + 1;
    va_end(arguments);
    char *text = NEW(char, size);
    va_start(arguments, pattern);
    vsnprintf(text, (size_t)size, pattern, arguments);
    va_end(arguments);
    return text;
}

void forget_everything(void)
{
    while (blocks) {
        block *next = blocks->next;
        free(blocks);
        blocks = next;
    }
}
