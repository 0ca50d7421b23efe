// Sums and broadcasts carried out by the NVLink switch.
// Use it only where ctx.multimem says that NCCL offers it. Make a Multimem a member of the Kernel, and pass it by value.
// Its calls are loads and stores like any other to a peer's memory: round.await(group, channel.all()) comes before them,
// and a signal or close() publishes the stores. The switch chooses the order of a sum, so for equal bits on all ranks,
// let one rank sum each element and store it.
#pragma once
#include <cuco_ray/channel_memory.cuh>

namespace cuco_ray {

class Multimem {
 public:
  template <class T> static constexpr bool sums = std::is_same_v<T, float> || std::is_same_v<T, fp16> || std::is_same_v<T, bf16>;

  // Collective.
  explicit Multimem(Context& ctx) {
    if (!ctx.multimem) throw std::runtime_error("NCCL offers no multimem here: load from and store to each peer instead");
    ncclDevCommRequirements needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    needs.lsaMultimem = true;
    detail::require(ncclDevCommCreate(ctx.comm, &needs, &comm_), "ncclDevCommCreate");
  }

  // Adds up the team's 16 bytes at `first`, which is aligned to 16. Narrow floats are summed in float32.
  template <class T> __device__ __forceinline__ uint4 sum(Buffer<T> first) const {
    static_assert(sums<T>, "multimem sums float, __half and __nv_bfloat16");
    uint4 total{};
#if __CUDA_ARCH__ >= 900
#define CUCO_LOAD_SUM(TYPE)                                                              \
  asm volatile("multimem.ld_reduce.relaxed.sys.global.add" TYPE " {%0, %1, %2, %3}, [%4];" \
               : "=r"(total.x), "=r"(total.y), "=r"(total.z), "=r"(total.w) : "l"(address(first)) : "memory")
    if constexpr (std::is_same_v<T, float>) CUCO_LOAD_SUM(".v4.f32");
    else if constexpr (std::is_same_v<T, __half>) CUCO_LOAD_SUM(".acc::f32.v4.f16x2");
    else CUCO_LOAD_SUM(".acc::f32.v4.bf16x2");
#undef CUCO_LOAD_SUM
#endif
    return total;
  }

  // Writes 16 bytes at `first`, which is aligned to 16, on every rank of the team.
  template <class T> __device__ __forceinline__ void store(Buffer<T> first, uint4 value) const {
#if __CUDA_ARCH__ >= 900  // on older GPUs the constructor has refused
    asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};"
                 ::"l"(address(first)), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w) : "memory");
#endif
  }

 private:
  ncclDevComm comm_;

  template <class T> __device__ __forceinline__ void* address(Buffer<T> buffer) const {
    return ncclGetLsaMultimemPointer(buffer.window, buffer.offset, comm_);
  }
};

}  // namespace cuco_ray
