// Calls an exported GEMM with no Python, and with nothing of CUDA but the driver. The Makefile beside this builds it.
#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "gemm.h"

namespace {

constexpr int kN = 512, kK = 256;  // As in the Makefile. M is given at each call.

void check(const char* error) {
  if (error == nullptr) return;
  std::fprintf(stderr, "%s\n", error);
  std::exit(1);
}

void check(CUresult status) { check(status == CUDA_SUCCESS ? nullptr : "a call of the CUDA driver failed"); }

/// Small whole numbers, so that every sum is exact.
int element(size_t index) { return static_cast<int>(index * 2654435761U >> 13 & 0xffff) % 5 - 2; }

/// The elements from `first` on, as bfloat16.
CUdeviceptr upload(size_t first, size_t count) {
  constexpr uint16_t kBits[] = {0xc000, 0xbf80, 0, 0x3f80, 0x4000};
  std::vector<uint16_t> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = kBits[element(first + i) + 2];
  CUdeviceptr memory = 0;
  check(cuMemAlloc(&memory, count * sizeof(uint16_t)));
  check(cuMemcpyHtoD(memory, values.data(), count * sizeof(uint16_t)));
  return memory;
}

void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

/// `skip` moves A off its 16-byte boundary, which the exported function notices.
void multiply(int m, size_t skip) {
  const size_t b_first = m * kK + skip;
  const CUdeviceptr a = upload(0, b_first), b = upload(b_first, kN * kK);
  std::vector<float> result(m * kN);
  CUdeviceptr c = 0;
  check(cuMemAlloc(&c, result.size() * sizeof(float)));

  check(gemm(pointer(a + skip * sizeof(uint16_t)), pointer(b), pointer(c), m, /*stream=*/nullptr));

  check(cuMemcpyDtoH(result.data(), c, result.size() * sizeof(float)));
  for (int i = 0; i < m * kN; ++i) {
    int sum = 0;
    for (int k = 0; k < kK; ++k) sum += element(skip + i / kN * kK + k) * element(b_first + i % kN * kK + k);
    if (result[i] != static_cast<float>(sum)) check("the product is wrong");
  }
  for (const CUdeviceptr memory : {a, b, c}) check(cuMemFree(memory));
}

}  // namespace

int main() {
  CUdevice device = 0;
  CUcontext context = nullptr;
  check(cuInit(0));
  check(cuDeviceGet(&device, 0));
  check(cuDevicePrimaryCtxRetain(&context, device));
  check(cuCtxPushCurrent(context));
  multiply(300, 0);
  multiply(77, 1);
  std::puts("The exported GEMM agrees with the CPU.");
}
