/* All that a dict holds, as text and checksums to compare. */
#ifndef TESTS_SUPPORT_CONTENTS_H
#define TESTS_SUPPORT_CONTENTS_H

#include "system.h"

#include <stdio.h>

/* Batch sizes, dim names, keys in order, dtypes, shapes and values, at every depth. */
void print_contents(const tdict *td, FILE *out);
void assert_same_contents(const tdict *td, const tdict *expected);
void assert_same_entries(const tdict *td, const tdict *expected); /* in any order */

size_t array_bytes(const tdict_array *array);
uint32_t array_crc32(const tdict_array *row_major);
uint32_t leaf_crc32(const tdict *td, tdict_key key);

#endif
