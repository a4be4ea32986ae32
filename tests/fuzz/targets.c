/* The fuzz targets: how each lays its input out, and what it tries on that. */
#include "fuzz.h"

#include <limits.h>

/* Each has its seeds in the directory of that name in corpus/. */
const target targets[] = {
    {"consolidated", as_consolidated, try_dict},
    {"json", as_it_is, try_json},
    {"memmap", as_directory, try_dict},
    {"native", as_native, try_dict},
    {"npy", as_npy, try_dict},
    {"npz", as_archive, try_dict},
    {"replay", as_native, try_replay},
    {"safetensors", as_safetensors, try_dict},
    {"shards", as_directory, try_dict},
    {"snapshot", as_snapshot, try_dict},
    {"snapshot_image", as_compressed_native, try_dict},
    {"tdz", as_archive, try_dict},
    {"torchrl", as_directory, try_replay},
    {"zip", as_it_is, try_dict},
};

const int target_count = sizeof targets / sizeof *targets;

bool run_target(const target *self, const void *data, size_t size, uint32_t choice,
                const char *scratch)
{
    char path[PATH_MAX], spare_path[PATH_MAX];
    snprintf(path, sizeof path, "%s/input", scratch);
    snprintf(spare_path, sizeof spare_path, "%s/spare", scratch);
    TDI_BUFFER(input);
    tdi_buffer_append(&input, size ? data : "", size);
    EXPECT(input.data, "no memory for the input");
    self->lay_out(&input, path);
    bool accepted = self->accepts(&(trial){path, spare_path, choice});
    remove_all(path);
    remove_all(spare_path);
    return accepted;
}
