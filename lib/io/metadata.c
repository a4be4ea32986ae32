#include "io/metadata.h"

#include "base/utf8.h"
#include "dict/core/attributes.h"
#include "io/reader.h"

const char *const tdi_manifest_keys[2] = {"tensordict", "tdict"};

tdict_status tdi_metadatum_check(tdi_name key, const tdi_json *value, bool *is_own)
{
    if (!tdi_json_word(value))
        return tdi_damaged("the metadata %s is not a string", TDI_QUOTE(key.text, key.length));
    *is_own = !tdi_name_is(key, tdi_manifest_keys[0]) && !tdi_name_is(key, tdi_manifest_keys[1]);
    return TDICT_OK;
}

static tdict_status check_is_own(void *unused, tdi_name key, tdi_json *value)
{
    (void)unused;
    bool is_own;
    TDI_TRY(tdi_metadatum_check(key, value, &is_own));
    return is_own ? TDICT_OK
                  : tdi_damaged("the metadata key '%s' is for the dict's structure", key.text);
}

tdict_status tdi_metadata_parse(tdi_name text, tdi_buffer *out)
{
    TDI_AUTO_JSON tdi_json *metadata = NULL;
    TDI_TRY(
        tdi_json_parse_within(text.text, text.length, &(int64_t){TDI_STRUCTURE_BUDGET}, &metadata));
    if (!tdi_json_is_object(metadata))
        return tdi_damaged("the metadata is not a JSON object");
    TDI_TRY(tdi_json_each_member(metadata, check_is_own, NULL));
    if (tdi_json_member_count(metadata))
        tdi_json_print(metadata, out);
    return tdi_buffer_status(out);
}

/* Most readers take the text as it comes, so it is checked on its way out, here and in a save. */
tdict_status tdi_metadata_copy(const tdict *td, char **out)
{
    const char *own = tdict_metadata(td);
    TDI_BUFFER(text);
    TDI_TRY(own ? tdi_metadata_parse(tdi_name_of(own), &text) : TDICT_OK);
    return text.size && out ? tdi_buffer_take(&text, out) : TDICT_OK;
}

tdict_status tdi_metadata_choose(tdi_entry_list *all, tdict_save_opts *opts)
{
    const char *text = opts->metadata ? opts->metadata : tdict_metadata(all->root->td);
    tdict_status status = text ? tdi_metadata_parse(tdi_name_of(text), &all->metadata) : TDICT_OK;
    TDI_TRY(status == TDICT_E_FORMAT && opts->metadata ? TDICT_E_ARG : status);
    opts->metadata = all->metadata.size ? all->metadata.data : NULL;
    return TDICT_OK;
}

tdict_status tdict_set_metadata(tdict *td, const char *json)
{
    TDI_REQUIRE(td);
    TDI_BUFFER(compact);
    tdict_status status = json ? tdi_metadata_parse(tdi_name_of(json), &compact) : TDICT_OK;
    TDI_TRY(status == TDICT_E_FORMAT ? TDICT_E_ARG : status);
    TDI_TRY(tdi_own_attributes(td));
    return tdi_attach_metadata(td, (tdi_name){compact.data, compact.size});
}
