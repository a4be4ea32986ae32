#include "io/formats/npy_header.h"

#include "base/utf8.h"
#include "io/formats/formats.h"

#include <ctype.h>
#include <inttypes.h>

enum {
    MAGIC_BYTES = sizeof TDI_NPY_MAGIC - 1,
    LONGEST_PREAMBLE = MAGIC_BYTES + 2 + 4,
    USUAL_BYTES = 128,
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

typedef struct parser {
    const char *at;  /* the text ends with a NUL */
    bool is_latin1;  /* or else UTF-8 */
    char *strings;   /* where the next one goes; there is room for them all */
    const char *why; /* more about a failure */
    tdi_npy_header *header;
    int fortran_order; /* these two are -1 until they are seen */
    tdi_dims shape;
} parser;

static bool fail(parser *self, const char *why)
{
    self->why = why;
    return false;
}

static bool accept(parser *self, const char *word)
{
    self->at += strspn(self->at, " \t\r\n");
    if (strncmp(self->at, word, strlen(word)) != 0)
        return false;
    self->at += strlen(word);
    return true;
}

/* After the last item of a tuple or list, there may be a comma. */
static bool accept_end(parser *self, const char *bracket)
{
    accept(self, ",");
    return accept(self, bracket);
}

/* Those that repr() writes. */
static bool parse_escape(parser *self, uint32_t *point)
{
    static const char letters[] = "\\'\"nrt", meanings[] = "\\'\"\n\r\t";
    const char letter = *self->at, *simple = letter ? strchr(letters, letter) : NULL;
    size_t count = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    char digits[9] = {0};
    if (!simple && !count)
        return false;
    self->at++;
    for (size_t i = 0; i < count; i++, self->at++)
        if (!isxdigit((unsigned char)(digits[i] = *self->at)))
            return false;
    *point = simple ? (uint32_t)meanings[simple - letters] : (uint32_t)strtoul(digits, NULL, 16);
    return *point <= 0x10FFFF;
}

/* The result is UTF-8, and a NUL follows it. Python 2 wrote a u before some. */
static bool parse_string(parser *self, tdi_name *out)
{
    if (!accept(self, "'") && !accept(self, "\"") && !accept(self, "u'") && !accept(self, "u\""))
        return false;
    char *start = self->strings;
    for (char quote = self->at[-1]; *self->at != quote;) {
        uint32_t point = (unsigned char)*self->at;
        if (!point)
            return false;
        self->at++;
        if (point != '\\' && !self->is_latin1)
            *self->strings++ = (char)point;
        else if (point != '\\' || parse_escape(self, &point))
            self->strings += tdi_utf8_encode(point, self->strings);
        else
            return false;
    }
    self->at++;
    *out = (tdi_name){start, (size_t)(self->strings++ - start)};
    return true;
}

/* Adds to `shape`. Python 2 wrote an L after each length. */
static bool parse_shape(parser *self, tdi_dims *shape)
{
    if (!accept(self, "("))
        return false;
    while (!accept(self, ")")) {
        char *end;
        if (shape->rank == TDICT_MAX_RANK)
            return fail(self, ", after 16 dims");
        if (!isdigit((unsigned char)*self->at))
            return false;
        shape->size[shape->rank++] = strtoll(self->at, &end, 10);
        self->at = end + (*end == 'L');
        if (!accept(self, ","))
            return accept(self, ")");
    }
    return true;
}

/* Nothing, or something like "[ns]" or "[15m]". */
static bool is_time_unit(const char *text)
{
    static const char *const units[] = {"Y]",  "M]",  "W]",  "D]",  "h]",  "m]", "s]",
                                        "ms]", "us]", "ns]", "ps]", "fs]", "as]"};
    for (size_t i = 0; *text == '[' && i < TDI_COUNT(units); i++)
        if (strcmp(text + 1 + strspn(text + 1, "0123456789"), units[i]) == 0)
            return true;
    return !*text;
}

/* A byte order, a letter and a size, as in "<f4". What is not known is taken to have no size. */
static void read_code(parser *self, tdi_npy_field *field)
{
    const char *code = field->code.text;
    field->big_endian = *code == '>';
    code += *code && strchr("<>|=", *code);
    self->header->is_pickle |= *code == 'O';
    if (!*code || !isdigit((unsigned char)code[1]))
        return;
    char *rest;
    int64_t size = strtoll(code + 1, &rest, 10);
    field->item_bytes = TDI_MIN(size, TDI_MAX_BYTES) * (*code == 'U' ? 4 : 1);
    if ((*code == 'U' || *code == 'S') && !*rest)
        field->kind = *code == 'U' ? TDI_NPY_UNICODE : TDI_NPY_BYTES;
    if ((*code == 'M' || *code == 'm') && size == sizeof(int64_t) && is_time_unit(rest)) {
        field->kind = *code == 'M' ? TDI_NPY_DATETIME : TDI_NPY_TIMEDELTA;
        field->dtype = TDICT_INT64;
        field->unit = tdi_name_of(rest);
    }
    for (int dtype = 1; dtype < TDI_DTYPE_END; dtype++)
        if (type_codes[dtype] && strcmp(code, type_codes[dtype]) == 0) {
            field->kind = TDI_NPY_NUMBER;
            field->dtype = (tdict_dtype)dtype;
        }
}

static bool parse_descr(parser *self, tdi_npy_field *field, int level);

/* A type, and then perhaps the shape of a sub-array, whose dims go before those of the type. */
static bool parse_rest_of_tuple(parser *self, tdi_npy_field *field, int level)
{
    tdi_dims outer = {0};
    if (!parse_descr(self, field, level))
        return false;
    if (!accept(self, ","))
        return accept(self, ")");
    if (accept(self, ")"))
        return true;
    if (!parse_shape(self, &outer))
        return false;
    tdi_dims inner = field->shape;
    if (tdi_dims_join(&field->shape, tdi_dims_shape(&outer), tdi_dims_shape(&inner)))
        return fail(self, ", after 16 dims");
    return accept_end(self, ")");
}

/* A name, or a title and a name. A title may also be a number or the like. */
static bool parse_name(parser *self, tdi_name *name)
{
    if (!accept(self, "("))
        return parse_string(self, name);
    if (!parse_string(self, name))
        self->at += strcspn(self->at, ",");
    return accept(self, ",") && parse_string(self, name) && accept_end(self, ")");
}

/* A field's place in the list is taken before those of its own fields, and filled in after. */
static size_t begin_field(parser *self)
{
    size_t position = TDI_ITEMS(&self->header->fields, tdi_npy_field);
    tdi_buffer_extend(&self->header->fields, sizeof(tdi_npy_field));
    return position;
}

static bool end_field(parser *self, size_t position, tdi_npy_field *field)
{
    tdi_buffer *fields = &self->header->fields;
    field->extent = TDI_ITEMS(fields, tdi_npy_field) - position;
    if (!fields->failed)
        ((tdi_npy_field *)fields->data)[position] = *field;
    return !fields->failed;
}

/* Fields lie end to end, and a gap between them is a field of raw bytes with no name. */
static bool parse_field(parser *self, tdi_npy_field *record, int level)
{
    tdi_npy_field field = {.offset = record->item_bytes};
    size_t position = begin_field(self);
    if (!accept(self, "(") || !parse_name(self, &field.name) || !accept(self, ",") ||
        !parse_rest_of_tuple(self, &field, level) || !end_field(self, position, &field))
        return false;
    tdict_shape shape = tdi_dims_shape(&field.shape);
    bool is_raw = !field.kind && strchr(field.code.text, 'V');
    if (!field.kind && !field.item_bytes && !is_raw && !self->header->is_pickle)
        return fail(self, ", after a dtype of no known size");
    if (tdi_shape_check(shape, TDI_MAX(field.item_bytes, 1)) ||
        (record->item_bytes += tdi_numel(shape) * field.item_bytes) > TDI_MAX_BYTES)
        return fail(self, ", after a field that is too large");
    if (is_raw && !field.name.length)
        tdi_buffer_truncate(&self->header->fields, position * sizeof field);
    return true;
}

static bool parse_descr(parser *self, tdi_npy_field *field, int level)
{
    if (level == TDICT_MAX_DEPTH - 1)
        return fail(self, ", where its fields are nested too deep");
    if (accept(self, "("))
        return parse_rest_of_tuple(self, field, level + 1);
    if (!accept(self, "[")) {
        if (!parse_string(self, &field->code))
            return false;
        read_code(self, field);
        return true;
    }
    field->kind = TDI_NPY_RECORD;
    while (!accept(self, "]")) {
        if (!parse_field(self, field, level + 1))
            return false;
        if (!accept(self, ","))
            return accept(self, "]");
    }
    return true;
}

static bool parse_member(parser *self)
{
    tdi_name key;
    if (!parse_string(self, &key) || !accept(self, ":"))
        return false;
    if (tdi_name_is(key, "descr")) {
        tdi_npy_field array = {0};
        return begin_field(self) == 0 && parse_descr(self, &array, 0) && !array.shape.rank &&
               end_field(self, 0, &array);
    }
    if (tdi_name_is(key, "shape")) {
        self->shape.rank = 0;
        return parse_shape(self, &self->shape);
    }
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
    return self->header->fields.size && self->fortran_order >= 0 && self->shape.rank >= 0;
}

/* Returns the header whole in `text`, and where its literal starts. */
static tdict_status read_text(const tdi_stored *stored, tdi_buffer *text, size_t *start)
{
    if (stored->full_size >= LONGEST_PREAMBLE)
        TDI_TRY(tdi_stored_read(stored, TDI_MIN(stored->full_size, USUAL_BYTES), text));
    if (!text->size || memcmp(text->data, TDI_NPY_MAGIC, MAGIC_BYTES) != 0)
        return tdi_damaged("it does not start as a .npy file does");
    int version = (unsigned char)text->data[MAGIC_BYTES];
    if (version < 1 || version > 3)
        return tdi_fail(TDICT_E_UNSUPPORTED, ".npy version %d is not one of 1 to 3", version);
    uint32_t length = 0;
    size_t length_bytes = version == 1 ? 2 : 4;
    memcpy(&length, text->data + MAGIC_BYTES + 2, length_bytes);
    *start = MAGIC_BYTES + 2 + length_bytes;
    size_t end = *start + length;
    if (length > LONGEST_READ || (int64_t)end > stored->full_size)
        return tdi_damaged("its header of %u bytes is too long", length);
    tdi_buffer_truncate(text, end <= text->size ? end : 0);
    return text->size ? TDICT_OK : tdi_stored_read(stored, (int64_t)end, text);
}

tdict_status tdi_npy_header_read(tdi_stored *stored, tdi_npy_header *out)
{
    size_t start;
    TDI_TRY(read_text(stored, &out->text, &start));
    /* In UTF-8 a character of Latin-1 takes two bytes at most, and an escape no more than it did.
     */
    parser self = {.at = out->text.data + start,
                   .is_latin1 = out->text.data[MAGIC_BYTES] < 3,
                   .strings = tdi_buffer_extend(&out->strings, 2 * out->text.size),
                   .why = "",
                   .header = out,
                   .fortran_order = -1,
                   .shape.rank = -1};
    TDI_TRY(tdi_buffer_status(&out->strings));
    bool is_sound = parse_literal(&self);
    TDI_TRY(tdi_buffer_status(&out->fields));
    if (!is_sound)
        return tdi_damaged("its header makes no sense at byte %td%s", self.at - out->text.data,
                           self.why);
    if (accept(&self, "#tdict"))
        out->comment = tdi_name_of(self.at);
    tdi_npy_field *array = (tdi_npy_field *)out->fields.data;
    array->shape = self.shape;
    out->array = array;
    out->fortran_order = self.fortran_order;
    if (out->is_pickle)
        return TDICT_OK;
    TDI_TRY(tdi_shape_check(tdi_dims_shape(&array->shape), TDI_MAX(array->item_bytes, 1)));
    int64_t bytes = tdi_numel(tdi_dims_shape(&array->shape)) * array->item_bytes;
    stored->skip = (int64_t)out->text.size;
    stored->tail = TDI_MAX(stored->full_size - stored->skip - bytes, 0);
    return TDICT_OK;
}

void tdi_npy_header_free(tdi_npy_header *header)
{
    tdi_buffer_free(&header->text);
    tdi_buffer_free(&header->strings);
    tdi_buffer_free(&header->fields);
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
