/* Reading a zip archive's directory, and finding its members' data. */
#include "base/utf8.h"
#include "io/codec/zip.h"

#include <inttypes.h>

enum { ENCRYPTED = 1 };

static bool take(const tdi_storage *file, uint64_t offset, void *record, size_t size)
{
    if (offset > (uint64_t)file->size || size > (uint64_t)file->size - offset)
        return false;
    memcpy(record, file->base + offset, size);
    return true;
}

static tdict_status find_directory(tdi_zip *zip, tdi_zip64_end *out)
{
    const tdi_storage *file = zip->file;
    tdi_zip_end end = {0};
    int64_t last = file->size - (int64_t)sizeof end, at = last;
    while (at >= 0 && last - at <= TDI_ZIP_MAX_TEXT && take(file, (uint64_t)at, &end, sizeof end) &&
           (end.signature != TDI_ZIP_END || end.comment_bytes > last - at))
        at--;
    if (at < 0 || last - at > TDI_ZIP_MAX_TEXT)
        return tdi_damaged("the zip archive has no directory at its end; was it cut short?");
    zip->comment = (tdi_name){file->base + at + sizeof end, end.comment_bytes};
    *out = (tdi_zip64_end){.disk = end.disk,
                           .members = end.members,
                           .directory_bytes = end.directory_bytes,
                           .directory_offset = end.directory_offset};
    tdi_zip64_locator locator;
    if (take(file, (uint64_t)at - sizeof locator, &locator, sizeof locator) &&
        locator.signature == TDI_ZIP64_LOCATOR &&
        (!take(file, locator.offset, out, sizeof *out) || out->signature != TDI_ZIP64_END))
        return tdi_damaged("the Zip64 record is damaged");
    if (out->disk)
        return tdi_fail(TDICT_E_UNSUPPORTED, "the zip archive is split over several files");
    if (out->directory_offset > (uint64_t)at ||
        out->directory_bytes > (uint64_t)at - out->directory_offset ||
        out->members > out->directory_bytes / sizeof(tdi_zip_central))
        return tdi_damaged("the zip archive's directory does not fit in it");
    return TDICT_OK;
}

/* A field that is all ones has its value among the extra fields. */
static void widen(tdi_zip_member *member, const char *extra, size_t size)
{
    uint64_t *const fields[] = {&member->full_size, &member->size, &member->offset};
    for (uint16_t head[2]; size >= sizeof head; extra += head[1], size -= head[1]) {
        memcpy(head, extra, sizeof head);
        extra += sizeof head;
        size -= sizeof head;
        if (head[1] > size)
            return;
        for (size_t i = 0, at = 0; head[0] == TDI_ZIP64_EXTRA && i < TDI_COUNT(fields); i++)
            if (*fields[i] == UINT32_MAX && at + sizeof(uint64_t) <= head[1]) {
                memcpy(fields[i], extra + at, sizeof(uint64_t));
                at += sizeof(uint64_t);
            }
    }
}

static tdict_status read_member(const tdi_zip *zip, uint64_t *at, uint64_t end, tdi_zip_member *out)
{
    tdi_zip_central header;
    if (!take(zip->file, *at, &header, sizeof header) || header.signature != TDI_ZIP_CENTRAL)
        return tdi_damaged("the zip archive's directory is damaged");
    const tdi_zip_common common = header.common;
    const char *name = zip->file->base + *at + sizeof header;
    *at += sizeof header + common.name_bytes + common.extra_bytes + header.comment_bytes;
    if (*at > end)
        return tdi_damaged("the zip archive's directory ends early");
    *out = (tdi_zip_member){
        {name, common.name_bytes}, common.flags, common.method, common.crc, common.size,
        common.full_size,          header.offset};
    widen(out, name + common.name_bytes, common.extra_bytes);
    return TDICT_OK;
}

static int by_name(const void *left, const void *right)
{
    return tdi_name_order((*(const tdi_zip_member *const *)left)->name,
                          (*(const tdi_zip_member *const *)right)->name);
}

