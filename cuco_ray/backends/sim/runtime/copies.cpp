// CUDA's allocations, copies and fills.
#include "trace.h"

namespace sim {
namespace {

constexpr size_t kPoisonedBytes = 16 << 20;  // of a fresh allocation

cudaError_t allocate_for(const char* call, Space space, void** pointer, size_t bytes) {
  constructor_only(call);
  count_allocation(call, bytes);
  *pointer = allocate(*self->rank, space, bytes, format("the memory from %s (@%x@)", call, self->site))->data;
  memset(*pointer, 0xFF, std::min(bytes, kPoisonedBytes));
  return cudaSuccess;
}

cudaError_t free_for(const char* call, void* pointer) {
  constructor_only(call);
  if (Allocation* memory = allocation_at(pointer)) {
    cudaDeviceSynchronize();
    memory->freed = true;
  }
  return cudaSuccess;
}

struct Rows {
  char* data;
  size_t pitch;
};

void move_rows(Rows to, Rows from, size_t width, size_t height) {
  const Allocation *target = allocation_at(to.data), *source = allocation_at(from.data);
  const int own = self->rank->index, sender = source ? source->rank : own;
  const double bytes = width * height, start = self->time + machine.launch_gap;
  double end = start + 2 * bytes / (machine.memory_bandwidth * machine.sms);
  if (sender != own || (target && target->rank != own))
    end = ranks[sender].lsa_link.serve(start, bytes / machine.lsa_bandwidth) + machine.lsa_latency;
  if (sender != own) TRACE(sent(sender, false, bytes, start, end));
  if (target && target->rank != own) TRACE(sent(target->rank, true, bytes, start, end));
  pause((end - self->time) * slowdown() + random_delay());
  for (size_t row = 0; row < height; ++row) transfer(to.data + row * to.pitch, from.data + row * from.pitch, width);
}

// CUDA stages a copy from pageable host memory at the call, and returns from a copy to it only when that is done.
cudaError_t copy_rows(const char* call, Rows to, Rows from, size_t width, size_t height, cudaMemcpyKind kind,
                      cudaStream_t stream) {
  if (!width || !height) return cudaSuccess;
  if (height > 1 && width > std::min(to.pitch, from.pitch))
    fail("crash", "%s fails: its rows of %zu bytes are wider than a pitch", call, width);
  const auto pageable = [](const char* data, bool said_host) {
    return !is_device_memory(data) && (said_host || size_t(data - self->rank->library) >= library_bytes);
  };
  auto staged = std::make_shared<std::string>();
  if (pageable(from.data, kind == cudaMemcpyHostToDevice) && !self->rank->capture)
    from.data = staged->assign(from.data, (height - 1) * from.pitch + width).data();
  submit(stream, call, machine.host_launch, [=, keep = staged] { move_rows(to, from, width, height); });
  if (pageable(to.data, kind == cudaMemcpyDeviceToHost)) synchronize(stream ? *stream : *self->rank->fallback);
  return cudaSuccess;
}

cudaError_t fill_rows(const char* call, Rows to, int byte, size_t width, size_t height, cudaStream_t stream) {
  submit(stream, call, machine.host_launch, [=] {
    std::string row(width, char(byte));
    move_rows(to, {row.data(), 0}, width, height);
  });
  return cudaSuccess;
}

Rows rows(const void* data, size_t pitch = 0) { return {static_cast<char*>(const_cast<void*>(data)), pitch}; }

}  // namespace

void count_allocation(const char* call, size_t bytes) {
  if (bytes > machine.scratch_bytes - self->rank->allocated)
    fail("contract", "it asks %s for %zu bytes, which is over the limit judge.scratch_gib", call, bytes);
  self->rank->allocated += bytes;
}

}  // namespace sim

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  ENTER();
  return allocate_for("cudaMalloc", Space::device, pointer, bytes);
}
cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  ENTER();
  return allocate_for("cudaMallocHost", Space::pinned, pointer, bytes);
}
cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  ENTER();
  return allocate_for("cudaHostAlloc", Space::pinned, pointer, bytes);
}
cudaError_t cudaHostGetDevicePointer(void** device, void* host, unsigned) {
  *device = host;
  return cudaSuccess;
}
cudaError_t cudaFree(void* pointer) {
  ENTER();
  return free_for("cudaFree", pointer);
}
cudaError_t cudaFreeHost(void* pointer) {
  ENTER();
  return free_for("cudaFreeHost", pointer);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  ENTER();
  return copy_rows("cudaMemcpyAsync", rows(to), rows(from), bytes, 1, kind, stream);
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
                              size_t height, cudaMemcpyKind kind, cudaStream_t stream) {
  ENTER();
  return copy_rows("cudaMemcpy2DAsync", rows(to, to_pitch), rows(from, from_pitch), width, height, kind, stream);
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t stream) {
  ENTER();
  return fill_rows("cudaMemsetAsync", rows(to), byte, bytes, 1, stream);
}

cudaError_t cudaMemset2DAsync(void* to, size_t pitch, int byte, size_t width, size_t height, cudaStream_t stream) {
  ENTER();
  return fill_rows("cudaMemset2DAsync", rows(to, pitch), byte, width, height, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  ENTER();
  constructor_only("cudaMemcpy");
  copy_rows("cudaMemcpy", rows(to), rows(from), bytes, 1, kind, nullptr);
  synchronize(*self->rank->fallback);
  return cudaSuccess;
}

cudaError_t cudaMemset(void* to, int byte, size_t bytes) {
  ENTER();
  constructor_only("cudaMemset");
  fill_rows("cudaMemset", rows(to), byte, bytes, 1, nullptr);
  synchronize(*self->rank->fallback);
  return cudaSuccess;
}
