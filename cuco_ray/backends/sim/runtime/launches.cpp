// Kernels: blocks wait for room on an SM, then each of their threads gets a fiber.
#include "async.h"
#include "trace.h"

namespace sim {
namespace {

// Of an H100. Registers are not known here, so they limit nothing.
constexpr int kSmThreads = 2048, kSmBlocks = 32, kBlockThreads = 1024;
constexpr size_t kSmShared = 228 << 10, kReservedShared = 1 << 10, kDefaultShared = 48 << 10;
constexpr size_t kThreadStack = 256 << 10;

uint64_t volume(dim3 size) { return uint64_t(size.x) * size.y * size.z; }
uint3 position(unsigned index, dim3 size) { return {index % size.x, index / size.x % size.y, index / size.x / size.y}; }
int whole_warps(int threads) { return (threads + 31) / 32 * 32; }

int room(const Sm& sm, int threads, size_t shared_bytes) {
  return std::min({kSmBlocks - sm.blocks, (kSmThreads - sm.threads) / whole_warps(threads),
                   int((kSmShared - sm.shared_bytes) / (shared_bytes + kReservedShared))});
}

void occupy(Sm& sm, const cuco_sim::Launch& how, int blocks) {
  sm.blocks += blocks;
  sm.threads += blocks * whole_warps(volume(how.block));
  sm.shared_bytes += blocks * (how.shared_bytes + kReservedShared);
}

Sm* emptiest_sm(Rank& rank, const cuco_sim::Launch& how) {
  Sm* best = nullptr;
  for (Sm& sm : rank.sms)
    if (room(sm, volume(how.block), how.shared_bytes) > 0 && (!best || sm.threads < best->threads)) best = &sm;
  return best;
}

void run_thread() {
  Block& block = *self->block;
  Grid& grid = *block.grid;
  grid.run(grid.closure.get());
  end_thread_async();
  charge();
  block.end = std::max(block.end, self->time);
  TRACE(end_thread());
  if (self->clock != block.last_clock) block.clock = join(block.clock, block.last_clock = self->clock);
  leave_barriers();
  leave_cluster();
  if (block.live) retire();

  end_block_async();
  pause(block.end - self->time);
  TRACE(end_block());
  grid.clock = join(grid.clock, block.clock);
  grid.drained = std::max(grid.drained, block.drained);
  occupy(*block.sm, grid.how, -1);
  --grid.running;
  free_shared(block);
  delete std::exchange(self->block, nullptr);
  notify();
  retire();
}

// Blocks start cluster by cluster.
uint3 position_of_block(uint64_t index, dim3 grid, dim3 cluster) {
  const uint3 inner = position(index % volume(cluster), cluster);
  const uint3 outer = position(index / volume(cluster), {grid.x / cluster.x, grid.y / cluster.y, grid.z / cluster.z});
  return {outer.x * cluster.x + inner.x, outer.y * cluster.y + inner.y, outer.z * cluster.z + inner.z};
}

void start_block(Grid& grid, uint3 index, Sm& sm) {
  const int threads = volume(grid.how.block);
  Block& block = *new Block{grid.stream->next_key(), index, &grid, &sm, threads};
  occupy(sm, grid.how, 1);
  enter_cluster(block);
  ++grid.running;
  block.warps.resize(whole_warps(threads) / 32);
  std::vector<Actor*> group(threads);
  const double start = self->time + random_delay();
  for (int i = 0; i < threads; ++i) {
    Actor& thread =
        *(group[i] = spawn(*self->rank, block.key | (i / 32 + 1) << 8 | (i % 32 + 1), run_thread, kThreadStack));
    thread.block = &block;
    thread.index = i;
    thread.thread_index = position(i, grid.how.block);
    thread.time = start;
    thread.clock = grid.how.early ? grid.stream->early_clock : self->clock;
    thread.floor = grid.how.early ? grid.stream->early_floor : self->floor;
    thread.step = self->step, thread.site = self->site;
    block.warps[i / 32].live |= 1u << i % 32;
  }
  release_group(group, 0);
}

void run_grid(Grid grid) {
  // An early launch still runs after the last kernel. Its threads just cannot count on that until they have waited.
  pause(grid.how.early ? 0 : machine.launch_gap * slowdown());
  TRACE(begin_grid(grid.how));
  grid.stream->ran_kernel = true;
  if (grid.stream->grid_counter) memset(grid.stream->grid_counter->data, 0, sizeof(unsigned));
  const uint64_t blocks = volume(grid.how.grid);
  const dim3 cluster = grid.how.cluster;  // a kernel's __cluster_dims__ become known only as it runs
  for (uint64_t index = 0; index < blocks; ++index) {
    const auto has_room = [&] { return emptiest_sm(*self->rank, grid.how) != nullptr; };
    if (!has_room())
      wait_until(
          format("room on its %zu SMs for block %lu of %lu. Blocks that wait for each other must all be resident",
                 self->rank->sms.size(), index, blocks)
              .c_str(),
          has_room);
    start_block(grid, position_of_block(index, grid.how.grid, cluster), *emptiest_sm(*self->rank, grid.how));
  }
  wait_until(nullptr, [&] { return !grid.running; });
  pause(std::max(0.0, grid.drained - self->time));
  self->clock = changed(join(self->clock, grid.clock), Change::settle, self->key);
}

void check_launch(cuco_sim::Launch& how, const void* kernel) {
  if (!volume(how.grid) || !volume(how.block))
    fail("crash", "a launch fails: it has %lu blocks of %lu threads. Launch at least one of each, or skip the launch",
         volume(how.grid), volume(how.block));
  check_cluster(how);
  if (volume(how.block) > kBlockThreads || how.block.z > 64 || how.grid.x >> 31 || how.grid.y >> 16 || how.grid.z >> 16)
    fail("crash", "a launch fails: a grid of (%d, %u, %u) blocks with %lu threads each is beyond CUDA's limits",
         int(how.grid.x), how.grid.y, how.grid.z, volume(how.block));
  const size_t allowed = kernel ? std::max(self->rank->shared_limits[kernel], kDefaultShared) : kSmShared;
  if (how.shared_bytes > std::min(allowed, kSmShared - kReservedShared))
    fail("crash",
         "a launch fails: it asks for %zu bytes of dynamic shared memory. More than 48 KiB needs "
         "cudaFuncAttributeMaxDynamicSharedMemorySize, and 227 KiB is the most",
         how.shared_bytes);
  const bool opted_in = !kernel || !how.shared_bytes || self->rank->shared_limits[kernel];
  how.static_shared_limit = (opted_in ? kSmShared - kReservedShared : kDefaultShared) - how.shared_bytes;
  const uint64_t resident = room({}, volume(how.block), how.shared_bytes) * self->rank->sms.size();
  if (how.cooperative && volume(how.grid) > resident)
    fail("crash", "a cooperative launch fails: it has %lu blocks, and %lu can be resident", volume(how.grid), resident);
}

}  // namespace
}  // namespace sim

