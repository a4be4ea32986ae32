/* Checking and comparing devices. */
#ifndef TDI_BASE_DEVICE_H
#define TDI_BASE_DEVICE_H

#include "base/error.h"

enum { TDI_MAX_GPUS = 32, TDI_NO_GPU = -1 };

/* Fails unless `device` is well-formed. Whether it is present is not checked. */
tdict_status tdi_device_check(tdict_device device);

static inline bool tdi_same_device(tdict_device a, tdict_device b)
{
    return a.type == b.type && a.index == b.index;
}

#endif
