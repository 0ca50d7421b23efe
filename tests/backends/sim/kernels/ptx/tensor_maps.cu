// A swizzled box that overhangs its tensor is loaded, stored, and added to itself.
#include <cuda.h>

#include "ptx.cuh"

constexpr int rows = 12, cols = 40;

__global__ void check(Step s, const __grid_constant__ CUtensorMap from, const __grid_constant__ CUtensorMap to) {
  __shared__ __align__(1024) float box[8][32];
  __shared__ uint64_t landed;
  const float *x = s.x.as<float>(), *stored = s.scratch.as<float>();
  if (threadIdx.x == 0) {
    init(landed, 1);
    PTX("fence.proxy.async");
    expect(landed, sizeof box);
    PTX("cp.async.bulk.tensor.2d.shared::cluster.global.tile.mbarrier::complete_tx::bytes [%0], [%1, {16, 6}], [%2]",
        "r"(shared(box)), "l"(&from), "r"(shared(&landed)));
  }
  __syncthreads();
  wait(landed, 0);
  const int row = threadIdx.x / 32, col = threadIdx.x % 32, place = (6 + row) * cols + 16 + col;
  const bool inside = 6 + row < rows && 16 + col < cols;
  assert(box[row][col ^ row * 4] == (inside ? x[place] : 0));
  if (threadIdx.x == 0) {
    PTX("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {16, 6}], [%1]", "l"(&to), "r"(shared(box)));
    PTX("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0");
    PTX("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.tile.bulk_group [%0, {16, 6}], [%1]", "l"(&to), "r"(shared(box)));
    PTX("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0");
  }
  __syncthreads();
  assert(!inside || stored[place] == 2 * x[place]);
}

CUtensorMap map_of(void* data) {
  void* encode;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault);
  const cuuint64_t sizes[] = {cols, rows}, strides[] = {4 * cols};
  const cuuint32_t box[] = {32, 8}, steps[] = {1, 1};
  CUtensorMap map;
  reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(encode)(
      &map, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 2, data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

struct Kernel : Launches<scale_push> {
  using Launches::Launches;
  void step(Context& ctx) {
    check<<<1, 256, 0, ctx.stream>>>(s, map_of(s.x.data), map_of(s.scratch.data));
    Launches::step(ctx);
  }
};
CUCO_KERNEL(Kernel)
