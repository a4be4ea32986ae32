/* The ranks as an optimizer's process group. */
#include "base/random.h"
#include "mpi/communicator.h"
#include "train/optimizer/process_group.h"

#include <string.h>

static const tdi_mpi_header stepping = {.call = TDI_OPTIMIZER_STEP};

static int line_length(const char *line)
{
    return (int)strcspn(line, "\t\n");
}

static tdict_status compare_terms(const char *ours, const char *first)
{
    size_t line = 0;
    for (size_t at = 0; ours[at] == first[at]; at++) {
        if (!ours[at])
            return TDICT_OK;
        line = ours[at] == '\n' ? at + 1 : line;
    }
    return tdi_fail(TDICT_E_STATE, "the optimizer has %.*s, where rank 0's has %.*s",
                    line_length(ours + line), ours + line, line_length(first + line), first + line);
}

static tdict_status find_difference(tdict_mpi *mpi, const tdi_buffer *terms)
{
    int64_t bytes = mpi->headers[0].structure_bytes + 1;
    TDI_AUTO_FREE char *copy = mpi->rank ? malloc((size_t)bytes) : NULL;
    char *first = mpi->rank ? copy : terms->data;
    TDI_TRY(tdi_handshake(mpi, stepping, first ? TDICT_OK : tdi_no_memory()));
    TDI_TRY(TDI_MPI(MPI_Bcast, first, (int)bytes, MPI_CHAR, 0, mpi->comm));
    return tdi_handshake(mpi, stepping, first ? compare_terms(terms->data, first) : TDICT_OK);
}

static tdict_status agree(const tdi_process_group *group, tdict_status ready,
                          const tdi_buffer *terms)
{
    tdict_mpi *mpi = group->context;
    tdi_mpi_header header = stepping;
    if (ready)
        return tdi_handshake(mpi, header, ready);
    header.fingerprint = tdi_fingerprint(terms->data, terms->size);
    header.structure_bytes = (int64_t)terms->size;
    TDI_TRY(tdi_handshake(mpi, header, TDICT_OK));
    return tdi_all_have_layout(mpi, header.fingerprint) ? TDICT_OK : find_difference(mpi, terms);
}

static tdict_status all_reduce(const tdi_process_group *group, float *values, int64_t count)
{
    return tdi_all_reduce(group->context, (char *)values, count, TDICT_FLOAT32, TDICT_REDUCE_SUM);
}

tdict_status tdict_mpi_optimizer_step(tdict_mpi *mpi, tdict_optimizer *optimizer,
                                      const tdict *gradients, tdict_step_info *info)
{
    TDI_TRY(tdi_mpi_check(mpi));
    return tdi_step_in_group(optimizer, gradients,
                             &(tdi_process_group){mpi->size, agree, all_reduce, mpi}, info);
}
