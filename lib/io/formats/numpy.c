/* NumPy's .npy, which is one array, and .npz, a zip archive of those. */
#include "base/utf8.h"
#include "io/codec/zip.h"
#include "io/formats/formats.h"
#include "io/formats/manifest.h"
#include "io/formats/npy_array.h"

#define SUFFIX ".npy"

/* An archive's manifest is its comment, which NumPy does not list; or a member, if it is long. */
#define COMMENT_TAG "#tdict "
#define MANIFEST_MEMBER "__tdict__.json"

static tdict_status check_fits_manifest(const tdi_npy_header *header)
{
    if (!header->is_pickle && header->array->kind > TDI_NPY_NUMBER)
        return tdi_damaged("a manifest goes only with arrays of numbers");
    return TDICT_OK;
}

tdict_status tdi_npy_read(tdi_reader *reader, tdict **out)
{
    TDI_NPY_HEADER(header);
    tdi_name bytes = {reader->file->base, (size_t)reader->file->size};
    tdi_stored stored = tdi_plainly_stored(reader->file, 0, reader->file->size);
    TDI_TRY(tdi_npy_header_read(&stored, &header));
    /* The first leaf of such a file may be the bytes of a .npy file. */
    if (stored.tail && tdi_is_consolidated(bytes))
        return tdi_damaged("it ends as a consolidated file does");
    TDI_TRY(tdict_new(TDICT_NO_DIMS, out));
    if (header.comment.length)
        TDI_TRY(check_fits_manifest(&header));
    TDI_AUTO_DICT tdict *wanted = NULL;
    const tdict *fields;
    TDI_TRY(tdi_wanted_keys(reader, &wanted));
    tdi_is_wanted(wanted, tdi_name_of(TDICT_NPY_KEY), &fields);
    TDI_TRY(tdi_npy_array_add(reader, &stored, &header, *out, tdi_name_of(TDICT_NPY_KEY), fields));
    return header.comment.length ? tdi_manifest_apply(reader, header.comment, out) : TDICT_OK;
}

/* Whatever else is in it, such as a meta.json, an archive with arrays and no leaves is NumPy's. */
bool tdi_is_npz(const tdi_zip *zip)
{
    bool has_arrays = false;
    for (const tdi_zip_member *it = zip->members; it != zip->members + zip->count; it++) {
        if (tdi_name_ends_with(it->name, ".memmap"))
            return false;
        has_arrays |= tdi_name_ends_with(it->name, SUFFIX);
    }
    return has_arrays;
}

/* A member is read only if it is wanted, so that nothing about it stands in the way of others. */
typedef struct archive {
    tdi_reader *reader;
    const tdi_zip *zip;
    const tdict *wanted;
    bool has_manifest;
    bool *was_read; /* for each member */
} archive;

static tdict_status read_array(const archive *self, const tdi_zip_member *member, tdict *td,
                               tdi_name key, const tdict *fields)
{
    TDI_NPY_HEADER(header);
    tdi_stored stored;
    if (self->was_read[member - self->zip->members])
        return tdi_damaged("the array has two keys");
    self->was_read[member - self->zip->members] = true;
    TDI_TRY(tdi_zip_locate(self->zip, member, &stored));
    TDI_TRY(tdi_npy_header_read(&stored, &header));
    if (self->has_manifest)
        TDI_TRY(check_fits_manifest(&header));
    return tdi_npy_array_add(self->reader, &stored, &header, td, key, fields);
}

static tdict_status in_member(tdict_status status, const tdi_zip_member *member)
{
    return status ? tdi_in_file(status, TDI_QUOTE(member->name.text, member->name.length)) : status;
}

static tdict_status fetch_array(void *context, tdi_name name, tdict *td, tdi_name key)
{
    const archive *self = context;
    TDI_BUFFER(whole);
    tdi_buffer_append(&whole, name.text, name.length);
    tdi_buffer_printf(&whole, SUFFIX);
    TDI_TRY(tdi_buffer_status(&whole));
    const tdi_zip_member *member = tdi_zip_find(self->zip, (tdi_name){whole.data, whole.size});
    if (!member)
        return tdi_damaged("the array %s is not in the file", TDI_QUOTE(name.text, name.length));
    return in_member(read_array(self, member, td, key, NULL), member);
}

