/* Writing a zip archive from start to end, with no seeking. */
#include "base/crc32.h"
#include "io/codec/zip.h"

enum {
    ZIP64_VERSION = 45,
    MADE_ON_UNIX = 3 << 8,
    HAS_DESCRIPTOR = 1 << 3, /* the checksum and sizes follow the data */
    UTF8_NAME = 1 << 11,
    DESCRIPTOR = 0x08074B50,
    FIRST_OF_1980 = 1 << 5 | 1, /* the same dict always gives the same bytes */
    PADDING_EXTRA = 0x6474,     /* tensordict's */
    LARGE_MEMBER = INT32_MAX    /* with room for deflate to grow it */
};

#define REGULAR_FILE (0100644u << 16)

typedef struct TDI_PACKED wide_fields {
    uint16_t id, bytes;
    uint64_t full_size, size, offset;
} wide_fields;

typedef struct TDI_PACKED local_wide_fields {
    uint16_t id, bytes;
    uint64_t full_size, size;
} local_wide_fields;

static tdict_status put_in_member(tdi_sink *sink, const char *data, int64_t size, int64_t row_bytes)
{
    (void)row_bytes;
    /* In steps, so that the write finds in the cache what the checksum has just read. */
    enum { STEP_BYTES = 512 << 10 };
    tdi_zip_writer *self = (tdi_zip_writer *)sink;
    for (int64_t step; size; data += step, size -= step) {
        step = TDI_MIN(size, STEP_BYTES);
        self->member.crc = tdi_crc32(self->member.crc, data, (size_t)step);
        TDI_TRY(self->deflater ? tdi_deflate(self->deflater, data, step, &self->file->sink)
                               : tdi_put(&self->file->sink, data, step));
    }
    return TDICT_OK;
}

tdict_status tdi_zip_begin(tdi_zip_writer *self, tdi_file_sink *file, bool deflates)
{
    self->sink = (tdi_sink){put_in_member, file->sink.progress};
    self->file = file;
    return deflates ? tdi_deflater_new(&self->deflater) : TDICT_OK;
}

static tdi_zip_common common_fields_of(const tdi_zip_member *member, bool wide, size_t extra_bytes)
{
    return (tdi_zip_common){.version_needed = wide ? ZIP64_VERSION : 20,
                            .flags = UTF8_NAME | HAS_DESCRIPTOR,
                            .method = member->method,
                            .date = FIRST_OF_1980,
                            .crc = member->crc,
                            .size = wide ? UINT32_MAX : (uint32_t)member->size,
                            .full_size = wide ? UINT32_MAX : (uint32_t)member->full_size,
                            .name_bytes = (uint16_t)member->name.length,
                            .extra_bytes = (uint16_t)extra_bytes};
}

static void print_local_header(const tdi_zip_member *member, tdi_buffer *out)
{
    bool wide = member->full_size >= LARGE_MEMBER;
    local_wide_fields sizes = {TDI_ZIP64_EXTRA, 2 * sizeof(uint64_t), member->full_size,
                               member->size};
    uint16_t padding[] = {PADDING_EXTRA, 0};
    size_t extra_bytes = (wide ? sizeof sizes : 0) + sizeof padding;
    if (!member->method)
        padding[1] = -(member->offset + sizeof(tdi_zip_local) + member->name.length + extra_bytes) %
                     TDI_ALIGNMENT;
    tdi_zip_local header = {TDI_ZIP_LOCAL,
                            common_fields_of(member, wide, extra_bytes + padding[1])};
    tdi_buffer_append(out, &header, sizeof header);
    tdi_buffer_append(out, member->name.text, member->name.length);
    tdi_buffer_append(out, &sizes, wide ? sizeof sizes : 0);
    tdi_buffer_append(out, padding, sizeof padding);
    tdi_buffer_extend(out, padding[1]);
}