cudaError_t cuco_sim::launch(const Launch& how, const void* kernel, void* closure, size_t bytes, void (*run)(void*),
                             void (*drop)(void*)) {
  ENTER();
  Grid grid{how, {closure, drop}, bytes, run};
  check_launch(grid.how, kernel);
  const Site entry = kernel ? static_cast<const char*>(kernel) - self->rank->library : 0;
  if (mode.scouting && self->step) report.grids.push_back({self->site, entry, int64_t(volume(how.grid)), int64_t(volume(how.block))});
  sim::submit(how.stream, "a kernel", machine.host_launch, [grid = grid, entry]() mutable {
    TRACE(name_kernel(entry));
    grid.stream = &running_stream();
    run_grid(grid);
  });
  return cudaSuccess;
}

cuco_sim::Launcher cuco_sim::launcher_of(const void* kernel, Launcher launcher) {
  static std::map<const void*, Launcher> known;
  if (launcher) return known[kernel] = launcher;
  ENTER();
  return known[kernel] ?: (fail("unsupported", "a launch through this void pointer. Pass the kernel itself"), nullptr);
}

void cuco_sim::check_launch_bounds(int threads, int, int) {
  ENTER();
  if (self->block && threads > 0 && volume(self->block->grid->how.block) > unsigned(threads))
    fail("crash", "a launch fails: its blocks have %lu threads, and the kernel's __launch_bounds__ allow %d",
         volume(self->block->grid->how.block), threads);
}

void cuco_sim::wait_for_last_kernel() {
  const Actor& stream = *self->block->grid->stream->actor;
  self->clock = join(self->clock, stream.clock);
  self->floor = stream.floor;
}

unsigned* cuco_sim::grid_counter() {
  ENTER();
  const Grid& grid = *self->block->grid;
  if (!grid.how.cooperative) fail("crash", "grid.sync() needs a cooperative launch");
  Allocation*& counter = grid.stream->grid_counter;
  if (!counter) counter = allocate(*self->rank, Space::device, sizeof(unsigned), "the grid's barrier");
  return reinterpret_cast<unsigned*>(counter->data);
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  ENTER();
  if (size_t(value) > kSmShared - kReservedShared)
    fail("crash", "cudaFuncSetAttribute fails: it asks for %d bytes of shared memory, and 227 KiB is the most", value);
  self->rank->shared_limits[kernel] = value;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int threads, size_t shared_bytes) {
  *blocks = room({}, threads, shared_bytes);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {"simulated GPU",
                 kRankBytes,
                 kDefaultShared,
                 kSmShared - kReservedShared,
                 kSmShared,
                 32,
                 kBlockThreads,
                 kSmThreads,
                 int(machine.sms),
                 50 << 20,
                 9,
                 0,
                 1,
                 1,
                 kSmBlocks,
                 1 << 16,
                 1 << 16,
                 {INT32_MAX, 65535, 65535},
                 {kBlockThreads, kBlockThreads, 64}};
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const size_t in_order_of_attributes[] = {kBlockThreads,
                                           kDefaultShared,
                                           32,
                                           size_t(machine.clock * 1000),
                                           size_t(machine.sms),
                                           50 << 20,
                                           kSmThreads,
                                           9,
                                           0,
                                           kSmShared,
                                           kSmShared - kReservedShared,
                                           1,
                                           1,
                                           kSmBlocks,
                                           1 << 16,
                                           1 << 16,
                                           INT32_MAX,
                                           65535,
                                           65535,
                                           kReservedShared};
  *value = in_order_of_attributes[attribute];
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}
cudaError_t cudaGetLastError() { return std::exchange(self->rank->last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return self->rank->last_error; }
const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }
const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorInvalidConfiguration) return "invalid configuration argument";
  return error == cudaSuccess ? "no error" : error == cudaErrorNotReady ? "device not ready" : "invalid argument";
}
