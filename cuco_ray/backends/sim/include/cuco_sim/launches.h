// Kernel launches, and the templates of CUDA's host API.
#pragma once
#include <utility>

#include "numbers.h"

namespace cuco_sim {

template <class Closure> CUCO_SIM_INLINE cudaError_t submit(const Launch& how, const void* kernel, Closure closure) {
  return launch(
      how, kernel, new Closure(closure), sizeof closure, [](void* self) { (*static_cast<Closure*>(self))(); },
      [](void* self) { delete static_cast<Closure*>(self); });
}

// For a kernel whose template arguments or overload the arguments decide.
template <class Call> struct Deduced {
  Launch how;
  Call call;
  template <class... Args> CUCO_SIM_INLINE void operator()(Args... args) const {
    submit(how, nullptr, [=, call = call] { call(args...); });
  }
};

// For a kernel with one signature: the arguments are converted on the host, as by nvcc.
template <class Call, class... Params> struct Typed : Deduced<Call> {
  void (*kernel)(Params...);
  CUCO_SIM_INLINE void operator()(Params... args) const {
    submit(this->how, reinterpret_cast<const void*>(kernel), [=, kernel = kernel] { kernel(args...); });
  }
  template <class... Args>
    requires(sizeof...(Args) < sizeof...(Params))
  CUCO_SIM_INLINE void operator()(Args... args) const {
    Deduced<Call>::operator()(args...);
  }
};

struct AddressOf {
  template <class... Params> auto operator()(void (*kernel)(Params...)) const { return kernel; }
};

inline Launch configuration(dim3 grid, dim3 block, size_t shared_bytes = 0, cudaStream_t stream = nullptr) {
  return {grid, block, shared_bytes, stream};
}

inline Launch configuration(const cudaLaunchConfig_t& config) {
  Launch how{config.gridDim, config.blockDim, config.dynamicSmemBytes, config.stream};
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    const auto& [id, value] = config.attrs[i];
    if (id == cudaLaunchAttributeCooperative) how.cooperative = value.cooperative;
    if (id == cudaLaunchAttributeProgrammaticStreamSerialization)
      how.early = value.programmaticStreamSerializationAllowed;
    if (id == cudaLaunchAttributeClusterDimension) how.cluster = value.clusterDim;
  }
  return how;
}

// kernel<<<...>>>(arguments) is rewritten to launcher(..., configuration(...))(arguments).
template <class Find, class Call> auto launcher(Find find, Call call, Launch how) {
  if constexpr (requires { find(AddressOf()); })
    return [&]<class... Params>(void (*kernel)(Params...)) {
      return Typed<Call, Params...>{{how, call}, kernel};
    }(find(AddressOf()));
  else
    return Deduced<Call>{how, call};
}

template <class... Params, size_t... Index>
CUCO_SIM_INLINE cudaError_t submit_array(const Launch& how, void (*kernel)(Params...), void** args,
                                         std::index_sequence<Index...>) {
  return submit(how, reinterpret_cast<const void*>(kernel),
                [kernel, ... values = *static_cast<Params*>(args[Index])] { kernel(values...); });
}

// A kernel is cast to void* by way of this.
struct ErasedKernel {
  const void* address;

  ErasedKernel(const void* address) : address(address) {}
  template <class... Params> ErasedKernel(void (*kernel)(Params...)) : address(reinterpret_cast<const void*>(kernel)) {
    launcher_of(address, [](const Launch& how, const void* kernel, void** args) {
      return submit_array(how, reinterpret_cast<void (*)(Params...)>(kernel), args,
                          std::index_sequence_for<Params...>());
    });
  }
  operator void*() const { return const_cast<void*>(address); }
};

}  // namespace cuco_sim

template <class... Params> CUCO_SIM_INLINE cudaError_t cudaLaunchKernel(void (*kernel)(Params...), dim3 grid,
                                                                        dim3 block, void** args, size_t shared = 0,
                                                                        cudaStream_t stream = nullptr) {
  return cuco_sim::submit_array({grid, block, shared, stream}, kernel, args, std::index_sequence_for<Params...>());
}
template <class... Params>
CUCO_SIM_INLINE cudaError_t cudaLaunchCooperativeKernel(void (*kernel)(Params...), dim3 grid, dim3 block, void** args,
                                                        size_t shared = 0, cudaStream_t stream = nullptr) {
  return cuco_sim::submit_array({grid, block, shared, stream, true}, kernel, args,
                                std::index_sequence_for<Params...>());
}
CUCO_SIM_INLINE cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** args, size_t shared = 0,
                                             cudaStream_t stream = nullptr) {
  return cuco_sim::launcher_of(kernel)({grid, block, shared, stream}, kernel, args);
}
CUCO_SIM_INLINE cudaError_t cudaLaunchCooperativeKernel(const void* kernel, dim3 grid, dim3 block, void** args,
                                                        size_t shared = 0, cudaStream_t stream = nullptr) {
  return cuco_sim::launcher_of(kernel)({grid, block, shared, stream, true}, kernel, args);
}
CUCO_SIM_INLINE cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** args) {
  return cuco_sim::launcher_of(kernel)(cuco_sim::configuration(*config), kernel, args);
}
template <class... Params> CUCO_SIM_INLINE cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config,
                                                                          void (*kernel)(Params...),
                                                                          std::type_identity_t<Params>... args) {
  return cuco_sim::submit(cuco_sim::configuration(*config), reinterpret_cast<const void*>(kernel),
                          [=] { kernel(args...); });
}

