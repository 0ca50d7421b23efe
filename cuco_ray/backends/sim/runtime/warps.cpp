// PTX's barriers of blocks, its warp-wide instructions and its special registers.
#include "ptx.h"

namespace sim {
namespace {

struct Lanes {
  uint64_t values[32];
  unsigned present;

  Lanes(uint64_t mask, uint64_t own) : present(cuco_sim::warp_gather(mask, own, values)) {}
  template <class Test> unsigned where(Test test) const {
    unsigned found = 0;
    for (int lane = 0; lane < 32; ++lane) found |= unsigned(present >> lane & 1 && test(values[lane])) << lane;
    return found;
  }
};

unsigned axis(uint3 vector, char name) { return name == 'x' ? vector.x : name == 'y' ? vector.y : vector.z; }

}  // namespace
}  // namespace sim

uint64_t cuco_sim::ptx::special_register(const char* text) {
  ENTER();
  if (!self->block) fail("crash", "host code reads %%%s", text);
  const std::string_view whole = text, name = whole.substr(0, whole.find('.'));
  const Block& block = *self->block;
  const Launch& how = block.grid->how;
  const auto of = [&](uint3 vector) { return axis(vector, whole.back()); };
  const unsigned own = 1u << self->index % 32;
  if (name.starts_with("clock")) return 2 * nanoseconds();
  if (name.starts_with("globaltimer")) return nanoseconds() >> (name.ends_with("_hi") ? 32 : 0);
  const std::pair<std::string_view, uint64_t> registers[] = {
      {"tid", of(self->thread_index)},
      {"ntid", of(how.block)},
      {"ctaid", of(block.index)},
      {"nctaid", of(how.grid)},
      {"laneid", self->index % 32},
      {"warpid", self->index / 32},
      {"nwarpid", 64},
      {"smid", block.sm - &self->rank->sms[0]},
      {"nsmid", self->rank->sms.size()},
      {"lanemask_eq", own},
      {"lanemask_lt", own - 1},
      {"lanemask_le", 2 * own - 1},
      {"lanemask_gt", -2 * own},
      {"lanemask_ge", -own},
      {"clusterid", of(block.index) / of(how.cluster)},
      {"nclusterid", of(how.grid) / of(how.cluster)},
      {"cluster_ctaid", of(block.index) % of(how.cluster)},
      {"cluster_nctaid", of(how.cluster)},
      {"cluster_ctarank", cluster_rank(block)},
      {"cluster_nctarank", how.cluster.x * how.cluster.y * how.cluster.z},
      {"dynamic_smem_size", how.shared_bytes}};
  for (const auto& [known, value] : registers)
    if (known == name) return value;
  fail("unsupported", "the special register %%%s", text);
}

// id and perhaps threads; a reduction has its result before them and its vote after
void cuco_sim::ptx::named_barrier(Call call) {
  ENTER();
  const Form& form = form_of(call);
  const bool reduces = form.has("red"), all = form.has("and");
  const int id = call.values[reduces], threads = call.count > 1 + 2 * reduces ? call.values[reduces + 1] : 0;
  if (form.has("arrive")) return barrier_arrive(id, threads);
  const int votes = vote_at_barrier(id, threads, reduces && bool(call.values[call.count - 1]) != all);
  call.values[0] = form.has("popc") ? votes : bool(votes) != all;
}

void cuco_sim::ptx::warp_barrier(Call call) {
  ENTER();
  warp_gather(call.values[0], 0, nullptr);
}

// result, whether it is another lane's, value, lane or distance, the segments' mask and last lane, the lanes
void cuco_sim::ptx::warp_shuffle(Call call) {
  ENTER();
  const Form& form = form_of(call);
  const bool up = form.has("up");
  const int own = lane(), step = call.values[3] & 31, segment = call.values[4] >> 8 & 31;
  const int first = own & segment, bound = first | (call.values[4] & 31 & ~segment);
  const int source = up                 ? own - step
                     : form.has("down") ? own + step
                     : form.has("bfly") ? own ^ step
                                        : first | (step & ~segment);
  const bool inside = up ? source >= bound : source <= bound;
  const Lanes lanes(call.values[5], call.values[2]);
  call.values[0] = inside && lanes.present >> source & 1 ? lanes.values[source] : call.values[2];
  call.values[1] = inside;
}

void cuco_sim::ptx::warp_elect(Call call) {
  ENTER();
  call.values[0] = __builtin_ctz(Lanes(call.values[2], 0).present);
  call.values[1] = call.values[0] == uint64_t(lane());
}

void cuco_sim::ptx::warp_vote(Call call) {
  ENTER();
  const Form& form = form_of(call);
  const Lanes lanes(call.values[2], call.values[1]);
  const unsigned ayes = lanes.where([](uint64_t vote) { return vote; });
  const bool all = ayes == lanes.present;
  call.values[0] = form.has("ballot") ? ayes : form.has("any") ? ayes != 0 : all || (form.has("uni") && !ayes);
}

void cuco_sim::ptx::warp_match(Call call) {
  ENTER();
  const uint64_t own = form_of(call).kind().extended(call.values[1]);
  call.values[0] = Lanes(call.values[2], own).where([&](uint64_t value) { return value == own; });
}

void cuco_sim::ptx::warp_reduce(Call call) {
  ENTER();
  const Form& form = form_of(call);
  const Lanes lanes(call.values[2], call.values[1]);
  uint64_t total = lanes.values[__builtin_ctz(lanes.present)];
  for (unsigned left = lanes.present; left &= left - 1;)
    total = sim::calculate(form, form.kind(), total, lanes.values[__builtin_ctz(left)]);
  call.values[0] = total;
}

void cuco_sim::ptx::warp_active(Call call) {
  ENTER();
  call.values[0] = active_lanes();
}

void cuco_sim::ptx::wait_for_grid(Call) { wait_for_last_kernel(); }

void cuco_sim::ptx::sleep_for(Call call) {
  ENTER();
  sleep(std::min(uint32_t(call.values[0]), 1'000'000u) / 1000.0);
}

void cuco_sim::ptx::trap(Call) {
  ENTER();
  fail("crash", "a kernel runs the instruction trap");
}