tdict_status tdi_zip_open(tdi_reader *reader, tdi_zip *zip)
{
    tdi_zip64_end end;
    zip->file = reader->file;
    TDI_TRY(find_directory(zip, &end));
    TDI_TRY(tdi_reader_charge(reader, (int64_t)end.members, sizeof *zip->members + sizeof(void *)));
    zip->count = end.members;
    zip->members = calloc(zip->count + 1, sizeof *zip->members);
    zip->by_name = calloc(zip->count + 1, sizeof(void *));
    if (!zip->members || !zip->by_name)
        return tdi_no_memory();
    /* Members that shared their data could expand a small file without limit. */
    uint64_t at = end.directory_offset, room = end.directory_offset;
    for (size_t i = 0; i < zip->count; i++) {
        TDI_TRY(
            read_member(zip, &at, end.directory_offset + end.directory_bytes, &zip->members[i]));
        if (__builtin_sub_overflow(room, zip->members[i].size, &room))
            return tdi_damaged("the members are larger than the zip archive");
        zip->by_name[i] = &zip->members[i];
    }
    if (at != end.directory_offset + end.directory_bytes)
        return tdi_damaged("the zip archive's directory has more members than it counts");
    qsort(zip->by_name, zip->count, sizeof(void *), by_name);
    for (size_t i = 1; i < zip->count; i++)
        if (!by_name(&zip->by_name[i - 1], &zip->by_name[i]))
            return tdi_damaged("%s is in the zip archive twice",
                               TDI_QUOTE(zip->by_name[i]->name.text, zip->by_name[i]->name.length));
    return TDICT_OK;
}

void tdi_zip_free(tdi_zip *zip)
{
    free(zip->members);
    free(zip->by_name);
}

size_t tdi_zip_seek(const tdi_zip *zip, tdi_name name)
{
    size_t low = 0;
    for (size_t high = zip->count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (tdi_name_order(zip->by_name[middle]->name, name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

const tdi_zip_member *tdi_zip_find(const tdi_zip *zip, tdi_name name)
{
    const tdi_zip_member *next = zip->by_name[tdi_zip_seek(zip, name)];
    return next && tdi_same_name(next->name, name) ? next : NULL;
}

tdict_status tdi_zip_locate(const tdi_zip *zip, const tdi_zip_member *member, tdi_stored *out)
{
    uint64_t most_expansion = (uint64_t)tdi_most_expansion(member->method);
    if (member->flags & ENCRYPTED)
        return tdi_fail(TDICT_E_UNSUPPORTED, "it is encrypted");
    if (member->method && !most_expansion)
        return tdi_fail(TDICT_E_UNSUPPORTED,
                        "it is compressed by zip method %u, not by deflate, bzip2 or LZMA",
                        member->method);
    tdi_zip_local header;
    if (!take(zip->file, member->offset, &header, sizeof header) ||
        header.signature != TDI_ZIP_LOCAL)
        return tdi_damaged("its header is not where the zip archive's directory says");
    uint64_t name = member->offset + sizeof header;
    uint64_t start = name + header.common.name_bytes + header.common.extra_bytes;
    if (start + member->size > (uint64_t)zip->file->size)
        return tdi_damaged("it runs past the end of the file");
    if (!tdi_same_name(member->name, (tdi_name){zip->file->base + name, header.common.name_bytes}))
        return tdi_damaged("its header has another name than the zip archive's directory");
    if (member->method
            ? member->full_size / most_expansion > member->size || member->full_size > TDI_MAX_BYTES
            : member->full_size != member->size)
        return tdi_damaged("its %" PRIu64 " bytes cannot expand to %" PRIu64, member->size,
                           member->full_size);
    *out = (tdi_stored){zip->file,
                        (int64_t)start,
                        (int64_t)member->size,
                        member->method,
                        (int64_t)member->full_size,
                        .has_crc = true,
                        .crc = member->crc};
    return TDICT_OK;
}

tdict_status tdi_zip_read_text(const tdi_zip *zip, const tdi_zip_member *member, tdi_buffer *out)
{
    tdi_stored stored;
    TDI_TRY(tdi_zip_locate(zip, member, &stored));
    TDI_TRY(tdi_json_check_size(stored.full_size));
    return tdi_stored_read(&stored, stored.full_size, out);
}
