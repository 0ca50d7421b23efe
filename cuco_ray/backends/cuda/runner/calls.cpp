// A kernel's calls to CUDA, NCCL and cuBLAS arrive here first, which is how the contract is enforced by name.
#include <cublasLt.h>
#include <cublas_v2.h>
#include <cstring>
#include <dlfcn.h>
#include <nccl_device.h>

#include "instance.h"

namespace {

// cuBLAS is loaded only for kernels that use it: it adds seconds to the start of a process.
void* find_function(const char* name) {
  if (strncmp(name, "cublas", 6)) return dlsym(RTLD_DEFAULT, name);
  return dlsym(dlopen(cat("libcublas.so.", CUBLAS_VER_MAJOR).c_str(), RTLD_NOW), name);
}
#define REAL(name) reinterpret_cast<decltype(&name)>(find_function(#name))

using ::check;

void check(cublasStatus_t code, const char* what) {
  if (code == CUBLAS_STATUS_SUCCESS) return;
  check(cudaPeekAtLastError(), what);
  fail(code == CUBLAS_STATUS_ALLOC_FAILED ? kMachine : "call failed",
       cat(what, " failed: ", REAL(cublasGetStatusString)(code), "."));
}

// Set-up may try calls that fail. In a step, a call that failed would only show later, as a hang.
template <class Result> Result checked(const char* name, Result result) {
  if (running->in_step) check(result, name);
  return result;
}

void note(const char* name, cudaStream_t stream) { running->enqueue(name, stream); }
void note(const char* name, cublasHandle_t handle) { running->enqueue(name, running->blas_streams[handle]); }
template <class Other> void note(const char*, Other) {}

template <const char* Name, class Result, class... Parameters> Result call_real(Parameters... arguments) {
  static const auto real = reinterpret_cast<Result (*)(Parameters...)>(find_function(Name));
  return checked(Name, (InCall(Name), real(arguments...)));
}

constexpr bool made_of_sends(std::string_view call) {
  return call == "ncclSend" || call == "ncclRecv" || call == "ncclAlltoAll" || call == "ncclGather" || call == "ncclScatter";
}

size_t bytes_of(size_t count, ncclDataType_t type) {
  constexpr size_t kItemBytes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return count * kItemBytes[type];
}

// Each says whether the runner carries out the call itself, as the form direct_sends asks.
template <const char* Name> bool divert(const void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t, cudaStream_t stream) {
  return running->divert(stream, [&] { running->add_transfer(std::string_view(Name) == "ncclSend", data, bytes_of(count, type), peer); });
}

template <const char* Name>
bool divert(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t, cudaStream_t stream) {
  constexpr bool gathers = std::string_view(Name) == "ncclGather", scatters = std::string_view(Name) == "ncclScatter";
  return running->divert(stream, [&] {
    const size_t bytes = bytes_of(count, type);
    for (int turn = 0, rank = running->rank; turn < running->ranks; ++turn) {
      const int peer = (rank + turn) % running->ranks;
      if (gathers ? peer == root : !scatters || rank == root)
        running->add_transfer(true, (const char*)from + (gathers ? 0 : peer * bytes), bytes, peer);
      if (scatters ? peer == root : !gathers || rank == root)
        running->add_transfer(false, (char*)to + (scatters ? 0 : peer * bytes), bytes, peer);
    }
  });
}

template <const char* Name> bool divert(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  return divert<Name>(from, to, count, type, -1, comm, stream);
}

template <const char* Name, class Result, class... Parameters> Result enqueues(Parameters... arguments) {
  (note(Name, arguments), ...);
  if constexpr (std::is_same_v<Result, ncclResult_t>) running->before_nccl_call(Name);
  if constexpr (constexpr std::string_view name = Name; made_of_sends(name))
    if (divert<Name>(arguments...)) return ncclSuccess;
  const Result result = call_real<Name, Result>(arguments...);
  if constexpr (std::is_same_v<Result, ncclResult_t>) running->after_nccl_call();
  return result;
}

template <const char* Name, class Result, class... Parameters> Result setup(Parameters... arguments) {
  running->require_setup(Name);
  return call_real<Name, Result>(arguments...);
}

cudaError_t wait_for_stream(const char* name, cudaError_t (*wait)(cudaStream_t), cudaStream_t stream) {
  const int index = running->stream_index(name, stream);
  running->end_call(index, stream, true);
  const cudaError_t code = running->wait_for_gpu(name, [&] { return wait(stream); });
  if (code == cudaSuccess && index >= 0) running->order.host_waits(index);
  return code;
}

cudaError_t wait_for_event(const char* name, cudaError_t (*wait)(cudaEvent_t), cudaEvent_t event) {
  const cudaError_t code = running->wait_for_gpu(name, [&] { return wait(event); });
  if (code == cudaSuccess) running->order.host_waits_for(event);
  return code;
}

cudaError_t launched(const void* function, cudaError_t code) {
  if (code != cudaSuccess && running->in_step) check(code, cat("The launch of ", running->launches[function].name).c_str());
  return code;
}

}  // namespace

