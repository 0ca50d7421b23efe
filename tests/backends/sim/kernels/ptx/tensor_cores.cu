// Products of small integers, which every type holds exactly, by mma and by wgmma with each layout of its operands.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "ptx.cuh"

__device__ int left(int row, int k) { return (3 * row + 5 * k) % 7 - 3; }
__device__ int right(int col, int k) { return (col + col / 8 + k * k) % 5 - 2; }

// Sum i of a thread, as mma and wgmma deal them out.
__device__ void check_sum(float sum, int i, int depth, int sign = 1) {
  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + (i & 2) * 4, col = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
  int expected = 0;
  for (int k = 0; k < depth; ++k) expected += left(row, k) * right(col, k);
  assert(sum == sign * expected);
}

template <class T> __device__ void fill(char* tile, int rows, int (*value)(int, int), auto place) {
  constexpr int depth = 32 / sizeof(T);
  __syncthreads();
  for (int i = threadIdx.x; i < rows * depth; i += blockDim.x)
    *reinterpret_cast<T*>(tile + place(i / depth, i % depth)) = T(float(value(i / depth, i % depth)));
  PTX("fence.proxy.async");  // race: wgmma reads .* no proxy fence
  __syncthreads();
}

#define OPERANDS(constraint, d) constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3])

template <class T, class Sum> __device__ void by_mma(char* a, char* b, auto multiply) {
  const auto dense = [](int row, int k) { return row * 32 + k * sizeof(T); };
  fill<T>(a, 64, left, dense), fill<T>(b, 8, right, dense);
  const int lane = threadIdx.x % 32;
  unsigned x[4], y[2];
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : OPERANDS("=r", x) : "r"(shared(a + (threadIdx.x / 32 * 16 + lane % 16) * 32 + lane / 16 * 16)) : "memory");
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(y[0]), "=r"(y[1]) : "r"(shared(b + lane % 8 * 32 + lane / 8 % 2 * 16)) : "memory");
  Sum d[4] = {};
  multiply(d, x, y);
  for (int i = 0; i < 4; ++i) check_sum(d[i], i, 32 / sizeof(T));
}
#define MMA(shape, constraint)                                                                                   \
  [](auto& d, auto& x, auto& y) {                                                                                \
    asm("mma.sync.aligned." shape " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"             \
        : OPERANDS(constraint, d) : OPERANDS("r", x), "r"(y[0]), "r"(y[1]));                                     \
  }

// Eight rows of `swizzle` bytes make an atom. Atoms lie 1024 bytes apart one way, and `leading` bytes the other.
template <class T, int Swizzle, bool Transposed> struct Layout {
  static constexpr int span = Swizzle ? Swizzle : 16, leading = Transposed && Swizzle ? 2048 : 128;
  __device__ int operator()(int row, int k) const {
    const int bytes = (Transposed ? row : k) * sizeof(T), line = Transposed ? k : row;
    const bool by_stride = Transposed && !Swizzle;
    const int plain = line % 8 * span + bytes % span + line / 8 * (by_stride ? leading : 1024) + bytes / span * (by_stride ? 1024 : leading);
    return plain ^ (plain >> 7) % (span / 16) << 4;
  }
  __device__ uint64_t descriptor(const char* tile) const {
    return shared(tile) % (1 << 18) >> 4 | leading << 12 | 64ull << 32 | uint64_t(Swizzle ? 3 - Swizzle / 64 : 0) << 62;
  }
};

template <class T, int Swizzle, bool Transposed> __device__ void by_wgmma(char* a, char* b) {
  const Layout<T, Swizzle, Transposed> layout;
  fill<T>(a, 64, left, layout), fill<T>(b, 16, right, layout);
  float d[2][4];
  PTX("wgmma.fence.sync.aligned");
#define WGMMA(shape, rest)                                                                                       \
  asm volatile("{.reg .pred p; setp.ne.u32 p, 0, 0; wgmma.mma_async.sync.aligned." shape                         \
               " {%0, %1, %2, %3, %4, %5, %6, %7}, %8, %9, p, -1, 1" rest ";}"                                   \
               : OPERANDS("=f", d[0]), OPERANDS("=f", d[1]) : "l"(layout.descriptor(a)), "l"(layout.descriptor(b)), "n"(int(Transposed)))
  if constexpr (sizeof(T) == 1) WGMMA("m64n16k32.f32.e4m3.e4m3", "");
  else if constexpr (sizeof(T) == 2) WGMMA("m64n16k16.f32.f16.f16", ", %10, %10");
  else WGMMA("m64n16k8.f32.tf32.tf32", "");
  PTX("wgmma.commit_group.sync.aligned");
  PTX("wgmma.wait_group.sync.aligned 0");  // race: wgmma
  asm volatile("" : OPERANDS("+f", d[0]), OPERANDS("+f", d[1])::"memory");
  for (int i = 0; i < 8; ++i) check_sum(d[i / 4][i % 4], i, 32 / sizeof(T), -1);
}

__global__ void check() {
  __shared__ __align__(1024) char a[8192], b[8192];
  by_mma<__nv_bfloat16, float>(a, b, MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f"));
  by_mma<float, float>(a, b, MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f"));
  by_mma<int8_t, int>(a, b, MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r"));
  by_wgmma<__half, 0, false>(a, b), by_wgmma<__half, 0, true>(a, b), by_wgmma<__half, 32, true>(a, b);
  by_wgmma<__half, 128, true>(a, b), by_wgmma<__nv_fp8_e4m3, 64, false>(a, b), by_wgmma<float, 32, false>(a, b);
}

struct Kernel : Launches<scale_push> {
  using Launches::Launches;
  void step(Context& ctx) {
    check<<<1, 128, 0, ctx.stream>>>();
    Launches::step(ctx);
  }
};
CUCO_KERNEL(Kernel)
