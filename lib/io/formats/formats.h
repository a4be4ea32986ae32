/* One reader and one writer for each format. */
#ifndef TDI_IO_FORMATS_FORMATS_H
#define TDI_IO_FORMATS_FORMATS_H

#include "io/reader.h"
#include "io/sink.h"

typedef struct tdi_zip tdi_zip;

/* The caller adds the file's name to an error, unless the reader sets `named_in_error`. On failure
 * `*out` may hold a partial dict, to be released. */
typedef tdict_status tdi_read_fn(tdi_reader *reader, tdict **out);

tdi_read_fn tdi_consolidated_read, tdi_safetensors_read, tdi_shards_read, tdi_npy_read;
tdict_status tdi_npz_read(tdi_reader *reader, const tdi_zip *zip, tdict **out);

tdict_status tdi_memmap_dir_read(tdi_reader *reader, tdict **out);
tdict_status tdi_tdz_read(tdi_reader *reader, const tdi_zip *zip, tdi_name folder, tdict **out);

/* A snapshot's leaves are only placeholders until those that are wanted have been expanded. */
tdi_read_fn tdi_snapshot_read;
tdict_status tdi_snapshot_expand(tdi_reader *reader, const tdict *wanted, tdict **out);

/* Whether a file's bytes look like the format. */
bool tdi_is_consolidated(tdi_name bytes);
bool tdi_is_safetensors(tdi_name bytes);
bool tdi_is_npz(const tdi_zip *zip);

#define TDI_NPY_MAGIC "\x93NUMPY"
#define TDI_SNAPSHOT_MAGIC "\x5D\x2A\x4D\x18\x10\0\0\0TDICTLZ4"

/* The save's options are in `file->sink.progress`. */
typedef tdict_status tdi_write_fn(const tdi_entry_list *all, tdi_file_sink *file);

tdi_write_fn tdi_native_write, tdi_consolidated_write, tdi_tdz_write, tdi_safetensors_write,
    tdi_npy_write, tdi_npz_write, tdi_snapshot_write;
tdict_status tdi_memmap_dir_save(const tdi_entry_list *all, const char *path,
                                 tdi_progress *progress);

/* Put the bytes of a native file. With `reserves`, `sink` is a tdi_file_sink, and the file's size
 * is reserved first. */
tdict_status tdi_put_native(const tdi_entry_list *all, tdi_sink *sink, bool reserves);

#endif