tdict_status tdi_zip_begin_member(tdi_zip_writer *self, tdi_name name, int64_t size)
{
    if (name.length > TDI_ZIP_MAX_TEXT)
        return tdi_fail(TDICT_E_LIMIT, "a name of %zu bytes is too long for a zip archive",
                        name.length);
    tdi_buffer_truncate(&self->name, 0);
    tdi_buffer_append(&self->name, name.text, name.length);
    TDI_TRY(tdi_buffer_status(&self->name));
    self->member = (tdi_zip_member){.name = {self->name.data, name.length},
                                    .method = self->deflater ? TDI_ZIP_DEFLATED : 0,
                                    .size = self->deflater ? 0 : (uint64_t)size,
                                    .full_size = (uint64_t)size,
                                    .offset = (uint64_t)tdi_file_sink_size(self->file)};
    TDI_BUFFER(header);
    print_local_header(&self->member, &header);
    self->data_offset = (int64_t)(self->member.offset + header.size);
    return tdi_put_buffer(&self->file->sink, &header);
}

static tdict_status list_member(tdi_zip_writer *self)
{
    const tdi_zip_member *member = &self->member;
    bool wide = member->full_size >= LARGE_MEMBER || member->offset >= UINT32_MAX;
    wide_fields fields = {TDI_ZIP64_EXTRA, 3 * sizeof(uint64_t), member->full_size, member->size,
                          member->offset};
    tdi_zip_central header = {.signature = TDI_ZIP_CENTRAL,
                              .version_made_by = MADE_ON_UNIX | ZIP64_VERSION,
                              .common = common_fields_of(member, wide, wide ? sizeof fields : 0),
                              .external_attributes = REGULAR_FILE,
                              .offset = wide ? UINT32_MAX : (uint32_t)member->offset};
    tdi_buffer_append(&self->directory, &header, sizeof header);
    tdi_buffer_append(&self->directory, member->name.text, member->name.length);
    tdi_buffer_append(&self->directory, &fields, header.common.extra_bytes);
    self->count++;
    return tdi_buffer_status(&self->directory);
}

tdict_status tdi_zip_end_member(tdi_zip_writer *self)
{
    if (self->deflater)
        TDI_TRY(tdi_deflate(self->deflater, NULL, 0, &self->file->sink));
    self->member.size = (uint64_t)(tdi_file_sink_size(self->file) - self->data_offset);
    const tdi_zip_member *member = &self->member;
    uint32_t narrow[] = {DESCRIPTOR, member->crc, (uint32_t)member->size,
                         (uint32_t)member->full_size};
    uint64_t wide[] = {(uint64_t)member->crc << 32 | DESCRIPTOR, member->size, member->full_size};
    TDI_TRY(member->full_size >= LARGE_MEMBER ? tdi_put(&self->file->sink, wide, sizeof wide)
                                              : tdi_put(&self->file->sink, narrow, sizeof narrow));
    return list_member(self);
}

tdict_status tdi_zip_finish(tdi_zip_writer *self, tdi_name comment)
{
    tdi_buffer *tail = &self->directory;
    uint64_t offset = (uint64_t)tdi_file_sink_size(self->file), bytes = tail->size;
    if (self->count >= UINT16_MAX || offset + bytes >= UINT32_MAX) {
        tdi_zip64_end end = {TDI_ZIP64_END,
                             sizeof end - offsetof(tdi_zip64_end, version_made_by),
                             ZIP64_VERSION,
                             ZIP64_VERSION,
                             0,
                             0,
                             self->count,
                             self->count,
                             bytes,
                             offset};
        tdi_zip64_locator locator = {TDI_ZIP64_LOCATOR, 0, offset + bytes, 1};
        tdi_buffer_append(tail, &end, sizeof end);
        tdi_buffer_append(tail, &locator, sizeof locator);
    }
    uint16_t count = (uint16_t)TDI_MIN(self->count, UINT16_MAX);
    tdi_zip_end end = {TDI_ZIP_END,
                       0,
                       0,
                       count,
                       count,
                       (uint32_t)TDI_MIN(bytes, UINT32_MAX),
                       (uint32_t)TDI_MIN(offset, UINT32_MAX),
                       (uint16_t)comment.length};
    tdi_buffer_append(tail, &end, sizeof end);
    tdi_buffer_append(tail, comment.text, comment.length);
    return tdi_put_buffer(&self->file->sink, tail);
}

void tdi_zip_writer_free(tdi_zip_writer *self)
{
    tdi_deflater_free(&self->deflater);
    tdi_buffer_free(&self->name);
    tdi_buffer_free(&self->directory);
}
