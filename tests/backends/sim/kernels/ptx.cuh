// One-line wrappers, as tuned kernels have them.
#pragma once
#include "common.cuh"

#define PTX(text, ...) asm volatile(text ";" ::__VA_ARGS__ : "memory")

__device__ inline unsigned shared(const void* pointer) { return __cvta_generic_to_shared(pointer); }
__device__ inline void init(uint64_t& barrier, int count) { PTX("mbarrier.init.shared::cta.b64 [%0], %1", "r"(shared(&barrier)), "r"(count)); }
__device__ inline void arrive(uint64_t& barrier) { PTX("mbarrier.arrive.shared::cta.b64 _, [%0]", "r"(shared(&barrier))); }
__device__ inline void expect(uint64_t& barrier, int bytes) {
  PTX("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1", "r"(shared(&barrier)), "r"(bytes));
}
__device__ inline void wait(uint64_t& barrier, int parity) {
  asm volatile("{\n"
               ".reg .pred P1;\n"
               "LAB_WAIT:\n"
               "mbarrier.try_wait.parity.shared::cta.b64 P1, [%0], %1;\n"
               "@P1 bra DONE;\n"
               "bra LAB_WAIT;\n"
               "DONE:\n"
               "}" ::"r"(shared(&barrier)), "r"(parity) : "memory");
}
