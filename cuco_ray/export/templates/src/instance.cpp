#include "instance.h"

#include <cstring>

// CMakeLists.txt gives each file's entry points names of their own.
#define PROGRAM(name)                                                \
  extern "C" void* entry_##name##_create(cuco_ray::Context&);        \
  extern "C" void entry_##name##_prepare(void*, cuco_ray::Context&); \
  extern "C" void entry_##name##_step(void*, cuco_ray::Context&);    \
  extern "C" void entry_##name##_destroy(void*);

PROGRAM(kernel)
PROGRAM(baseline)

namespace exported {

const Program winner{entry_kernel_create, entry_kernel_prepare, entry_kernel_step, entry_kernel_destroy};
const Program baseline{entry_baseline_create, entry_baseline_prepare, entry_baseline_step, entry_baseline_destroy};

namespace {

using std::to_string;

// Filled while the library loads, perhaps before this file's other globals exist.
std::vector<const void*>& device_functions() {
  static std::vector<const void*> all;
  return all;
}

// CUDA loads a function at its first launch, and may wait for the device then: for ever, if a kernel on another stream
// is waiting for that very launch.
void load_device_functions() {
  cudaFuncAttributes unused;
  for (const void* function : device_functions()) cudaFuncGetAttributes(&unused, function);
  cudaGetLastError();  // the winner has no code for a GPU where only the baseline runs
}

template <class Entry> size_t index_of(const std::vector<Entry>& table, const char* name) {
  for (size_t i = 0; i < table.size(); ++i)
    if (!strcmp(table[i].name.c_str(), name)) return i;
  throw std::invalid_argument(std::string("the workload has no ") + name);
}

}  // namespace

std::string describe(const Sizes& dims, int ranks) {
  std::string text;
  for (size_t i = 0; i < dims.size(); ++i) text += dimensions[i].name + "=" + to_string(dims[i]) + ", ";
  return text + to_string(ranks) + " ranks";
}

size_t tensor_bytes(size_t tensor, const Sizes& dims, int ranks) {
  size_t bytes = tensor_kinds[tensor].format.bytes;
  for (const int64_t extent : tensor_kinds[tensor].extents(dims, ranks))
    if (extent < 0 || __builtin_mul_overflow(bytes, size_t(extent), &bytes))
      throw std::invalid_argument(tensor_kinds[tensor].name + " has no valid size with " + describe(dims, ranks));
  return bytes;
}

Instance::View::View(const Sizes& dims, int ranks) : dims(dims) {
  for (size_t i = 0; i < tensor_kinds.size(); ++i) bytes.push_back(tensor_bytes(i, dims, ranks));
}

Instance::Instance(const Program& program, const Machine& machine, cudaStream_t caller, const Sizes& largest,
                   const Buffers& given, const API(options)& options)
    : buffers(given), program_(program), machine_(machine), largest_(largest, machine.ranks), current_(largest_) {
  comm = machine.comm, rank = machine.rank, ranks = machine.ranks;
  local_rank = machine.local_rank, local_ranks = machine.local_ranks, gin = machine.gin, multimem = machine.multimem;
  peer_atomics = verified_with_peer_atomics;
  sms = min(machine.sms, options.sms ? options.sms : default_sms ? default_sms : machine.sms);

  stream = caller && caller != cudaStreamLegacy && caller != cudaStreamPerThread ? caller : side_stream();
  CHECK(cudaEventCreateWithFlags, &event_, cudaEventDisableTiming);
  cleanup.push_back([event = event_] { cudaEventDestroy(event); });
  CHECK(cudaHostAlloc, &watchdog.stall, sizeof(cuco_ray::Stall), cudaHostAllocMapped);
  cleanup.push_back([stall = watchdog.stall] { cudaFreeHost(stall); });
  *watchdog.stall = {};
  watchdog.limit_ns = 1e9 * (options.timeout_seconds > 0 ? min(options.timeout_seconds, 1e9) : 600);

  load_device_functions();
  constructing = &cleanup;
  kernel_ = program.create(*this);
  wait_for_all_ranks();
}

void Instance::prepare() {
  view_ = &largest_;
  program_.prepare(kernel_, *this);
}

void Instance::step() {
  view_ = &current_;
  program_.step(kernel_, *this);
}

void Instance::resize(const Sizes& dims) {
  if (dims != current_.dims) current_ = View(dims, ranks);
}

void Instance::order(cudaStream_t first, cudaStream_t then) {
  if (first == then) return;
  CHECK(cudaEventRecord, event_, first);
  CHECK(cudaStreamWaitEvent, then, event_, 0);
}

void Instance::report_stall() const {
  const cuco_ray::Stall& stall = *watchdog.stall;
  if (*static_cast<const volatile int*>(&stall.raised))
    throw std::runtime_error("rank " + to_string(rank) + " timed out waiting for " + stall.what + " from rank " +
                             to_string(stall.peer) + ": counter " + to_string(stall.counter) + " is " +
                             to_string(stall.seen) + ", not " + to_string(stall.expected));
}

void Instance::wait_for_all_ranks() {
  const cudaError_t code = cudaDeviceSynchronize();
  report_stall();
  check(code, "cudaDeviceSynchronize");
  machine_.largest_of_all({0});
}

void Instance::close() {
  wait_for_all_ranks();
  program_.destroy(kernel_);
  wait_for_all_ranks();
}

cuco_ray::Tensor Instance::tensor(const char* name) {
  const size_t i = index_of(tensor_kinds, name);
  return {buffers[i].data, view_->bytes[i], tensor_kinds[i].ordinary ? nullptr : buffers[i].window};
}

int64_t Instance::dim(const char* name) { return strcmp(name, "ranks") ? view_->dims[index_of(dimensions, name)] : ranks; }

bool Instance::has_role(const char* name) { return roles[index_of(roles, name)].has(rank, ranks); }

cuco_ray::Tensor Instance::scratch(size_t bytes) {
  const Buffer buffer = machine_.borrow(bytes, true, cleanup);
  return {buffer.data, bytes, buffer.window};
}

cudaStream_t Instance::side_stream() {
  cudaStream_t made;
  CHECK(cudaStreamCreateWithFlags, &made, cudaStreamNonBlocking);
  cleanup.push_back([made] { cudaStreamDestroy(made); });
  return made;
}

// The linker sends this call here.
extern "C" {
void __real___cudaRegisterFunction(void**, const char*, char*, const char*, int, uint3*, uint3*, dim3*, dim3*, int*);

void __wrap___cudaRegisterFunction(void** module, const char* function, char* device_function, const char* name,
                                   int thread_limit, uint3* thread, uint3* block, dim3* threads, dim3* blocks, int* warp) {
  device_functions().push_back(function);
  __real___cudaRegisterFunction(module, function, device_function, name, thread_limit, thread, block, threads, blocks, warp);
}
}

}  // namespace exported
