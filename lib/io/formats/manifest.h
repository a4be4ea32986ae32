/* Dicts in formats that hold only named arrays. A leaf's name is its key's parts joined by dots,
 * and a manifest in JSON has what that leaves out. docs/reference/other-formats.md is the
 * specification. */
#ifndef TDI_IO_FORMATS_MANIFEST_H
#define TDI_IO_FORMATS_MANIFEST_H

#include "io/entry_list.h"
#include "io/reader.h"

typedef struct tdi_manifest {
    tdi_buffer names; /* each leaf's `offset` leads to its length here, and then its name */
    tdi_buffer json;  /* empty if the names say it all */
    bool extended;    /* beyond what tensordict's own manifests can say */
} tdi_manifest;

#define TDI_MANIFEST(name) TDI_CLEANUP(tdi_manifest_free) tdi_manifest name = {0}

/* `is_usable` says whether the format can take a name as it is. `only_name`, if not NULL, is that
 * of a lone leaf, whatever its key.
 * With a `suffix`, no name may be another with that added. */
tdict_status tdi_manifest_make(const tdi_entry_list *all, bool (*is_usable)(tdi_name name),
                               const char *only_name, const char *suffix, tdi_manifest *out);
tdi_name tdi_manifest_name(const tdi_manifest *self, const tdi_item *leaf);
void tdi_manifest_free(tdi_manifest *self);

/* Replace `*td`, which has a leaf for each name, by the dict that the manifest describes. */
tdict_status tdi_manifest_apply(tdi_reader *reader, tdi_name json, tdict **td);

/* The same for an empty `*td`: `fetch` adds each array that the options want, and no other. */
typedef tdict_status tdi_fetch_fn(void *context, tdi_name name, tdict *td, tdi_name key);
tdict_status tdi_manifest_fetch(tdi_reader *reader, tdi_name json, tdi_fetch_fn *fetch,
                                void *context, tdict **td);

#endif
