/* The names of devices. */
#include "base/device.h"

#include <string.h>
#include <tdict/memory.h>

#define TEN_GPUS(tens)                                                                             \
    "cuda:" tens "0", "cuda:" tens "1", "cuda:" tens "2", "cuda:" tens "3", "cuda:" tens "4",      \
        "cuda:" tens "5", "cuda:" tens "6", "cuda:" tens "7", "cuda:" tens "8", "cuda:" tens "9"

static const char *const gpu_names[TDI_MAX_GPUS] = {TEN_GPUS(""), TEN_GPUS("1"), TEN_GPUS("2"),
                                                    "cuda:30", "cuda:31"};

static const char *name_of(tdict_device device)
{
    if (device.type == TDICT_CUDA)
        return (uint32_t)device.index < TDI_MAX_GPUS ? gpu_names[device.index] : NULL;
    if (device.index)
        return NULL;
    return device.type == TDICT_CPU ? "cpu" : device.type == TDICT_RAM ? "ram" : NULL;
}

tdict_status tdi_device_check(tdict_device device)
{
    if (!name_of(device))
        return tdi_fail(TDICT_E_UNSUPPORTED, "device type %d with index %d is not supported",
                        (int)device.type, device.index);
    return TDICT_OK;
}

const char *tdict_device_name(tdict_device device)
{
    const char *name = name_of(device);
    return name ? name : "invalid";
}

tdict_status tdict_device_from_name(const char *name, tdict_device *out)
{
    TDI_REQUIRE(name);
    TDI_REQUIRE(out);
    const char *wanted = strcmp(name, "cuda") == 0 ? gpu_names[0] : name;
    for (tdict_device it = {0}; it.type <= TDICT_RAM; it.type++, it.index = 0)
        for (; name_of(it); it.index++)
            if (strcmp(name_of(it), wanted) == 0)
                return *out = it, TDICT_OK;
    return tdi_fail(TDICT_E_ARG, "'%s' is not a device: expected cpu, ram, cuda, or cuda:0 to %s",
                    name, gpu_names[TDI_MAX_GPUS - 1]);
}
