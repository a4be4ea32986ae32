/* A file's metadata: a JSON object of strings, as safetensors has it. */
#ifndef TDI_IO_METADATA_H
#define TDI_IO_METADATA_H

#include "io/codec/json.h"
#include "io/entry_list.h"

#include <tdict/file.h>

/* Where in a safetensors file's metadata a manifest is: tensordict reads only the first. */
extern const char *const tdi_manifest_keys[2];

/* Whether a member is the user's, and not a manifest. */
tdict_status tdi_metadatum_check(tdi_name key, const tdi_json *value, bool *is_own);

/* Check the text of an object, and append it as compact JSON. An empty one appends nothing. */
tdict_status tdi_metadata_parse(tdi_name text, tdi_buffer *out);

/* Check the metadata of a dict that was just opened. If it has any, `out`, which may be NULL, gets
 * a copy. */
tdict_status tdi_metadata_copy(const tdict *td, char **out);

/* Choose the metadata to save: that of the options, or else the dict's own. It is stored in both
 * `all` and `opts`. */
tdict_status tdi_metadata_choose(tdi_entry_list *all, tdict_save_opts *opts);

#endif
