/* Between dicts and the bytes that MPI moves, with the layouts and buffers that a handle keeps. */
#include "mpi/communicator.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

/* Put `layout` first, in place of the one at `position`, and return a new reference. */
static tdi_layout *move_to_front(tdict_mpi *mpi, int position, tdi_layout *layout)
{
    if (mpi->layouts[position] != layout)
        tdi_layout_release(mpi->layouts[position]);
    for (; position; position--)
        mpi->layouts[position] = mpi->layouts[position - 1];
    mpi->layouts[0] = layout;
    return tdi_layout_retain(layout);
}

/* Take over a layout that has just been made. If an equal one is cached, use that instead, so that
 * a duplicate evicts nothing. */
static tdi_layout *keep(tdict_mpi *mpi, tdi_layout *made)
{
    tdi_layout *equal = tdi_known_layout(mpi, made->fingerprint);
    if (!equal)
        return move_to_front(mpi, TDI_KEPT_LAYOUTS - 1, made);
    tdi_layout_release(made);
    return equal;
}

static tdict_status find_with_span(tdict_mpi *mpi, const tdict *td, tdi_text_room room,
                                   tdi_layout **out, tdi_span *span)
{
    for (int i = 0; i < TDI_KEPT_LAYOUTS && mpi->layouts[i]; i++) {
        if (tdi_layout_is_of(mpi->layouts[i], td, room, span)) {
            *out = move_to_front(mpi, i, mpi->layouts[i]);
            return TDICT_OK;
        }
    }
    tdi_layout *made;
    TDI_TRY(tdi_layout_new(td, room, &made));
    *out = keep(mpi, made);
    tdi_layout_is_of(*out, td, room, span);
    return TDICT_OK;
}

tdict_status tdi_find_layout(tdict_mpi *mpi, const tdict *td, tdi_text_room room, tdi_layout **out)
{
    return find_with_span(mpi, td, room, out, &(tdi_span){0});
}

tdi_layout *tdi_known_layout(tdict_mpi *mpi, uint64_t fingerprint)
{
    for (int i = 0; i < TDI_KEPT_LAYOUTS && mpi->layouts[i]; i++)
        if (mpi->layouts[i]->fingerprint == fingerprint)
            return move_to_front(mpi, i, mpi->layouts[i]);
    return NULL;
}

tdict_status tdi_learn_layout(tdict_mpi *mpi, const tdi_storage *structure, int64_t bytes,
                              tdi_layout **out)
{
    tdi_layout *made;
    TDI_TRY(tdi_layout_decode(structure->base, (size_t)bytes, &made));
    *out = keep(mpi, made);
    return TDICT_OK;
}

static int64_t size_of(const tdi_storage *buffer)
{
    return buffer ? buffer->size : -1;
}

/* Kept buffers are in order of size, after any vacancies. */
tdict_status tdi_borrow_buffer(tdict_mpi *mpi, int64_t bytes, tdi_storage **out)
{
    int at = 0;
    while (at < TDI_KEPT_BUFFERS - 1 && size_of(mpi->buffers[at]) < bytes)
        at++;
    *out = mpi->buffers[at];
    for (; at; at--)
        mpi->buffers[at] = mpi->buffers[at - 1];
    mpi->buffers[0] = NULL;
    if (size_of(*out) >= bytes)
        return TDICT_OK;
    tdi_storage_drop(TDI_TAKE(*out), 1);
    return tdi_heap_new(bytes, true, out);
}

void tdi_return_buffer(tdict_mpi *mpi, tdi_storage *buffer)
{
    if (size_of(buffer) > size_of(mpi->buffers[0]))
        TDI_SWAP(buffer, mpi->buffers[0]);
    tdi_storage_drop(buffer, 1);
    for (int i = 1; i < TDI_KEPT_BUFFERS; i++)
        if (size_of(mpi->buffers[i - 1]) > size_of(mpi->buffers[i]))
            TDI_SWAP(mpi->buffers[i - 1], mpi->buffers[i]);
}

static unsigned how_to_copy(const tdi_endpoint *endpoint)
{
    return endpoint->role & TDI_REDUCES ? TDI_WITHOUT_TEXT : 0;
}

static tdict_status unpack(const tdi_endpoint *endpoint, unsigned how)
{
    return tdi_layout_unpack(endpoint->layout, endpoint->images, endpoint->dicts, endpoint->count,
                             how);
}

static tdict_status in_row(const tdi_endpoint *endpoint, size_t row, tdict_status status)
{
    if (status && endpoint->role & TDI_WHOLE)
        tdi_error_prefix("row %zu of the whole", row);
    return status;
}

/* What a message calls the dict that the layout came from. */
static const char *name_of_model(const tdi_endpoint *endpoint, int owner, char room[static 32])
{
    if (owner != endpoint->mpi->rank) {
        snprintf(room, 32, "rank %d", owner);
        return room;
    }
    return !(endpoint->role & TDI_WHOLE) ? "the source"
           : endpoint->role & TDI_SENDS  ? "row 0"
                                         : "the part";
}

/* Check each dict but those already `matched`, and keep `span` only if they all follow it. */
static tdict_status match_dicts(tdi_endpoint *endpoint, int owner, size_t matched)
{
    for (size_t i = matched; endpoint->dicts && i < endpoint->count; i++) {
        tdi_span span;
        if (!tdi_layout_is_of(endpoint->layout, endpoint->dicts[i], (tdi_text_room){0}, &span)) {
            char room[32];
            const char *name = name_of_model(endpoint, owner, room);
            TDI_TRY(
                in_row(endpoint, i, tdi_layout_check(endpoint->layout, name, endpoint->dicts[i])));
        }
        if (!i)
            endpoint->span = span;
        else if (span.storage != endpoint->span.storage ||
                 (span.image &&
                  span.image != endpoint->span.image + (int64_t)i * endpoint->layout->bytes))
            endpoint->span = (tdi_span){0};
    }
    return TDICT_OK;
}

