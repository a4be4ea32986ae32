/* Turning a fuzzer's bytes into files. */
#include "base/crc32.h"
#include "dict/arena/format.h"
#include "fuzz.h"
#include "io/codec/zip.h"
#include "io/formats/snapshot.h"

#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <sys/stat.h>

#ifdef HAVE_LZ4
#include <lz4frame.h>
#endif

#define SEPARATOR "\n==> "
#define APPEND(buffer, value) tdi_buffer_append(buffer, &(value), sizeof(value))

/* False if the path is not free for a file. */
static bool write_new(const char *path, const char *data, size_t size)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL, 0600);
    if (fd < 0)
        return false;
    EXPECT(write(fd, data, size) == (ssize_t)size, "cannot write '%s'", path);
    close(fd);
    return true;
}

static int remove_one(const char *path, const struct stat *file, int kind, struct FTW *where)
{
    (void)file;
    (void)kind;
    (void)where;
    EXPECT(remove(path) == 0, "cannot remove '%s'", path);
    return 0;
}

void remove_all(const char *path)
{
    enum { DESCRIPTORS = 16 };
    nftw(path, remove_one, DESCRIPTORS, FTW_DEPTH | FTW_PHYS);
}

void as_it_is(tdi_buffer *input, const char *path)
{
    EXPECT(!input->failed && write_new(path, input->data, input->size), "cannot create '%s'", path);
}

static void fill_in(char *field, size_t width, uint64_t value)
{
    if (memcmp(field, &(uint64_t){0}, width) == 0)
        memcpy(field, &value, width);
}

/* A header that follows its length, and is then taken to end with a newline. */
static void fill_in_leading_length(tdi_buffer *input, size_t offset, size_t width)
{
    size_t start = offset + width;
    const char *end =
        input->size > start ? memchr(input->data + start, '\n', input->size - start) : NULL;
    if (end)
        fill_in(input->data + offset, width, (size_t)(end + 1 - input->data) - start);
}

void as_safetensors(tdi_buffer *input, const char *path)
{
    fill_in_leading_length(input, 0, sizeof(uint64_t));
    as_it_is(input, path);
}

void as_npy(tdi_buffer *input, const char *path)
{
    fill_in_leading_length(input, strlen(TDI_NPY_MAGIC) + 2, sizeof(uint16_t));
    as_it_is(input, path);
}

/* Here the length comes last, and the JSON is taken to start with a newline. */
void as_consolidated(tdi_buffer *input, const char *path)
{
    size_t end = input->size - TDI_MIN(input->size, sizeof(uint64_t));
    const char *start = memrchr(input->data, '\n', end);
    if (start)
        fill_in(input->data + end, sizeof(uint64_t), (size_t)(input->data + end - start));
    as_it_is(input, path);
}

static void mend_native(tdi_buffer *input)
{
    tdi_header *header = (tdi_header *)input->data;
    if (input->size < sizeof *header || header->tree_bytes > input->size - sizeof *header)
        return;
    fill_in((char *)&header->total_bytes, sizeof header->total_bytes, input->size);
    header->checksum = tdi_header_checksum(*header, header + 1);
}

void as_native(tdi_buffer *input, const char *path)
{
    mend_native(input);
    as_it_is(input, path);
}

void as_snapshot(tdi_buffer *input, const char *path)
{
    tdi_snapshot_tail tail;
    if (input->size >= sizeof tail) {
        char *end = input->data + input->size - sizeof tail;
        memcpy(&tail, end, sizeof tail);
        size_t bytes = TDI_MIN(tail.chunks * sizeof(tdi_chunk_sizes), input->size - sizeof tail);
        tail.checksum = tdi_crc32(0, end - bytes, bytes);
        memcpy(end, &tail, sizeof tail);
    }
    as_it_is(input, path);
}

/* Returns the size of the frame. */
static size_t append_frame(tdi_buffer *file, const char *data, size_t size)
{
    size_t before = file->size;
#ifdef HAVE_LZ4
    size_t room = LZ4F_compressFrameBound(size, NULL);
    void *frame = tdi_buffer_extend(file, room);
    tdi_buffer_truncate(file, before + LZ4F_compressFrame(frame, room, data, size, NULL));
#else
    tdi_buffer_append(file, data, size); /* such a build refuses every snapshot */
#endif
    return file->size - before;
}

