// The kernel contract. docs/kernels.md has the rules that a step must keep.
#pragma once
#include <cstddef>
#include <cstdint>
#include <cuda_runtime.h>
#include <nccl.h>
#include <nccl_device.h>

#include <cuco_ray/context.cuh>
#include <cuco_ray/directive.cuh>
#include <cuco_ray/watchdog.cuh>

namespace cuco_ray::detail {

template <class Kernel> void prepare(Kernel& kernel, Context& ctx) {
  if constexpr (requires { kernel.prepare(ctx); }) kernel.prepare(ctx);
}

}  // namespace cuco_ray::detail

#define CUCO_EXPORT extern "C" __attribute__((visibility("default")))

// Type has a constructor and step(Context&). prepare(Context&), which follows each change of the
// constant inputs, and a destructor are optional.
#define CUCO_KERNEL(Type)                                                                                \
  CUCO_EXPORT void* cuco_create(cuco_ray::Context& ctx) { return new Type(ctx); }                        \
  CUCO_EXPORT void cuco_prepare(void* self, cuco_ray::Context& ctx) {                                    \
    cuco_ray::detail::prepare(*static_cast<Type*>(self), ctx);                                           \
  }                                                                                                      \
  CUCO_EXPORT void cuco_step(void* self, cuco_ray::Context& ctx) { static_cast<Type*>(self)->step(ctx); } \
  CUCO_EXPORT void cuco_destroy(void* self) { delete static_cast<Type*>(self); }