template <class... Params>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Params...), cudaFuncAttribute attribute, int value) {
  return cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), attribute, value);
}
template <class... Params> cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks,
                                                                                     void (*kernel)(Params...),
                                                                                     int threads, size_t shared) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, reinterpret_cast<const void*>(kernel), threads, shared);
}

template <class Kernel> cudaError_t cudaOccupancyMaxPotentialBlockSize(int* blocks, int* threads, Kernel kernel,
                                                                       size_t shared = 0, int limit = 0) {
  int sms;
  cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0);
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, *threads = limit ? limit : 1024, shared);
  *blocks *= sms;
  return cudaSuccess;
}
template <class Kernel>
cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, Kernel kernel, const cudaLaunchConfig_t* config) {
  const cuco_sim::Launch how = cuco_sim::configuration(*config);
  int threads;
  cudaOccupancyMaxPotentialBlockSize(clusters, &threads, kernel, how.shared_bytes,
                                     how.block.x * how.block.y * how.block.z);
  *clusters /= how.cluster.x * how.cluster.y * how.cluster.z;
  return cudaSuccess;
}
// Registers and static shared memory are not known here.
template <class Kernel> cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel) {
  *attributes = {.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90};
  return cudaSuccess;
}
template <class Kernel> cudaError_t cudaFuncSetCacheConfig(Kernel, cudaFuncCache) { return cudaSuccess; }

template <class T> CUCO_SIM_INLINE cudaError_t cudaMalloc(T** pointer, size_t bytes) {
  return cudaMalloc(reinterpret_cast<void**>(pointer), bytes);
}
template <class T> CUCO_SIM_INLINE cudaError_t cudaMallocHost(T** pointer, size_t bytes) {
  return cudaMallocHost(reinterpret_cast<void**>(pointer), bytes);
}
template <class T> CUCO_SIM_INLINE cudaError_t cudaHostAlloc(T** pointer, size_t bytes, unsigned flags) {
  return cudaHostAlloc(reinterpret_cast<void**>(pointer), bytes, flags);
}
template <class T> cudaError_t cudaHostGetDevicePointer(T** device, void* host, unsigned flags) {
  return cudaHostGetDevicePointer(reinterpret_cast<void**>(device), host, flags);
}

template <class T> cudaError_t cudaGetSymbolSize(size_t* bytes, const T&) {
  *bytes = sizeof(T);
  return cudaSuccess;
}
template <class T> cudaError_t cudaGetSymbolAddress(void** pointer, const T& symbol) {
  *pointer = const_cast<void*>(static_cast<const volatile void*>(&symbol));
  return cudaSuccess;
}
template <class T> CUCO_SIM_INLINE cudaError_t cudaMemcpyToSymbol(const T& symbol, const void* from, size_t bytes,
                                                                  size_t offset = 0,
                                                                  cudaMemcpyKind kind = cudaMemcpyHostToDevice) {
  return cudaMemcpy((char*)&symbol + offset, from, bytes, kind);
}
template <class T> CUCO_SIM_INLINE cudaError_t cudaMemcpyToSymbolAsync(const T& symbol, const void* from, size_t bytes,
                                                                       size_t offset = 0,
                                                                       cudaMemcpyKind kind = cudaMemcpyHostToDevice,
                                                                       cudaStream_t stream = nullptr) {
  return cudaMemcpyAsync((char*)&symbol + offset, from, bytes, kind, stream);
}
template <class T> CUCO_SIM_INLINE cudaError_t cudaMemcpyFromSymbol(void* to, const T& symbol, size_t bytes,
                                                                    size_t offset = 0,
                                                                    cudaMemcpyKind kind = cudaMemcpyDeviceToHost) {
  return cudaMemcpy(to, (const char*)&symbol + offset, bytes, kind);
}
