// Exported by Tilewright, in format 1, for sm_80. Link with -lcuda.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct CUstream_st;  // As in CUstream and cudaStream_t.

// Puts the kernel on `stream`, in this thread's CUDA context, and does not wait. The tensors are in GPU memory:
//   A: float32[n] with strides [1], read
//   B: float32[n] with strides [1], written
// Returns NULL, or a message that lasts until this thread's next call.
const char* twice(const void* A, void* B, int32_t n, struct CUstream_st* stream);

#ifdef __cplusplus
}
#endif
