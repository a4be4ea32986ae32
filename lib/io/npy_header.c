#include "io/npy_header.h"

#include "base/utf8.h"
#include "io/formats.h"

#include <ctype.h>
#include <inttypes.h>

enum {
    MAGIC_BYTES = sizeof TDI_NPY_MAGIC - 1,
    LONGEST_PREAMBLE = MAGIC_BYTES + 2 + 4,
    LONGEST_READ = 1 << 20,
    LONGEST_WRITTEN = 10000 /* NumPy refuses more unless it is told to trust the file */
};

static const char *const type_codes[TDI_DTYPE_END] = {
    [TDICT_BOOL] = "b1",      [TDICT_UINT8] = "u1",       [TDICT_UINT16] = "u2",
    [TDICT_UINT32] = "u4",    [TDICT_UINT64] = "u8",      [TDICT_INT8] = "i1",
    [TDICT_INT16] = "i2",     [TDICT_INT32] = "i4",       [TDICT_INT64] = "i8",
    [TDICT_FLOAT16] = "f2",   [TDICT_FLOAT32] = "f4",     [TDICT_FLOAT64] = "f8",
    [TDICT_COMPLEX64] = "c8", [TDICT_COMPLEX128] = "c16",
};

/* The text ends with a NUL. */
typedef struct parser {
    const char *at;
    tdi_name descr;
    int fortran_order; /* these two are -1 until they are seen */
    tdi_dims shape;
} parser;

static bool accept(parser *self, const char *word)
{
    self->at += strspn(self->at, " \t\r\n");
    if (strncmp(self->at, word, strlen(word)) != 0)
        return false;
    self->at += strlen(word);
    return true;
}

static bool parse_string(parser *self, tdi_name *out)
{
    if (!accept(self, "'") && !accept(self, "\""))
        return false;
    const char *end = strchr(self->at, self->at[-1]);
    if (!end)
        return false;
    *out = (tdi_name){self->at, (size_t)(end - self->at)};
    self->at = end + 1;
    return true;
}

/* Python 2 wrote an L after each length. */
static bool parse_shape(parser *self)
{
    self->shape.rank = 0;
    if (!accept(self, "("))
        return false;
    while (!accept(self, ")")) {
        char *end;
        if (self->shape.rank == TDICT_MAX_RANK || !isdigit((unsigned char)*self->at))
            return false;
        self->shape.size[self->shape.rank++] = strtoll(self->at, &end, 10);
        self->at = end + (*end == 'L');
        if (!accept(self, ","))
            return accept(self, ")");
    }
    return true;
}

static bool parse_member(parser *self)
{
    tdi_name key;
    if (!parse_string(self, &key) || !accept(self, ":"))
        return false;
    if (tdi_name_is(key, "descr"))
        return parse_string(self, &self->descr);
    if (tdi_name_is(key, "shape"))
        return parse_shape(self);
    self->fortran_order = accept(self, "True");
    return tdi_name_is(key, "fortran_order") && (self->fortran_order || accept(self, "False"));
}

static bool parse_literal(parser *self)
{
    if (!accept(self, "{"))
        return false;
    while (!accept(self, "}"))
        if (!parse_member(self) || (!accept(self, ",") && *self->at != '}'))
            return false;
    return self->descr.text && self->fortran_order >= 0 && self->shape.rank >= 0;
}

static tdict_status describe(const parser *parsed, tdi_stored *stored, tdi_npy_header *out)
{
    tdi_name code = parsed->descr;
    stored->big_endian = code.length && code.text[0] == '>';
    if (code.length && strchr("<>|=", code.text[0]))
        code = (tdi_name){code.text + 1, code.length - 1};
    out->is_pickle = code.length && code.text[0] == 'O';
    tdict_dtype dtype = TDI_DTYPE_END - 1;
    while (dtype && !(type_codes[dtype] && tdi_name_is(code, type_codes[dtype])))
        dtype--;
    if (!dtype)
        return out->is_pickle ? TDICT_OK
                              : tdi_fail(TDICT_E_UNSUPPORTED, "NumPy's dtype %s is not supported",
                                         TDI_QUOTE(parsed->descr.text, parsed->descr.length));
    tdi_leaf *leaf = &out->leaf;
    TDI_TRY(tdi_shape_check(tdi_dims_shape(&parsed->shape), tdi_item_size(dtype)));
    tdi_leaf_row_major(NULL, dtype, tdi_dims_shape(&parsed->shape), leaf);
    for (int d = 0; parsed->fortran_order && d < leaf->rank; d++)
        leaf->stride[d] =
            d ? leaf->stride[d - 1] * TDI_MAX(leaf->size[d - 1], 1) : tdi_item_size(dtype);
    return TDICT_OK;
}

