/* This transport runs collectives between GPUs. It is part of the CUDA plug-in, if NCCL was found. */
#pragma once

#include "comm/transport.h"

extern const lk_transport lk_nccl_transport;