static tdict_status open_in_buffer(tdi_endpoint *endpoint)
{
    TDI_TRY(tdi_borrow_buffer(endpoint->mpi, (int64_t)endpoint->count * endpoint->layout->bytes,
                              &endpoint->buffer));
    endpoint->images = endpoint->buffer->base;
    if (!endpoint->dicts)
        return TDICT_OK;
    if (endpoint->role & TDI_RECEIVES)
        TDI_TRY(unpack(endpoint, TDI_DRY_RUN));
    for (size_t i = 0; endpoint->role & TDI_SENDS && i < endpoint->count; i++)
        TDI_TRY(in_row(endpoint, i,
                       tdi_layout_pack(endpoint->layout, tdi_endpoint_image(endpoint, (int)i),
                                       endpoint->dicts[i], how_to_copy(endpoint))));
    return TDICT_OK;
}

/* A read-only dict goes through a buffer, so that the dry run's error names a key. Arithmetic needs
 * its alignment. */
static bool is_usable(const tdi_span *span, unsigned role)
{
    return span->image && !(role & TDI_RECEIVES && span->storage->read_only) &&
           !(role & TDI_REDUCES && (uintptr_t)span->image % sizeof(double));
}

static tdict_status open_endpoint(tdi_endpoint *endpoint, int owner, size_t matched)
{
    tdict_status status = match_dicts(endpoint, owner, matched);
    if (!status && endpoint->layout->bytes / TDI_ALIGNMENT > INT_MAX)
        status = tdi_fail(TDICT_E_LIMIT, "%" PRId64 " bytes are over the limit of 128 GiB a dict",
                          endpoint->layout->bytes);
    if (status || !is_usable(&endpoint->span, endpoint->role)) {
        endpoint->span = (tdi_span){0};
        return status ? status : open_in_buffer(endpoint);
    }
    endpoint->images = endpoint->span.image;
    tdi_storage_retain(endpoint->span.storage);
    return TDICT_OK;
}

tdict_status tdi_endpoint_open(tdi_endpoint *endpoint, tdi_layout *layout, int owner)
{
    endpoint->layout = tdi_layout_retain(layout);
    return open_endpoint(endpoint, owner, 0);
}

static tdict_status rows_are_alike(const tdi_endpoint *endpoint, tdi_text_room room, bool *alike)
{
    TDI_AUTO_LAYOUT tdi_layout *first = NULL;
    TDI_TRY(tdi_find_layout(endpoint->mpi, endpoint->dicts[0], room, &first));
    *alike = true;
    for (size_t i = 1; *alike && i < endpoint->count; i++)
        *alike = tdi_layout_is_of(first, endpoint->dicts[i], room, &(tdi_span){0});
    return TDICT_OK;
}

/* The rows of a lazy stack may need different room for their non-tensor values. A cell for each
 * element turns a single value into a list in a new dict, so it is the last resort. */
static tdict_status room_for_all(const tdi_endpoint *endpoint, tdi_text_room *room)
{
    for (size_t i = 0; i < endpoint->count; i++) {
        TDI_AUTO_LAYOUT tdi_layout *layout = NULL;
        TDI_TRY(tdi_find_layout(endpoint->mpi, endpoint->dicts[i], (tdi_text_room){0}, &layout));
        tdi_text_room_widen(room, layout->room);
    }
    bool width_will_do = true;
    if (room->per_element)
        TDI_TRY(rows_are_alike(endpoint, (tdi_text_room){.cells = room->cells}, &width_will_do));
    room->per_element = !width_will_do;
    return TDICT_OK;
}

tdict_status tdi_endpoint_open_own(tdi_endpoint *endpoint)
{
    tdi_text_room room = {0};
    if (endpoint->count > 1 && tdict_has_non_tensors(endpoint->dicts[0]))
        TDI_TRY(room_for_all(endpoint, &room));
    tdi_span span;
    TDI_TRY(find_with_span(endpoint->mpi, endpoint->dicts[0], room, &endpoint->layout, &span));
    endpoint->span = span;
    return open_endpoint(endpoint, endpoint->mpi->rank, 1);
}

tdict_status tdi_endpoint_deliver(const tdi_endpoint *endpoint)
{
    if (!(endpoint->role & TDI_RECEIVES) || !endpoint->dicts)
        return TDICT_OK;
    if (endpoint->buffer)
        return unpack(endpoint, how_to_copy(endpoint));
    tdi_span_written(&endpoint->span, (int64_t)endpoint->count * endpoint->layout->bytes);
    return TDICT_OK;
}

tdict_status tdi_endpoint_clone(const tdi_endpoint *endpoint, const tdict_place *place, tdict **out)
{
    return tdict_clone(tdi_layout_over(endpoint->layout, endpoint->images), place, out);
}

void tdi_endpoint_close(tdi_endpoint *endpoint)
{
    if (endpoint->buffer)
        tdi_return_buffer(endpoint->mpi, TDI_TAKE(endpoint->buffer));
    tdi_storage_drop(endpoint->span.storage, 1);
    tdi_layout_release(TDI_TAKE(endpoint->layout));
    endpoint->span = (tdi_span){0};
    endpoint->images = NULL;
}