/* One that no manifest has asked for. */
static tdict_status read_member(const archive *self, const tdi_zip_member *member, tdict *td)
{
    tdi_name key = member->name;
    const tdict *fields = NULL;
    if (tdi_name_ends_with(key, "/") || tdi_name_is(key, MANIFEST_MEMBER))
        return TDICT_OK;
    if (tdi_name_ends_with(key, SUFFIX))
        key.length -= strlen(SUFFIX);
    if (self->has_manifest ? self->reader->opts.key_count > 0
                           : !tdi_npy_array_is_wanted(self->wanted, key, &fields)) {
        tdi_stored stored;
        return tdi_zip_locate(self->zip, member, &stored)
                   ? TDICT_OK
                   : tdi_stored_verify(self->reader, &stored);
    }
    TDI_TRY(read_array(self, member, td, key, fields));
    if (self->has_manifest && td->table->used)
        return tdi_damaged("the manifest has no key for the array");
    return TDICT_OK;
}

static tdict_status read_manifest(const tdi_zip *zip, tdi_buffer *out)
{
    const tdi_zip_member *member = tdi_zip_find(zip, tdi_name_of(MANIFEST_MEMBER));
    size_t tag = strlen(COMMENT_TAG);
    if (member)
        return tdi_in_file(tdi_zip_read_text(zip, member, out), MANIFEST_MEMBER);
    if (tdi_name_starts_with(zip->comment, tdi_name_of(COMMENT_TAG)))
        tdi_buffer_append(out, zip->comment.text + tag, zip->comment.length - tag);
    return tdi_buffer_status(out);
}

tdict_status tdi_npz_read(tdi_reader *reader, const tdi_zip *zip, tdict **out)
{
    TDI_BUFFER(manifest);
    TDI_AUTO_DICT tdict *flat = NULL;
    TDI_AUTO_FREE bool *was_read = calloc(zip->count + 1, sizeof *was_read);
    if (!was_read)
        return tdi_no_memory();
    TDI_TRY(read_manifest(zip, &manifest));
    TDI_AUTO_DICT tdict *wanted = NULL;
    TDI_TRY(tdi_wanted_keys(reader, &wanted));
    archive self = {reader, zip, wanted, manifest.data != NULL, was_read};
    if (self.has_manifest) {
        TDI_TRY(tdict_new(TDICT_NO_DIMS, out));
        TDI_TRY(tdi_manifest_fetch(reader, (tdi_name){manifest.data, manifest.size}, fetch_array,
                                   &self, out));
    }
    TDI_TRY(tdict_new(TDICT_NO_DIMS, &flat));
    for (size_t i = 0; i < zip->count; i++)
        if (!was_read[i])
            TDI_TRY(in_member(read_member(&self, &zip->members[i], flat), &zip->members[i]));
    if (!self.has_manifest)
        *out = TDI_TAKE(flat);
    return TDICT_OK;
}

static bool is_npy_key(tdi_name name)
{
    return tdi_name_is(name, TDICT_NPY_KEY);
}

tdict_status tdi_npy_write(const tdi_entry_list *all, tdi_file_sink *file)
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
    TDI_TRY(tdi_file_sink_reserve(file, (int64_t)header.size + only->bytes));
    TDI_TRY(tdi_put_buffer(&file->sink, &header));
    return tdi_put_item(&file->sink, only);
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
    TDI_TRY(tdi_put_buffer(&zip->sink, &header));
    TDI_TRY(tdi_put_item(&zip->sink, leaf));
    return tdi_zip_end_member(zip);
}

tdict_status tdi_npz_write(const tdi_entry_list *all, tdi_file_sink *file)
{
    TDI_MANIFEST(manifest);
    TDI_ZIP_WRITER(zip);
    TDI_BUFFER(comment);
    /* Asked for "a.npy", NumPy would give the array "a". */
    TDI_TRY(tdi_manifest_make(all, is_member_name, NULL, SUFFIX, &manifest));
    TDI_TRY(tdi_zip_begin(&zip, file, file->sink.progress->opts->flags & TDICT_DEFLATE));
    TDI_EACH_LEAF(leaf, all)
    TDI_TRY(write_member(&zip, tdi_manifest_name(&manifest, leaf), leaf));
    if (manifest.json.size + strlen(COMMENT_TAG) > TDI_ZIP_MAX_TEXT) {
        TDI_TRY(
            tdi_zip_begin_member(&zip, tdi_name_of(MANIFEST_MEMBER), (int64_t)manifest.json.size));
        TDI_TRY(tdi_put_buffer(&zip.sink, &manifest.json));
        TDI_TRY(tdi_zip_end_member(&zip));
    } else if (manifest.json.size) {
        tdi_buffer_printf(&comment, COMMENT_TAG "%s", manifest.json.data);
    }
    TDI_TRY(tdi_buffer_status(&comment));
    return tdi_zip_finish(&zip, (tdi_name){comment.data, comment.size});
}
