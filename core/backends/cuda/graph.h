/* CUDA graphs are made by stream capture. An lk_graph is a cudaGraphExec_t. */
#pragma once

#include "device/table.h"

lk_status lk_cuda_graph_begin(lk_device *device);
lk_status lk_cuda_graph_end(lk_device *device, lk_graph **out);
lk_status lk_cuda_graph_launch(lk_device *device, lk_graph *graph);
void lk_cuda_graph_destroy(lk_device *device, lk_graph *graph);
