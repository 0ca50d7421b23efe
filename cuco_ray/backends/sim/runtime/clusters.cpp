// Clusters of blocks, and their barrier.
#include "arrivals.h"
#include "ptx.h"

namespace sim {

struct Clusters {
  struct Barrier {
    unsigned arrived = 0, ended = 0;  // threads
    uint64_t phase = 0;
    Arrivals gathered;
    Clock completed;
    std::unordered_map<Key, uint64_t> arrivals;  // the phase of each thread that has yet to wait
    std::vector<Actor*> waiting;
  };
  std::unordered_map<uint64_t, Block*> resident;  // by position
  std::map<uint64_t, Barrier> barriers;           // by the position of the first block
};

namespace {

unsigned volume(dim3 size) { return size.x * size.y * size.z; }
uint64_t position_of(uint3 index) { return uint64_t(index.z) << 48 | uint64_t(index.y) << 32 | index.x; }

uint64_t position_of_member(unsigned rank) {
  const dim3 size = self->block->grid->how.cluster;
  const uint3 own = self->block->index;
  return position_of({own.x - own.x % size.x + rank % size.x, own.y - own.y % size.y + rank / size.x % size.y,
                      own.z - own.z % size.z + rank / size.x / size.y});
}

Clusters::Barrier& own_barrier() { return self->block->grid->clusters->barriers[position_of_member(0)]; }

void try_phase(Clusters::Barrier& barrier) {
  const cuco_sim::Launch& how = self->block->grid->how;
  if (!barrier.arrived || barrier.arrived + barrier.ended < volume(how.cluster) * volume(how.block)) return;
  barrier.arrived = 0, ++barrier.phase;
  barrier.completed = changed(barrier.gathered.clock(), Change::hear, 0);
  release_group(barrier.waiting, 200 / machine.clock);
}

}  // namespace

int cluster_rank(const Block& block) {
  const dim3 size = block.grid->how.cluster;
  return (block.index.z % size.z * size.y + block.index.y % size.y) * size.x + block.index.x % size.x;
}

Block* resident_member(unsigned rank) {
  const auto& resident = self->block->grid->clusters->resident;
  const auto found = resident.find(position_of_member(rank));
  return found == resident.end() ? nullptr : found->second;
}

Block& cluster_member(unsigned rank) {
  const unsigned size = volume(self->block->grid->how.cluster);
  if (rank >= size) fail("out of bounds", "it addresses block %u of a cluster of %u", rank, size);
  Block* member = size == 1 ? self->block : resident_member(rank);
  if (!member)
    fail("race",
         "it addresses block %u of its cluster, which has not started or has ended. Put a cluster barrier before "
         "the first access to another block, and after the last",
         rank);
  return *member;
}

void enter_cluster(Block& block) {
  if (!block.grid->clusters) block.grid->clusters = std::make_shared<Clusters>();
  block.grid->clusters->resident[position_of(block.index)] = &block;
}

// The barrier does not wait for threads that have ended.
void leave_cluster() {
  Grid& grid = *self->block->grid;
  if (volume(grid.how.cluster) > 1 || !grid.clusters->barriers.empty()) {
    Clusters::Barrier& barrier = own_barrier();
    if (const auto found = barrier.arrivals.find(self->key); found != barrier.arrivals.end())
      barrier.arrived -= found->second == barrier.phase;
    ++barrier.ended;
    try_phase(barrier);
  }
  if (!self->block->live) grid.clusters->resident.erase(position_of(self->block->index));
}

void check_cluster(const cuco_sim::Launch& how) {
  const dim3 size = how.cluster;
  if (!volume(size) || volume(size) > 16 || how.grid.x % size.x || how.grid.y % size.y || how.grid.z % size.z)
    fail("crash",
         "a launch fails: clusters of (%u, %u, %u) blocks must divide the grid of (%u, %u, %u), and have at most 16",
         size.x, size.y, size.z, how.grid.x, how.grid.y, how.grid.z);
}

}  // namespace sim

void cuco_sim::declare_cluster(unsigned x, unsigned y, unsigned z) {
  ENTER();
  Launch& how = self->block->grid->how;
  how.cluster = {x, y, z};
  check_cluster(how);
}

dim3 __clusterDim() { return self->block->grid->how.cluster; }
unsigned __clusterRelativeBlockRank() { return cluster_rank(*self->block); }

void cuco_sim::cluster_arrive(bool releases) {
  ENTER();
  if (releases) release(cuda::memory_order_release, cuda::thread_scope_device);
  charge();
  Clusters::Barrier& barrier = own_barrier();
  if (!barrier.arrivals.emplace(self->key, barrier.phase).second)
    fail("crash", "it arrives at the cluster's barrier twice, with no wait between");
  barrier.gathered.add_running_thread();
  ++barrier.arrived;
  try_phase(barrier);
}

void __cluster_barrier_wait() {
  ENTER();
  Clusters::Barrier& barrier = own_barrier();
  const auto arrival = barrier.arrivals.extract(self->key);
  if (!arrival) fail("crash", "it waits at the cluster's barrier, but has not arrived there");
  if (arrival.mapped() == barrier.phase) {
    charge();
    barrier.waiting.push_back(self);
    suspend("the rest of its cluster");
  }
  self->clock = join(self->clock, barrier.completed);
  acquire(cuda::memory_order_acquire, cuda::thread_scope_device);
}

void cuco_sim::ptx::cluster_barrier(Call call) {
  ENTER();
  const Form& form = form_of(call);
  form.has("wait") ? __cluster_barrier_wait() : cluster_arrive(!form.has("relaxed"));
}