/* The chunks are tiny, so that even a small dict has leaves that straddle them. */
void as_compressed_native(tdi_buffer *input, const char *path)
{
    enum { CHUNK_BYTES = 200 };
    TDI_BUFFER(file);
    TDI_BUFFER(index);
    mend_native(input);
    tdi_snapshot_head head = {TDI_SNAPSHOT_MAGIC, TDI_SNAPSHOT_VERSION, 0};
    APPEND(&file, head);
    for (size_t at = 0; at < input->size; at += CHUNK_BYTES) {
        tdi_chunk_sizes sizes = {.full = (uint32_t)TDI_MIN(input->size - at, CHUNK_BYTES)};
        sizes.stored = (uint32_t)append_frame(&file, input->data + at, sizes.full);
        APPEND(&index, sizes);
    }
    tdi_snapshot_tail tail = {(uint32_t)TDI_ITEMS(&index, tdi_chunk_sizes), 0};
    APPEND(&index, tail);
    const uint32_t frame[] = {TDI_SKIPPABLE_FRAME, (uint32_t)index.size};
    APPEND(&file, frame);
    tdi_buffer_append(&file, index.data, index.size);
    as_snapshot(&file, path);
}

/* Take all before `separator` from `text`, and drop the separator. */
static tdi_name take_until(tdi_name *text, const char *separator)
{
    const char *found = memmem(text->text, text->length, separator, strlen(separator));
    tdi_name taken = {text->text, found ? (size_t)(found - text->text) : text->length};
    size_t used = taken.length + (found ? strlen(separator) : 0);
    *text = (tdi_name){text->text + used, text->length - used};
    return taken;
}

static tdi_name files_in(const tdi_buffer *bundle)
{
    tdi_name files = {bundle->data, bundle->size};
    take_until(&files, SEPARATOR);
    return files;
}

/* A file is left out if its name cannot be had, or could lead out of the directory. */
void as_directory(tdi_buffer *input, const char *path)
{
    enum { LONGEST_NAME = 1000 };
    EXPECT(mkdir(path, 0700) == 0, "cannot create '%s'", path);
    for (tdi_name files = files_in(input); files.length;) {
        tdi_name data = take_until(&files, SEPARATOR), name = take_until(&data, "\n");
        char whole[PATH_MAX];
        snprintf(whole, sizeof whole, "%s/%.*s", path, (int)TDI_MIN(name.length, LONGEST_NAME),
                 name.text);
        char *slash = whole + strlen(path);
        if (strstr(slash, "/../"))
            continue;
        while ((slash = strchr(slash + 1, '/'))) {
            *slash = '\0';
            mkdir(whole, 0700);
            *slash = '/';
        }
        write_new(whole, data.text, data.length);
    }
}

/* The library's own writer would align the members, and refuse odd names. */
void as_archive(tdi_buffer *input, const char *path)
{
    TDI_BUFFER(file);
    TDI_BUFFER(directory);
    tdi_zip_end end = {.signature = TDI_ZIP_END};
    for (tdi_name files = files_in(input); files.length; end.members_here = ++end.members) {
        tdi_name data = take_until(&files, SEPARATOR), name = take_until(&data, "\n");
        tdi_zip_local local = {TDI_ZIP_LOCAL,
                               {.crc = tdi_crc32(0, data.text, data.length),
                                .size = (uint32_t)data.length,
                                .full_size = (uint32_t)data.length,
                                .name_bytes = (uint16_t)name.length}};
        tdi_zip_central central = {
            .signature = TDI_ZIP_CENTRAL, .common = local.common, .offset = (uint32_t)file.size};
        APPEND(&file, local);
        tdi_buffer_append(&file, name.text, name.length);
        tdi_buffer_append(&file, data.text, data.length);
        APPEND(&directory, central);
        tdi_buffer_append(&directory, name.text, name.length);
    }
    end.directory_offset = (uint32_t)file.size;
    end.directory_bytes = (uint32_t)directory.size;
    APPEND(&directory, end);
    tdi_buffer_append(&file, directory.data, directory.size);
    as_it_is(&file, path);
}