/* Returns the header whole in `text`, and where its literal starts. */
static tdict_status read_text(const tdi_stored *stored, tdi_buffer *text, size_t *start)
{
    if (stored->full_size >= LONGEST_PREAMBLE)
        TDI_TRY(tdi_stored_read(stored, LONGEST_PREAMBLE, text));
    if (!text->size || memcmp(text->data, TDI_NPY_MAGIC, MAGIC_BYTES) != 0)
        return tdi_damaged("it does not start as a .npy file does");
    int version = (unsigned char)text->data[MAGIC_BYTES];
    if (version < 1 || version > 3)
        return tdi_fail(TDICT_E_UNSUPPORTED, ".npy version %d is not one of 1 to 3", version);
    uint32_t length = 0;
    size_t length_bytes = version == 1 ? 2 : 4;
    memcpy(&length, text->data + MAGIC_BYTES + 2, length_bytes);
    *start = MAGIC_BYTES + 2 + length_bytes;
    if (length > LONGEST_READ || (int64_t)(*start + length) > stored->full_size)
        return tdi_damaged("its header of %u bytes is too long", length);
    tdi_buffer_truncate(text, 0);
    return tdi_stored_read(stored, (int64_t)(*start + length), text);
}

tdict_status tdi_npy_header_read(tdi_stored *stored, tdi_npy_header *out)
{
    TDI_BUFFER(text);
    size_t start;
    TDI_TRY(read_text(stored, &text, &start));
    stored->skip = (int64_t)text.size;
    parser self = {.at = text.data + start, .fortran_order = -1, .shape.rank = -1};
    if (!parse_literal(&self)) {
        bool has_fields = !self.descr.text && *self.at == '[';
        out->is_pickle = has_fields && strstr(self.at, "|O");
        if (has_fields && !out->is_pickle)
            return tdi_fail(TDICT_E_UNSUPPORTED, "structured arrays are not supported");
        return has_fields
                   ? TDICT_OK
                   : tdi_damaged("its header makes no sense at byte %td%s", self.at - text.data,
                                 self.shape.rank == TDICT_MAX_RANK ? ", after 16 dims" : "");
    }
    if (accept(&self, "#tdict"))
        tdi_buffer_append(&out->comment, self.at, strlen(self.at));
    TDI_TRY(tdi_buffer_status(&out->comment));
    return describe(&self, stored, out);
}

tdict_status tdi_npy_header_print(const tdi_item *leaf, const tdi_buffer *comment, tdi_buffer *out)
{
    tdict_dtype dtype = tdi_item_dtype(leaf);
    if (!type_codes[dtype])
        return tdi_cannot_hold(leaf, "%s, which NumPy lacks", tdict_dtype_name(dtype));
    tdi_dims shape = tdi_item_shape(leaf);
    tdi_buffer_append(out, TDI_NPY_MAGIC "\1\0\0", MAGIC_BYTES + 4);
    size_t start = out->size;
    tdi_buffer_printf(out, "{'descr': '%c%s', 'fortran_order': False, 'shape': (",
                      tdi_item_size(dtype) == 1 ? '|' : '<', type_codes[dtype]);
    for (int d = 0; d < shape.rank; d++)
        tdi_buffer_printf(out, "%s%" PRId64, d ? ", " : "", shape.size[d]);
    tdi_buffer_printf(out, "%s), }", shape.rank == 1 ? "," : "");
    if (comment && comment->size)
        tdi_buffer_printf(out, " #tdict %s", comment->data);
    tdi_buffer_printf(out, "%*s\n", (int)(-(out->size + 1) % TDI_ALIGNMENT), "");
    TDI_TRY(tdi_buffer_status(out));
    const tdi_item *root = leaf;
    while (root->up)
        root -= root->up;
    if (out->size > LONGEST_WRITTEN)
        return tdi_cannot_hold(root, "%zu bytes of keys and non-tensor values", out->size);
    memcpy(out->data + start - 2, &(uint16_t){(uint16_t)(out->size - start)}, 2);
    return TDICT_OK;
}
