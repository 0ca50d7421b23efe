// Device memory, and the hooks through which the compiler reports each load and store.
#include <sys/mman.h>

#include "trace.h"

namespace sim {
namespace {

// Each rank's memory has a symmetric half and a private one. The space after the last rank's stands for multimem.
constexpr size_t kArenaBytes = (max_ranks + 1) * kRankBytes;
constexpr size_t kPage = 1 << 16;  // allocations start on one, with an empty one between them
Allocation** pages;

void* reserve(size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED)
    fail("setup", "it needs %zu GiB of address space, little of which it fills. Raise ulimit -v", bytes >> 30);
  madvise(memory, bytes, MADV_NOHUGEPAGE);
  return memory;
}

const char* verb(int how) { return how & kWrite ? "writes" : "reads"; }

[[noreturn]] void out_of_bounds(const char* address, size_t bytes, int how) {
  if (size_t(address - arena) >= max_ranks * kRankBytes && self->block)
    fail("unsupported", "a plain load or store through a multimem pointer, or a pointer to a peer that does not exist");
  const size_t page = (address - arena) / kPage;
  const Allocation* nearest = nullptr;
  for (size_t back = 0; !nearest && back <= std::min<size_t>(page, 1024); ++back) nearest = pages[page - back];
  if (const Allocation* above = pages[page + 1];
      above && above->data > address && above->data - address < ptrdiff_t(kPage / 2))
    nearest = above;
  if (!nearest)
    fail("out of bounds", "it %s %zu bytes that belong to no allocation: check the peer's index", verb(how), bytes);
  fail("out of bounds", "it %s %zu bytes at byte %td of %s on rank %d, which has %zu bytes", verb(how), bytes,
       address - nearest->data, nearest->name.c_str(), nearest->rank, nearest->bytes);
}

void check_reach(const Allocation& memory, int how) {
  const char* name = memory.name.c_str();
  if (memory.freed) fail("out of bounds", "it %s %s, which has been freed", verb(how), name);
  if (memory.moved)
    fail("out of bounds",
         "it %s %s at an earlier step's address. An ordinary tensor may move: call ctx.tensor in each step", verb(how),
         name);
  if (self->on_host && memory.space != Space::pinned)
    fail("crash", "host code %s %s, which is device memory", verb(how), name);
  if (memory.rank == self->rank->index) return;
  if (memory.space != Space::symmetric)
    fail("out of bounds", "it %s rank %d's %s, which has no window, so no other rank can reach it", verb(how),
         memory.rank, name);
  const bool network = !self->block && !self->on_host && running_stream().network;
  if (!network && ranks[memory.rank].team_first() != self->rank->team_first())
    fail("out of bounds", "it %s %s on rank %d, which is outside this rank's LSA team", verb(how), name, memory.rank);
}

void count_traffic(const Allocation& memory, size_t bytes, int how, bool cached) {
  if (memory.rank == self->rank->index) {
    (cached ? spent.cached_bytes : spent.memory_bytes) += bytes;
    spent.loads += !(how & kWrite) && !cached;
  } else if (how & kWrite) {
    const double sent = self->rank->lsa_link.serve(self->time, bytes / machine.lsa_bandwidth);
    self->block->drained = std::max(self->block->drained, sent + machine.lsa_latency);
  } else {
    ++spent.remote_loads;
    spent.not_before =
        std::max(spent.not_before, ranks[memory.rank].lsa_link.serve(self->time, bytes / machine.lsa_bandwidth));
  }
}

void track(Allocation& memory, size_t offset, const char* address, size_t bytes, int how) {
  ++spent.accesses;
  self->trail += size_t(address);
  if (how & kStrong || memory.rank != self->rank->index) cover(self->site, kSharedSiteRan);
  if (mode.scouting) return;
  const bool cached = !mode.counting && check_races(memory, offset, bytes, how, address);
  if (memory.space == Space::shared) return TRACE(touched(memory, bytes, how));
  if (watching && !memory.tensor) watch_access(address, bytes, how);
  if (how & kWrite) self->last_write = now;
  if (how == kWrite) {
    self->last_plain_write = now;
    progress();
  }
  if (self->block) count_traffic(memory, bytes, how, cached);
  TRACE(accessed(memory, offset, bytes, how));
}

void access_outside(const char* address, size_t bytes, int how) {
  if (self->on_host) return watching ? watch_access(address, bytes, how) : void();
  const size_t offset = address - self->rank->library;
  if (offset < library_bytes) {
    if (offset >= writable_begin) track(*self->rank->globals, offset - writable_begin, address, bytes, how);
    return;
  }
  if (!self->block) return;  // a copy engine reaches host memory
  const Grid& grid = *self->block->grid;
  if (size_t(address - static_cast<char*>(grid.closure.get())) < grid.closure_bytes) return;
  for (const uint3* built_in : {&threadIdx, &blockIdx, &blockDim, &gridDim})
    if (size_t(address - reinterpret_cast<const char*>(built_in)) < sizeof(uint3)) return;
  if (size_t(address) < size_t{1} << 28)
    fail("crash", "it %s through a null pointer (plus %zu bytes)", verb(how), size_t(address));
  fail("out of bounds", "it %s %zu bytes that are not device memory: a host pointer, or an index far out of range",
       verb(how), bytes);
}

inline bool is_private(const void* address) {
  return size_t(static_cast<const char*>(address) - self->stack) < self->stack_bytes;
}

}  // namespace

