/* Zip archives, as far as .npz and .tdz need them: stored and compressed members, and Zip64.
 * Mapping a member needs its offset, and writing one to be mapped needs control of that offset.
 * libzip gives neither. */
#ifndef TDI_IO_CODEC_ZIP_H
#define TDI_IO_CODEC_ZIP_H

#include "io/codec/decompress.h"
#include "io/codec/deflate.h"
#include "io/stored.h"

enum {
    TDI_ZIP_LOCAL = 0x04034B50,
    TDI_ZIP_CENTRAL = 0x02014B50,
    TDI_ZIP_END = 0x06054B50,
    TDI_ZIP64_END = 0x06064B50,
    TDI_ZIP64_LOCATOR = 0x07064B50,
    TDI_ZIP64_EXTRA = 1,
    TDI_ZIP_MAX_TEXT = UINT16_MAX /* in a name or the comment */
};

#define TDI_PACKED __attribute__((packed))

/* What the local and the central header of a member have in common. */
typedef struct TDI_PACKED tdi_zip_common {
    uint16_t version_needed, flags, method, time, date;
    uint32_t crc, size, full_size;
    uint16_t name_bytes, extra_bytes;
} tdi_zip_common;

typedef struct TDI_PACKED tdi_zip_local {
    uint32_t signature;
    tdi_zip_common common;
} tdi_zip_local;

typedef struct TDI_PACKED tdi_zip_central {
    uint32_t signature;
    uint16_t version_made_by;
    tdi_zip_common common;
    uint16_t comment_bytes, disk, internal_attributes;
    uint32_t external_attributes, offset;
} tdi_zip_central;

typedef struct TDI_PACKED tdi_zip_end {
    uint32_t signature;
    uint16_t disk, directory_disk, members_here, members;
    uint32_t directory_bytes, directory_offset;
    uint16_t comment_bytes;
} tdi_zip_end;

typedef struct TDI_PACKED tdi_zip64_end {
    uint32_t signature;
    uint64_t bytes_after;
    uint16_t version_made_by, version_needed;
    uint32_t disk, directory_disk;
    uint64_t members_here, members, directory_bytes, directory_offset;
} tdi_zip64_end;

typedef struct TDI_PACKED tdi_zip64_locator {
    uint32_t signature, disk;
    uint64_t offset;
    uint32_t disks;
} tdi_zip64_locator;

/* Reading */

typedef struct tdi_zip_member {
    tdi_name name; /* in the file, with no NUL after it */
    uint16_t flags, method;
    uint32_t crc;
    uint64_t size, full_size, offset;
} tdi_zip_member;

typedef struct tdi_zip {
    tdi_storage *file; /* borrowed */
    size_t count;
    tdi_zip_member *members;
    const tdi_zip_member **by_name;
    tdi_name comment;
} tdi_zip;

#define TDI_ZIP(name) TDI_CLEANUP(tdi_zip_free) tdi_zip name = {0}

tdict_status tdi_zip_open(tdi_reader *reader, tdi_zip *zip);
void tdi_zip_free(tdi_zip *zip);

/* The position in `by_name` of the first member whose name is not before `name`. */
size_t tdi_zip_seek(const tdi_zip *zip, tdi_name name);
const tdi_zip_member *tdi_zip_find(const tdi_zip *zip, tdi_name name);

tdict_status tdi_zip_locate(const tdi_zip *zip, const tdi_zip_member *member, tdi_stored *out);

/* Append a whole member of JSON. */
tdict_status tdi_zip_read_text(const tdi_zip *zip, const tdi_zip_member *member, tdi_buffer *out);

/* Writing */

typedef struct tdi_zip_writer {
    tdi_sink sink; /* for the member that has been begun */
    tdi_file_sink *file;
    tdi_deflater *deflater; /* NULL to store */
    tdi_zip_member member;
    int64_t data_offset;
    tdi_buffer name, directory;
    uint64_t count;
} tdi_zip_writer;

#define TDI_ZIP_WRITER(name) TDI_CLEANUP(tdi_zip_writer_free) tdi_zip_writer name = {0}

tdict_status tdi_zip_begin(tdi_zip_writer *self, tdi_file_sink *file, bool deflates);

/* Between these two, put `size` bytes in `sink`. Stored data starts at a multiple of 64. */
tdict_status tdi_zip_begin_member(tdi_zip_writer *self, tdi_name name, int64_t size);
tdict_status tdi_zip_end_member(tdi_zip_writer *self);

tdict_status tdi_zip_finish(tdi_zip_writer *self, tdi_name comment);
void tdi_zip_writer_free(tdi_zip_writer *self);

#endif
