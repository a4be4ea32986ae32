#ifndef TDI_TORCHRL_H
#define TDI_TORCHRL_H

#include <tdict/replay.h>

/* Read the directory that TorchRL's ReplayBuffer.dumps() writes. */
tdict_status tdi_torchrl_load(const char *path, const tdict_place *place, tdict_replay **out);

#endif