void access_aligned(const void* address, size_t bytes, int how) {
  // g++ uses the hook for 16 bytes even where a type needs only 8. In a tensor, it is a vector.
  const size_t skew = size_t(address) & (bytes - 1);
  if (const Allocation* memory = skew && self->block ? allocation_at(address) : nullptr;
      memory && (memory->tensor || skew % 8))
    fail("crash", "it %s %zu bytes at a misaligned address: %s", verb(how), bytes, describe(address).c_str());
  access(address, bytes, how);
}

void reserve_memory() {
  arena = static_cast<char*>(reserve(kArenaBytes + kPage));
  arena += -size_t(arena) % kPage;
  pages = static_cast<Allocation**>(reserve((kArenaBytes / kPage + 1) * sizeof *pages));
}

Allocation* allocate(Rank& rank, Space space, size_t bytes, std::string name) {
  static size_t used[max_ranks][2];
  const bool is_private = space != Space::symmetric;
  size_t& end = used[rank.index][is_private];
  const size_t offset = rank.index * kRankBytes + is_private * kRankBytes / 2 + end + kPage;
  if (bytes > kRankBytes / 4 || (end += (bytes / kPage + 2) * kPage) > kRankBytes / 2 - kPage)
    fail("budget", "it allocates more memory than the simulator has: 1 GiB at once, 2 GiB in all");
  auto* memory = new Allocation{arena + offset, bytes, rank.index, space, std::move(name)};
  std::fill_n(pages + offset / kPage, bytes / kPage + 1, memory);
  return memory;
}

Allocation* allocation_at(const void* address) {
  const size_t offset = static_cast<const char*>(address) - arena;
  return offset < kArenaBytes ? pages[offset / kPage] : nullptr;
}

bool is_device_memory(const void* address) {
  const char* byte = static_cast<const char*>(address);
  return size_t(byte - arena) < kArenaBytes;
}

void access(const void* pointer, size_t bytes, int how) {
  const char* address = static_cast<const char*>(pointer);
  if (!bytes || is_private(address)) return;
  end_stale_load();
  if (size_t(address - arena) >= kArenaBytes) return access_outside(address, bytes, how);
  Allocation* memory = pages[size_t(address - arena) / kPage];
  if (!memory || bytes > memory->bytes || size_t(address - memory->data) > memory->bytes - bytes)
    out_of_bounds(address, bytes, how);
  if (memory->rank != self->rank->index || memory->freed || memory->moved || self->on_host) check_reach(*memory, how);
  track(*memory, address - memory->data, address, bytes, how);
}

std::string describe(const void* address) {
  const char* byte = static_cast<const char*>(address);
  if (const Allocation* memory = allocation_at(address))
    return format("byte %td of %s on rank %d", byte - memory->data, memory->name.c_str(), memory->rank);
  for (const Rank& rank : ranks)
    if (size_t(byte - rank.library) < library_bytes)
      return format("%s on rank %d", global_at(byte - rank.library).c_str(), rank.index);
  return "host memory";
}

}  // namespace sim

#define HOOK(name, bytes, how)                          \
  extern "C" void __tsan_##name##bytes(void* address) { \
    if (sim::is_private(address)) return;               \
    ENTER();                                            \
    sim::access_aligned(address, bytes, how);           \
  }
#define HOOKS(bytes) HOOK(read, bytes, sim::kRead) HOOK(write, bytes, sim::kWrite)
HOOKS(1);
HOOKS(2);
HOOKS(4);
HOOKS(8);
HOOKS(16);
#undef HOOKS
#undef HOOK

extern "C" {

void __tsan_init() {}
void __tsan_vptr_update(void**, void*) {}
void __tsan_read_range(void* address, size_t bytes) {
  ENTER();
  sim::access(address, bytes, sim::kRead);
}
void __tsan_write_range(void* address, size_t bytes) {
  ENTER();
  sim::access(address, bytes, sim::kWrite);
}

void* __wrap_memmove(void* to, const void* from, size_t bytes) {
  ENTER();
  sim::access(from, bytes, sim::kRead);
  sim::access(to, bytes, sim::kWrite);
  return memmove(to, from, bytes);
}
void* __wrap_memcpy(void*, const void*, size_t) __attribute__((alias("__wrap_memmove")));
void* __wrap_memset(void* to, int byte, size_t bytes) {
  ENTER();
  sim::access(to, bytes, sim::kWrite);
  return memset(to, byte, bytes);
}
}
