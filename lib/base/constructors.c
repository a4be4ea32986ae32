/* The headers' inline functions as symbols, for languages that call C without compiling it. */
#define TDICT_INLINE_ TDICT_API

#pragma GCC diagnostic ignored "-Wmissing-prototypes"
#include <tdict/index.h>
#include <tdict/types.h>