// An indirect function lets a template's instance stand under a C name.
#define WRAP(how, Result, name, ...)                                                            \
  static_assert(sizeof(static_cast<Result (*)(__VA_ARGS__)>(&name)), "the list must match the header"); \
  constexpr char name##_text[] = #name;                                                         \
  extern "C" void* cuco_resolve_##name() {                                                      \
    return reinterpret_cast<void*>(&how<name##_text, Result __VA_OPT__(, ) __VA_ARGS__>);       \
  }                                                                                             \
  extern "C" void __wrap_##name() __attribute__((ifunc("cuco_resolve_" #name)));
#define ENQUEUES(...) WRAP(enqueues, __VA_ARGS__)
#define SETUP(...) WRAP(setup, __VA_ARGS__)
#define RECLAIMED(name) \
  extern "C" int __wrap_##name() { return running->require_setup(#name), 0; }
#define CUSTOM(name)
#include "calls.h"

extern "C" {

// Launches. From CUDA 13 on, <<<>>> arrives as __cudaLaunchKernel.

cudaError_t __wrap_cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments, size_t shared,
                                    cudaStream_t stream) {
  running->launch(function, grid, block, shared, stream);
  return launched(function, cudaLaunchKernel(function, grid, block, arguments, shared, stream));
}

cudaError_t __wrap___cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared,
                                      cudaStream_t stream) {
  static const auto real = reinterpret_cast<decltype(&__wrap___cudaLaunchKernel)>(find_function("__cudaLaunchKernel"));
  running->launch(kernel, grid, block, shared, stream);
  return launched(kernel, real(kernel, grid, block, arguments, shared, stream));
}

cudaError_t __wrap_cudaLaunchCooperativeKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                                               size_t shared, cudaStream_t stream) {
  running->launch(function, grid, block, shared, stream);
  return launched(function, cudaLaunchCooperativeKernel(function, grid, block, arguments, shared, stream));
}

cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function, void** arguments) {
  for (unsigned i = 0; i < config->numAttrs; ++i)
    if (config->attrs[i].id == cudaLaunchAttributeAccessPolicyWindow)
      running->breach("sets an access policy window. Nothing may persist in L2 between steps");
  running->launch(function, config->gridDim, config->blockDim, config->dynamicSmemBytes, config->stream);
  return launched(function, cudaLaunchKernelExC(config, function, arguments));
}

// Streams. A plain one would get the whole GPU.

cudaError_t __wrap_cudaStreamCreate(cudaStream_t* stream) { return *stream = running->side_stream(), cudaSuccess; }
cudaError_t __wrap_cudaStreamCreateWithFlags(cudaStream_t* stream) { return __wrap_cudaStreamCreate(stream); }
cudaError_t __wrap_cudaStreamCreateWithPriority(cudaStream_t* stream) { return __wrap_cudaStreamCreate(stream); }
cudaError_t __wrap_cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t __wrap_cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  const int index = running->stream_index("cudaStreamWaitEvent", stream);
  if (index >= 0) running->order.stream_waits(index, event);
  running->end_call(index, stream, true);
  return checked("cudaStreamWaitEvent", cudaStreamWaitEvent(stream, event, flags));
}

cudaError_t __wrap_cudaStreamSynchronize(cudaStream_t stream) {
  return wait_for_stream("cudaStreamSynchronize", cudaStreamSynchronize, stream);
}

cudaError_t __wrap_cudaStreamQuery(cudaStream_t stream) {
  return wait_for_stream("cudaStreamQuery", cudaStreamQuery, stream);
}

// Events.

cudaError_t __wrap_cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  CHECK(cudaEventCreateWithFlags(event, flags));
  running->events.insert(*event);
  return cudaSuccess;
}

