/* pytorch/tensordict's memmap directory: a meta.json and a directory for each dict, and a file of
 * bare elements for each leaf. docs/reference/other-formats.md has the details. */
#ifndef TDI_IO_FORMATS_MEMMAP_DIR_H
#define TDI_IO_FORMATS_MEMMAP_DIR_H

#include "io/codec/json.h"

#include <limits.h>

#define TDI_META_FILE "meta.json"
#define TDI_LEAF_SUFFIX ".memmap"
#define TDI_SHAPES_SUFFIX ".shape.memmap" /* of the table of a ragged leaf */
#define TDI_PICKLE_FILE "other.pickle"
#define TDI_WRAPPED "_tensordict"          /* where a tensorclass has its dict */
#define TDI_SOURCE "_source"               /* and a sub-dict its parent */
#define TDI_METADATA_KEY "_tdict_metadata" /* a string, which tensordict passes over */
#define TDI_SHAPE_KEY "_tdict_shape"       /* of values that have more dims than their dict */
#define TDI_DTYPE_PREFIX "torch."

#define TDI_CLASS_DENSE "<class 'tensordict._td.TensorDict'>"
#define TDI_CLASS_STACK "<class 'tensordict._lazy.LazyStackedTensorDict'>"
#define TDI_CLASS_SUB_DICT "<class 'tensordict._td._SubTensorDict'>"
#define TDI_CLASS_ONE_VALUE "<class 'tensordict.tensorclass.NonTensorData'>"
#define TDI_CLASS_METADATA "<class 'tensordict.tensorclass.MetaData'>"
#define TDI_CLASS_VALUES "<class 'tensordict.tensorclass.NonTensorStack'>"

typedef struct tdi_file_name {
    char text[NAME_MAX + 1];
} tdi_file_name;

/* A key's file name as tensordict escapes it from 0.14 on; false if that is too long. */
bool tdi_escaped_name(tdi_name key, const char *suffix, tdi_file_name *out);

/* Parse a meta.json, which must name a class. */
tdict_status tdi_parse_meta(const tdi_buffer *text, int64_t *budget, tdi_json **out);

/* Whether a file or directory beside that meta.json is a part of what it describes. */
bool tdi_meta_describes(const tdi_json *meta, const char *name, bool is_directory);

#endif
