/* The runtime as the Lua module sees it. None of this is public: other programs use lockstep.h.
 *
 * Call lk_init first, and call the runtime from one thread at a time. A function that can fail returns an
 * lk_status and leaves a message for lk_error_message. Arguments are borrowed and results are owned; the
 * variable that takes a tensor result must hold NULL or a tensor, which is then released. Dimensions and
 * positions count from 0. */
#pragma once

#include "autograd/autograd.h"
#include "base/random.h"
#include "base/threads.h"
#include "comm/collective.h"
#include "comm/gradient.h"
#include "ddp/reducer.h"
#include "device/device.h"
#include "io/idx.h"
#include "io/npy.h"
#include "io/npz.h"
#include "io/safetensors.h"
#include "io/tokens.h"
#include "launch/launch.h"
#include "ops/arithmetic.h"
#include "ops/attention.h"
#include "ops/autocast.h"
#include "ops/channel.h"
#include "ops/convolution.h"
#include "ops/copy.h"
#include "ops/create.h"
#include "ops/elementwise.h"
#include "ops/embedding.h"
#include "ops/index.h"
#include "ops/join.h"
#include "ops/loss.h"
#include "ops/mask.h"
#include "ops/matmul.h"
#include "ops/multinomial.h"
#include "ops/op.h"
#include "ops/pad.h"
#include "ops/pooling.h"
#include "ops/random.h"
#include "ops/rearrange.h"
#include "ops/reduce.h"
#include "ops/row_norm.h"
#include "ops/scan.h"
#include "ops/slice.h"
#include "ops/softmax.h"
#include "ops/sort.h"
#include "ops/statistics.h"
#include "ops/view.h"
#include "optim/optimizer.h"
#include "tensor/tensor.h"
#include "world/world.h"

LK_BEGIN_C

/* Registers the built-in back ends and joins the job. Later calls do nothing. */
lk_status lk_init(void);
const char *lk_version(void);
/* For people to read: what built the runtime, and what it has been loaded with. */
const char *lk_compiler_version(void);
const char *lk_library_versions(void);

LK_END_C