cudaError_t __wrap_cudaEventCreate(cudaEvent_t* event) { return __wrap_cudaEventCreateWithFlags(event, 0); }

cudaError_t __wrap_cudaEventDestroy(cudaEvent_t event) {
  running->order.forget(event);
  return running->events.erase(event) ? cudaEventDestroy(event) : cudaErrorInvalidResourceHandle;
}

cudaError_t __wrap_cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const int index = running->stream_index("cudaEventRecord", stream);
  if (index >= 0) running->order.record(event, index);
  running->end_call(index, stream, false);
  return checked("cudaEventRecord", cudaEventRecord(event, stream));
}

cudaError_t __wrap_cudaEventSynchronize(cudaEvent_t event) {
  return wait_for_event("cudaEventSynchronize", cudaEventSynchronize, event);
}

cudaError_t __wrap_cudaEventQuery(cudaEvent_t event) { return wait_for_event("cudaEventQuery", cudaEventQuery, event); }

// Memory and handles.

cudaError_t __wrap_cudaMalloc(void** pointer, size_t bytes) {
  running->charge("cudaMalloc", bytes);
  CHECK(cudaMalloc(pointer, bytes));
  running->memory.insert(*pointer);
  return cudaSuccess;
}

cudaError_t __wrap_cudaFree(void* pointer) {
  running->require_setup("cudaFree");
  if (pointer && !running->memory.erase(pointer)) running->breach("frees memory that it did not get from cudaMalloc");
  return cudaFree(pointer);
}

cudaError_t __wrap_cudaHostAlloc(void** pointer, size_t bytes, unsigned flags) {
  running->charge("cudaHostAlloc", bytes);
  CHECK(cudaHostAlloc(pointer, bytes, flags));
  running->reclaim.push_back([memory = *pointer] { cudaFreeHost(memory); });
  return cudaSuccess;
}

cudaError_t __wrap_cudaMallocHost(void** pointer, size_t bytes) { return __wrap_cudaHostAlloc(pointer, bytes, 0); }

ncclResult_t __wrap_ncclMemAlloc(void** pointer, size_t bytes) {
  running->charge("ncclMemAlloc", bytes);
  CHECK(ncclMemAlloc(pointer, bytes));
  running->reclaim.push_back([memory = *pointer] { ncclMemFree(memory); });
  return ncclSuccess;
}

ncclResult_t __wrap_ncclCommWindowRegister(ncclComm_t comm, void* memory, size_t bytes, ncclWindow_t* window, int flags) {
  running->require_setup("ncclCommWindowRegister");
  CHECK(ncclCommWindowRegister(comm, memory, bytes, window, flags));
  running->reclaim.push_back([comm, made = *window] { ncclCommWindowDeregister(comm, made); });
  return ncclSuccess;
}

ncclResult_t __wrap_ncclDevCommCreate(ncclComm_t comm, const ncclDevCommRequirements* needs, ncclDevComm* device_comm) {
  running->require_setup("ncclDevCommCreate");
  CHECK(ncclDevCommCreate(comm, needs, device_comm));
  running->reclaim.push_back([comm, made = *device_comm] { ncclDevCommDestroy(comm, &made); });
  return ncclSuccess;
}

cublasStatus_t __wrap_cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
  static const auto real = REAL(cublasSetStream_v2);
  running->blas_streams[handle] = stream;
  return real(handle, stream);
}

cublasStatus_t __wrap_cublasCreate_v2(cublasHandle_t* handle) {
  running->require_setup("cublasCreate");
  check((InCall("cublasCreate"), REAL(cublasCreate_v2)(handle)), "cublasCreate");
  running->blas_streams[*handle] = nullptr;
  running->reclaim.push_back([made = *handle] { REAL(cublasDestroy_v2)(made); });
  return CUBLAS_STATUS_SUCCESS;
}

// The driver's API would go around all of the above, so only its tensor maps are offered.

cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                                    unsigned long long flags, cudaDriverEntryPointQueryResult* found) {
  if (strncmp(name, "cuTensorMap", 11)) running->breach(cat("asks for the driver's ", name, "; only cuTensorMap* is allowed"));
  return cudaGetDriverEntryPointByVersion(name, function, version, flags, found);
}

cudaError_t __wrap_cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags,
                                           cudaDriverEntryPointQueryResult* found) {
  return __wrap_cudaGetDriverEntryPointByVersion(name, function, 12000, flags, found);
}

}  // extern "C"
