// The 32-bit addresses by which PTX names shared memory.
#include "ptx.h"

namespace sim {

// Variables get their places as a kernel first asks for them, after its dynamic shared memory.
struct SharedLayout {
  struct Place {
    size_t variable;
    uint32_t offset, bytes;
  };
  std::vector<Place> places;
};

namespace {

constexpr uint32_t kFirstOffset = 1024, kOffsets = 1 << 24;

SharedLayout& layout_of(Grid& grid) {
  if (!grid.layout) {
    grid.layout = std::make_shared<SharedLayout>();
    if (grid.how.shared_bytes)
      grid.layout->places.push_back({kDynamicShared, kFirstOffset, uint32_t(grid.how.shared_bytes)});
  }
  return *grid.layout;
}

uint32_t offset_of(Grid& grid, size_t variable, uint32_t bytes) {
  auto& places = layout_of(grid).places;
  for (const SharedLayout::Place& place : places)
    if (place.variable == variable) return place.offset;
  // A gap shows an index beyond a variable. wgmma's descriptors reach only 256 KiB, so it is small.
  const uint32_t end = places.empty() ? kFirstOffset : places.back().offset + places.back().bytes + 16;
  const uint32_t alignment = bytes < 256 ? 256 : 1024;
  return places.emplace_back(SharedLayout::Place{variable, (end + alignment - 1) / alignment * alignment, bytes})
      .offset;
}

// No block if it is not in the shared memory of this block's cluster.
Shared from_pointer(const void* pointer) {
  char* data = static_cast<char*>(const_cast<void*>(pointer));
  const Allocation* memory = allocation_at(pointer);
  const auto in = [&](Block& block) -> Shared {
    for (const auto& [variable, own] : block.shared)
      if (own == memory)
        return {&block, data, uint32_t(offset_of(*block.grid, variable, own->bytes) + (data - own->data))};
    return {};
  };
  Shared found = in(*self->block);
  const dim3 cluster = self->block->grid->how.cluster;
  if (memory && memory->space == Space::shared && !memory->freed)
    for (unsigned rank = 0; !found.block && rank < cluster.x * cluster.y * cluster.z; ++rank)
      if (Block* other = resident_member(rank)) found = in(*other);
  return found;
}

Shared from_offset(Block& block, uint32_t offset) {
  const SharedLayout::Place* found = nullptr;
  for (const SharedLayout::Place& place : layout_of(*block.grid).places)
    if (place.offset <= offset) found = &place;
  if (!found || offset - found->offset >= found->bytes + 1024)
    fail("out of bounds", "it uses the shared address %u, which belongs to no __shared__ variable%s", offset,
         block.grid->how.shared_bytes ? " and lies outside its dynamic shared memory" : "");
  return {&block, shared_variable(block, found->variable) + (offset - found->offset), offset};
}

}  // namespace

Shared find_shared(uint64_t address, bool in_cluster) {
  const void* pointer = reinterpret_cast<const void*>(address);
  if (!is_device_memory(pointer))
    return from_offset(in_cluster ? cluster_member(uint32_t(address) / kOffsets) : *self->block, address % kOffsets);
  const Shared found = from_pointer(pointer);
  if (!found.block || (!in_cluster && found.block != self->block))
    fail("crash", "it needs shared memory of its own %s here, and is given %s", in_cluster ? "cluster" : "block",
         describe(pointer).c_str());
  return found;
}

}  // namespace sim

// Converting is harmless, so an address outside shared memory fails only when it is used.
size_t __cvta_generic_to_shared(const void* pointer) {
  const Shared found = self->block ? from_pointer(pointer) : Shared{};
  return found.block ? cluster_rank(*found.block) * kOffsets + found.offset : kOffsets / 2;
}

void* __cvta_shared_to_generic(size_t address) {
  ENTER();
  return find_shared(address).data;
}

unsigned __isShared(const void* pointer) { return from_pointer(pointer).block == self->block; }

void* __cluster_map_shared_rank(const void* pointer, unsigned rank) {
  ENTER();
  return from_offset(cluster_member(rank), find_shared(size_t(pointer)).offset).data;
}

void cuco_sim::ptx::convert_address(Call call) {
  ENTER();
  const Form& form = form_of(call);
  const uint64_t address = call.values[1];
  call.values[0] = !form.shared     ? address
                   : form.has("to") ? __cvta_generic_to_shared(reinterpret_cast<const void*>(address))
                                    : size_t(find_shared(address, form.in_cluster).data);
}

void cuco_sim::ptx::map_address(Call call) {
  ENTER();
  const uint64_t address = call.values[1], rank = uint32_t(call.values[2]);
  call.values[0] = form_of(call).shared
                       ? rank * kOffsets + address % kOffsets
                       : size_t(__cluster_map_shared_rank(reinterpret_cast<const void*>(address), rank));
}

void cuco_sim::ptx::rank_of_address(Call call) {
  ENTER();
  form_of(call);
  call.values[0] = cluster_rank(*find_shared(call.values[1]).block);
}
