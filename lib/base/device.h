#ifndef TDI_BASE_DEVICE_H
#define TDI_BASE_DEVICE_H

#include "base/error.h"

enum { TDI_MAX_GPUS = 32, TDI_NO_GPU = -1 };

/* Whether it names a device at all. It may still not be there. */
tdict_status tdi_device_check(tdict_device device);

static inline bool tdi_same_device(tdict_device a, tdict_device b)
{
    return a.type == b.type && a.index == b.index;
}

#endif
