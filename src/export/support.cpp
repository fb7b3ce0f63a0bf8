#include "export/support.h"

namespace tw::exporting {

const std::string_view kSupport = R"C(#include <cuda.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TW_HELPER static inline __attribute__((unused))
#define TW_TRY(call) do { const char* tw_error = (call); if (tw_error) return tw_error; } while (0)

static __thread char tw_message[512];

TW_HELPER const char* tw_driver(CUresult status, const char* doing) {
  const char* text = "an unknown error";
  if (status == CUDA_SUCCESS) return NULL;
  cuGetErrorString(status, &text);
  snprintf(tw_message, sizeof tw_message, "%s failed: %s", doing, text ? text : "an unknown error");
  return tw_message;
}

// Sizes. Division rounds down, as in Python.

static __thread bool tw_divided_by_zero;

TW_HELPER int64_t tw_trunc_div(int64_t a, int64_t b) { return b == 0 ? (tw_divided_by_zero = true, 0) : a / b; }
TW_HELPER int64_t tw_trunc_mod(int64_t a, int64_t b) { return a - tw_trunc_div(a, b) * b; }
TW_HELPER int64_t tw_div(int64_t a, int64_t b) {
  return tw_trunc_div(a, b) - (tw_trunc_mod(a, b) != 0 && (a < 0) != (b < 0));
}
TW_HELPER int64_t tw_mod(int64_t a, int64_t b) { return a - tw_div(a, b) * b; }
TW_HELPER int64_t tw_min(int64_t a, int64_t b) { return a < b ? a : b; }
TW_HELPER int64_t tw_max(int64_t a, int64_t b) { return a < b ? b : a; }

// The bytes of a tensor, whose last element lies `last` elements after its first.
TW_HELPER int64_t tw_bytes(bool has_elements, int64_t last, int bits) {
  return has_elements ? ((last + 1) * bits + 7) / 8 : 0;
}
TW_HELPER int64_t tw_padded(int64_t bytes) { return (bytes + 255) / 256 * 256; }
TW_HELPER bool tw_starts_on(const void* address, int bytes) { return (uintptr_t)address % bytes == 0; }
TW_HELPER bool tw_apart(const void* a, int64_t a_bytes, const void* b, int64_t b_bytes) {
  return a_bytes == 0 || b_bytes == 0 || (uintptr_t)a + a_bytes <= (uintptr_t)b ||
         (uintptr_t)b + b_bytes <= (uintptr_t)a;
}

// The calling thread's context, and its GPU.

typedef struct {
  unsigned long long context;  // Unlike its address, the number of a destroyed context is never reused.
  int major, minor, sm_count;
} tw_gpu;

TW_HELPER const char* tw_find_gpu(tw_gpu* gpu) {
  static __thread tw_gpu last;
  CUcontext context = NULL;
  CUdevice device = 0;
  const char* doing = "reading the GPU's properties";
  if (cuCtxGetCurrent(&context) != CUDA_SUCCESS || context == NULL) {
    return "this thread has no CUDA context: call cudaSetDevice or cuCtxSetCurrent first";
  }
  TW_TRY(tw_driver(cuCtxGetId(context, &gpu->context), doing));
  if (last.sm_count == 0 || last.context != gpu->context) {
    TW_TRY(tw_driver(cuCtxGetDevice(&device), doing));
    TW_TRY(tw_driver(cuDeviceGetAttribute(&gpu->major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device), doing));
    TW_TRY(tw_driver(cuDeviceGetAttribute(&gpu->minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device), doing));
    TW_TRY(tw_driver(cuDeviceGetAttribute(&gpu->sm_count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device), doing));
    last = *gpu;
  }
  *gpu = last;
  return NULL;
}

TW_HELPER const char* tw_other_gpu(const tw_gpu* gpu, const char* exported) {
  snprintf(tw_message, sizeof tw_message, "%s, and this GPU is sm_%d%d: export it for that too", exported, gpu->major,
           gpu->minor);
  return tw_message;
}

// Machine code is loaded once in each context and never unloaded, since a captured graph may still launch it.

typedef struct {
  const char* name;
  unsigned threads[3];
  int shared_bytes;
  bool cooperative, dependent, has_large_clusters;
} tw_kernel;

typedef struct tw_module {
  struct tw_module* next;
  unsigned long long context;
  CUfunction* functions;
} tw_module;

typedef struct {
  const unsigned char* code;
  const tw_kernel* kernels;
  int kernel_count;
  tw_module* modules;
} tw_image;

TW_HELPER const char* tw_load_functions(const tw_image* image, CUfunction* functions) {
  CUmodule module = NULL;
  TW_TRY(tw_driver(cuModuleLoadData(&module, image->code), "loading the machine code"));
  for (int i = 0; i < image->kernel_count; ++i) {
    const tw_kernel* kernel = &image->kernels[i];
    CUresult status = cuModuleGetFunction(&functions[i], module, kernel->name);
    if (status == CUDA_SUCCESS) {
      status = cuFuncSetAttribute(functions[i], CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel->shared_bytes);
    }
    if (status == CUDA_SUCCESS && kernel->has_large_clusters) {
      status = cuFuncSetAttribute(functions[i], CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
    }
    if (status == CUDA_SUCCESS) continue;
    cuModuleUnload(module);
    return tw_driver(status, "reserving what the kernel needs (export it for this very GPU)");
  }
  return NULL;
}

TW_HELPER const char* tw_load(tw_image* image, const tw_gpu* gpu, const CUfunction** functions) {
  static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  const char* error = NULL;
  pthread_mutex_lock(&mutex);
  tw_module* module = image->modules;
  while (module != NULL && module->context != gpu->context) module = module->next;
  if (module == NULL) {
    module = (tw_module*)malloc(sizeof *module + image->kernel_count * sizeof(CUfunction));
    error = module != NULL ? tw_load_functions(image, (CUfunction*)(module + 1)) : "there is no memory left";
    if (error == NULL) {
      module->next = image->modules;
      module->context = gpu->context;
      module->functions = (CUfunction*)(module + 1);
      image->modules = module;
    } else {
      free(module);
    }
  }
  if (error == NULL) *functions = module->functions;
  pthread_mutex_unlock(&mutex);
  return error;
}

// Launching.

typedef struct {
  int type, swizzle;
  unsigned rank;
  int64_t extents[5], byte_strides[4];
  cuuint32_t box[5];
} tw_tiling;

TW_HELPER const char* tw_encode(CUtensorMap* map, const void* base, const tw_tiling* tiling, const char* doing) {
  const cuuint32_t ones[5] = {1, 1, 1, 1, 1};
  memset(map, 0, sizeof *map);
  for (unsigned axis = 0; axis < tiling->rank; ++axis) {
    if (tiling->extents[axis] <= 0) return NULL;  // There is no element to copy, and no such map.
  }
  return tw_driver(
      cuTensorMapEncodeTiled(map, (CUtensorMapDataType)tiling->type, tiling->rank, (void*)(uintptr_t)base,
                             (const cuuint64_t*)tiling->extents, (const cuuint64_t*)tiling->byte_strides, tiling->box,
                             ones, CU_TENSOR_MAP_INTERLEAVE_NONE, (CUtensorMapSwizzle)tiling->swizzle,
                             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
      doing);
}

TW_HELPER bool tw_has_blocks(const int64_t* grid) { return grid[0] > 0 && grid[1] > 0 && grid[2] > 0; }

TW_HELPER const char* tw_check_grid(const tw_kernel* kernel, const int64_t* grid) {
  if (!tw_has_blocks(grid) || (grid[0] <= INT32_MAX && grid[1] <= 65535 && grid[2] <= 65535)) return NULL;
  snprintf(tw_message, sizeof tw_message,
           "kernel %s has a grid of (%lld, %lld, %lld) blocks, but a GPU allows (2147483647, 65535, 65535)",
           kernel->name, (long long)grid[0], (long long)grid[1], (long long)grid[2]);
  return tw_message;
}

TW_HELPER const char* tw_launch(const tw_kernel* kernel, CUfunction function, const int64_t* grid, void** params,
                                CUstream stream) {
  CUlaunchAttribute attributes[2];
  CUlaunchConfig config;
  if (!tw_has_blocks(grid)) return NULL;
  memset(attributes, 0, sizeof attributes);
  memset(&config, 0, sizeof config);
  if (kernel->cooperative) {
    attributes[config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
    attributes[config.numAttrs++].value.cooperative = 1;
  }
  if (kernel->dependent) {
    attributes[config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[config.numAttrs++].value.programmaticStreamSerializationAllowed = 1;
  }
  config.gridDimX = (unsigned)grid[0], config.gridDimY = (unsigned)grid[1], config.gridDimZ = (unsigned)grid[2];
  config.blockDimX = kernel->threads[0], config.blockDimY = kernel->threads[1], config.blockDimZ = kernel->threads[2];
  config.sharedMemBytes = (unsigned)kernel->shared_bytes;
  config.hStream = stream;
  config.attrs = attributes;
  return tw_driver(cuLaunchKernelEx(&config, function, params, NULL), "launching the kernel");
}
)C";

}  // namespace tw::exporting
