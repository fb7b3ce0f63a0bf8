// A CUDA driver with two GPUs of different kinds, which runs nothing. It is written against NVIDIA's own header, so it
// also checks the names, signatures and constants that the runtime declares for itself.
#include <cuda.h>
#include <stdlib.h>
#include <string.h>

struct CUctx_st {
  int device;
};
struct CUmod_st {
  int device;
  int image;
};
struct CUfunc_st {
  int device;
  int image;
  int shared_limit;
  char name[128];
};

static struct CUctx_st contexts[2] = {{0}, {1}};
static _Thread_local CUcontext stack[8];
static _Thread_local int depth;

int modules_loaded, maps_encoded, live_allocations, large_clusters, calls_without_context;
int uncapturable_calls;  // Those that wait or allocate, which a stream that a graph is capturing forbids.
// `sizes` are the grid's, the block's, the bytes of shared memory, and whether it is cooperative and dependent.
void (*on_launch)(const char* name, int device, int image, const unsigned* sizes, void* stream, void** params);
// Gives the number by which launches will name this machine code.
int (*on_load)(const void* image);

CUresult cuInit(unsigned flags) { return flags == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }
CUresult cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult error, const char** text) { return *text = "CUDA_ERROR_MOCK", CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char** text) { return *text = "the mock refuses", CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { return *count = 2, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char* name, int capacity, CUdevice device) {
  return strncpy(name, device == 0 ? "Mock Hopper" : "Mock Ampere", capacity), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = device == 0 ? 9 : 8; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = device == 0 ? 0 : 6; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = device == 0 ? 114 : 82; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = device == 0 ? 232448 : 101376; break;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return *context = &contexts[device], CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = stack[depth], CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) {
  if (depth == 0) return ++calls_without_context, CUDA_ERROR_INVALID_CONTEXT;
  return *device = stack[depth]->device, CUDA_SUCCESS;
}
CUresult cuCtxGetId(CUcontext context, unsigned long long* id) { return *id = 7 + context->device, CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return stack[++depth] = context, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext* context) { return *context = stack[depth--], CUDA_SUCCESS; }
CUresult cuCtxSynchronize(void) { return ++uncapturable_calls, depth == 0 ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS; }
void enter_device(int device) { cuCtxPushCurrent(&contexts[device]); }
int current_device(void) { return depth == 0 ? -1 : stack[depth]->device; }

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (depth == 0) return CUDA_ERROR_INVALID_CONTEXT;
  if (memcmp(image, "\177ELF", 4) != 0) return CUDA_ERROR_INVALID_IMAGE;
  *module = malloc(sizeof **module);
  (*module)->device = current_device();
  (*module)->image = on_load(image);
  ++modules_loaded;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = calloc(1, sizeof **function);
  (*function)->device = module->device;
  (*function)->image = module->image;
  (*function)->shared_limit = 48 * 1024;
  strncpy((*function)->name, name, sizeof(*function)->name - 1);
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) { return free(module), CUDA_SUCCESS; }

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) return large_clusters += value, CUDA_SUCCESS;
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  return function->shared_limit = value, CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** params, void** extra) {
  int cooperative = 0, dependent = 0;
  for (const CUlaunchAttribute* it = config->attrs; it != config->attrs + config->numAttrs; ++it) {
    if (it->id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) {
      cooperative = it->value.cooperative;
    } else if (it->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
      dependent = it->value.programmaticStreamSerializationAllowed;
    } else {
      return CUDA_ERROR_INVALID_VALUE;
    }
  }
  if (function->device != current_device()) return CUDA_ERROR_INVALID_HANDLE;
  if (extra || (int)config->sharedMemBytes > function->shared_limit) return CUDA_ERROR_INVALID_VALUE;
  if (cooperative && config->gridDimX > 1000) return CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE;
  const unsigned sizes[] = {config->gridDimX,       config->gridDimY,  config->gridDimZ,
                            config->blockDimX,      config->blockDimY, config->blockDimZ,
                            config->sharedMemBytes, cooperative,       dependent};
  if (on_launch) on_launch(function->name, function->device, function->image, sizes, config->hStream, params);
  return CUDA_SUCCESS;
}

static int element_bytes(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8: return 1;
    case CU_TENSOR_MAP_DATA_TYPE_UINT16:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16:
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16: return 2;
    case CU_TENSOR_MAP_DATA_TYPE_UINT32:
    case CU_TENSOR_MAP_DATA_TYPE_INT32:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT32: return 4;
    default: return 8;
  }
}

// Holds a map to the documented rules, and encodes it as: base, is bfloat16, swizzle bytes, then for each dimension
// its extent, stride and box.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* base,
                                const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* element_strides, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill fill) {
  const unsigned row = box[0] * element_bytes(type);
  const unsigned span = swizzle == CU_TENSOR_MAP_SWIZZLE_128B  ? 128
                        : swizzle == CU_TENSOR_MAP_SWIZZLE_64B ? 64
                        : swizzle == CU_TENSOR_MAP_SWIZZLE_32B ? 32
                                                               : 0;
  int is_valid = (size_t)map % 64 == 0 && (size_t)base % 16 == 0 && row % 16 == 0 && (span == 0 || row <= span) &&
                 interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE &&
                 promotion <= CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
  *map = (CUtensorMap){{(size_t)base, type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, span}};
  for (unsigned axis = 0; axis < rank; ++axis) {
    const cuuint64_t stride = axis == 0 ? element_bytes(type) : strides[axis - 1];
    is_valid &= extents[axis] >= 1 && box[axis] >= 1 && box[axis] <= 256 && element_strides[axis] == 1;
    is_valid &= axis == 0 || stride % 16 == 0;
    if (axis < 4) memcpy(&map->opaque[3 + 3 * axis], (cuuint64_t[]){extents[axis], stride, box[axis]}, 24);
  }
  ++maps_encoded;
  return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  if (depth == 0) return CUDA_ERROR_INVALID_CONTEXT;
  ++live_allocations, ++uncapturable_calls;
  return *address = (size_t)aligned_alloc(256, (bytes + 255) / 256 * 256), CUDA_SUCCESS;
}
CUresult cuMemFree(CUdeviceptr address) { return --live_allocations, free((void*)address), CUDA_SUCCESS; }
CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  return memcpy((void*)to, from, bytes), CUDA_SUCCESS;
}
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) { return memcpy(to, (void*)from, bytes), CUDA_SUCCESS; }
