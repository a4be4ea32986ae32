/* NumPy's .npy, which is one array, and .npz, a zip archive of those. */
#include "base/utf8.h"
#include "io/formats.h"
#include "io/manifest.h"
#include "io/npy_header.h"
#include "io/zip.h"

#define SUFFIX ".npy"
#define NPY_HEADER(name) TDI_CLEANUP(tdi_npy_header_free) tdi_npy_header name = {0}

/* An archive's manifest is its comment, which NumPy does not list; or a member, if it is long. */
#define COMMENT_TAG "#tdict "
#define MANIFEST_MEMBER "__tdict__.json"

static tdict_status read_array(tdi_reader *reader, tdi_stored *stored, tdict *td, tdi_name key,
                               tdi_npy_header *header)
{
    tdict_status status = tdi_npy_header_read(stored, header);
    /* An array of strings, say, is no obstacle to asking for the others. */
    if ((status == TDICT_E_UNSUPPORTED || header->is_pickle) && !tdi_reader_wants(reader, key))
        return TDICT_OK;
    TDI_TRY(status);
    if (!header->is_pickle)
        return tdi_add_stored(reader, td, key, stored, &header->leaf);
    TDI_AUTO_FREE char *name = strndup(key.text, key.length);
    return name ? tdi_reader_meet_pickle(reader, name) : tdi_no_memory();
}

tdict_status tdi_npy_read(tdi_reader *reader, tdict **out)
{
    NPY_HEADER(header);
    tdi_stored stored = tdi_plainly_stored(reader->file, 0, reader->file->size);
    TDI_TRY(tdict_new(TDICT_NO_DIMS, out));
    TDI_TRY(read_array(reader, &stored, *out, tdi_name_of(TDICT_NPY_KEY), &header));
    if (!header.comment.size)
        return TDICT_OK;
    return tdi_manifest_apply(reader, (tdi_name){header.comment.data, header.comment.size}, out);
}

static tdict_status read_member(tdi_reader *reader, const tdi_zip *zip,
                                const tdi_zip_member *member, tdict *td)
{
    tdi_name key = member->name;
    if (tdi_name_ends_with(key, "/") || tdi_name_is(key, MANIFEST_MEMBER))
        return TDICT_OK;
    if (tdi_name_ends_with(key, SUFFIX))
        key.length -= strlen(SUFFIX);
    else if (!tdi_reader_wants(reader, key))
        return TDICT_OK;
    NPY_HEADER(header);
    tdi_stored stored;
    TDI_TRY(tdi_zip_locate(zip, member, &stored));
    return read_array(reader, &stored, td, key, &header);
}

tdict_status tdi_npz_read(tdi_reader *reader, const tdi_zip *zip, tdict **out)
{
    TDI_TRY(tdict_new(TDICT_NO_DIMS, out));
    for (const tdi_zip_member *it = zip->members; it != zip->members + zip->count; it++) {
        tdict_status status = read_member(reader, zip, it, *out);
        if (status)
            return tdi_in_file(status, TDI_QUOTE(it->name.text, it->name.length));
    }
    const tdi_zip_member *member = tdi_zip_find(zip, tdi_name_of(MANIFEST_MEMBER));
    TDI_BUFFER(manifest);
    size_t tag = strlen(COMMENT_TAG);
    if (member)
        TDI_TRY(tdi_in_file(tdi_zip_read_text(zip, member, &manifest), MANIFEST_MEMBER));
    else if (tdi_name_starts_with(zip->comment, tdi_name_of(COMMENT_TAG)))
        tdi_buffer_append(&manifest, zip->comment.text + tag, zip->comment.length - tag);
    else
        return TDICT_OK;
    TDI_TRY(tdi_buffer_status(&manifest));
    return tdi_manifest_apply(reader, (tdi_name){manifest.data, manifest.size}, out);
}

static bool is_npy_key(tdi_name name)
{
    return tdi_name_is(name, TDICT_NPY_KEY);
}

tdict_status tdi_npy_write(const tdi_inventory *all, tdi_file_outlet *file)
{
    const tdi_item *only = NULL;
    size_t leaves = 0;
    TDI_EACH_LEAF(leaf, all)
    {
        only = leaf;
        leaves++;
    }
    if (leaves != 1)
        return tdi_fail(TDICT_E_UNSUPPORTED,
                        "a .npy file holds one leaf, not %zu; select one, or save a .npz file",
                        leaves);
    TDI_MANIFEST(manifest);
    TDI_BUFFER(header);
    TDI_TRY(tdi_manifest_make(all, is_npy_key, TDICT_NPY_KEY, NULL, &manifest));
    TDI_TRY(tdi_npy_header_print(only, &manifest.json, &header));
    TDI_TRY(tdi_file_outlet_reserve(file, (int64_t)header.size + only->bytes));
    TDI_TRY(tdi_put_buffer(&file->outlet, &header));
    return tdi_put_item(&file->outlet, only);
}

/* Unzipping the archive must not write outside its folder. */
static bool is_member_name(tdi_name name)
{
    for (size_t i = 0; i < name.length; i++)
        if ((unsigned char)name.text[i] < ' ' || name.text[i] == '\\')
            return false;
    return !tdi_name_starts_with(name, tdi_name_of("/")) &&
           !memmem(name.text, name.length, "../", 3);
}

static tdict_status write_member(tdi_zip_writer *zip, tdi_name key, const tdi_item *leaf)
{
    TDI_BUFFER(name);
    TDI_BUFFER(header);
    tdi_buffer_printf(&name, "%.*s" SUFFIX, (int)key.length, key.text);
    TDI_TRY(tdi_buffer_status(&name));
    TDI_TRY(tdi_npy_header_print(leaf, NULL, &header));
    TDI_TRY(tdi_zip_begin_member(zip, (tdi_name){name.data, name.size},
                                 (int64_t)header.size + leaf->bytes));
    TDI_TRY(tdi_put_buffer(&zip->outlet, &header));
    TDI_TRY(tdi_put_item(&zip->outlet, leaf));
    return tdi_zip_end_member(zip);
}

tdict_status tdi_npz_write(const tdi_inventory *all, tdi_file_outlet *file)
{
    TDI_MANIFEST(manifest);
    TDI_ZIP_WRITER(zip);
    TDI_BUFFER(comment);
    /* Asked for "a.npy", NumPy would give the array "a". */
    TDI_TRY(tdi_manifest_make(all, is_member_name, NULL, SUFFIX, &manifest));
    TDI_TRY(tdi_zip_begin(&zip, file, file->outlet.meter->opts->flags & TDICT_DEFLATE));
    TDI_EACH_LEAF(leaf, all)
    TDI_TRY(write_member(&zip, tdi_manifest_name(&manifest, leaf), leaf));
    if (manifest.json.size + strlen(COMMENT_TAG) > TDI_ZIP_MAX_TEXT) {
        TDI_TRY(
            tdi_zip_begin_member(&zip, tdi_name_of(MANIFEST_MEMBER), (int64_t)manifest.json.size));
        TDI_TRY(tdi_put_buffer(&zip.outlet, &manifest.json));
        TDI_TRY(tdi_zip_end_member(&zip));
    } else if (manifest.json.size) {
        tdi_buffer_printf(&comment, COMMENT_TAG "%s", manifest.json.data);
    }
    TDI_TRY(tdi_buffer_status(&comment));
    return tdi_zip_finish(&zip, (tdi_name){comment.data, comment.size});
}
