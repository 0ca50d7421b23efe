// cp.async.bulk and its reductions, st.async and red.async.
#include "async.h"

namespace sim {
namespace {

constexpr Engine kLoad{
    "a bulk load",
    "A bulk load lasts from its issue until its mbarrier's phase has been waited for. Issue it only "
    "once its source is ready and all readers of its target are done, and leave both alone until then.",
    kUncached};
constexpr Engine kStore{
    "a bulk store",
    "A bulk store lasts from its issue to the wait for its group. Its source is free after "
    "cp.async.bulk.wait_group.read. Its data has arrived only after cp.async.bulk.wait_group without "
    ".read, which must come before the barrier or signal that publishes it.",
    kUncached};

char* in_block(Block& block, const Shared& place) { return find_shared(cluster_rank(block) << 24 | place.offset).data; }

}  // namespace

AsyncPtr bulk_load(const Shared& to) {
  const auto load = std::make_shared<Async>(Async{kLoad});
  load->target = to.block->key;
  return load;
}

AsyncPtr bulk_store(const Form& form, const Kind* kind) {
  const auto store = std::make_shared<Async>(Async{kStore});
  if (form.calculation) store->reduction = &form, store->kind = kind;
  return store;
}

void issue_load(const Form& form, const Async& load, Shared to, Shared barrier, unsigned blocks) {
  check_sources(load);
  Async scheduled = load;
  schedule_copy(scheduled);
  if (!form.has("multicast::cluster")) {
    if (to.block != barrier.block) fail("crash", "%s needs its target and its mbarrier in one block", form.opcode);
    check_target(load);
    return complete_on(barrier, std::make_shared<Async>(std::move(scheduled)));
  }
  for (blocks &= 0xFFFF; blocks; blocks &= blocks - 1) {
    Block& block = cluster_member(__builtin_ctz(blocks));
    const auto copy = std::make_shared<Async>(scheduled);
    copy->target = block.key, scheduled.echo = true;
    if (copy->to[0].data) copy->to[0].data = in_block(block, to);
    check_target(*copy);
    complete_on({&block, in_block(block, barrier), barrier.offset}, copy);
  }
}

void issue_store(AsyncPtr store) {
  cover(self->site, kSharedSiteRan);
  check_sources(*store);
  schedule_copy(*store);
  made(self->async).bulk_copies.add(std::move(store));
}

}  // namespace sim

// [to], [from], bytes; and to shared memory, [mbarrier] and the blocks of a multicast
void cuco_sim::ptx::bulk_copy(Call call) {
  ENTER();
  const Form& form = form_of(call);
  const uint64_t* values = call.values;
  const size_t bytes = uint32_t(values[2]);
  if (bytes % 16) fail("crash", "%s is given %zu bytes, which is not a multiple of 16", form.opcode, bytes);
  if (call.count != (form.to_global ? 3 : 4 + form.has("multicast::cluster"))) malformed(form);
  const bool from_global = !form.to_global && form.has("global");
  char* from = from_global ? reinterpret_cast<char*>(values[1]) : find_shared(values[1], false).data;
  const Shared to =
      form.to_global ? Shared{nullptr, reinterpret_cast<char*>(values[0])} : find_shared(values[0], form.in_cluster);
  check_alignment(form, from, 16), check_alignment(form, to.data, 16);
  if (!from || !to.data) fail("crash", "%s is given a null pointer", form.opcode);

  const Kind* kind = form.calculation ? &form.kind() : nullptr;
  const AsyncPtr copy = form.to_global ? bulk_store(form, kind) : bulk_load(to);
  copy->from = {{from, bytes}}, copy->to = {{to.data, bytes}};
  if (form.to_global) return issue_store(copy);
  if (kind) copy->reduction = &form, copy->kind = kind;
  issue_load(form, *copy, to, find_shared(values[3], form.in_cluster), values[call.count - 1]);
}

// [to], the values, [mbarrier]
void cuco_sim::ptx::store_later(Call call) {
  ENTER();
  const Form& form = form_of(call);
  if (call.count != form.vector + 2) malformed(form);
  const Shared to = find_shared(call.values[0]);
  check_alignment(form, to.data, form.bytes());
  const AsyncPtr store = bulk_load(to);
  for (int i = 0; i < form.vector; ++i)
    store->data.append(reinterpret_cast<char*>(&call.values[1 + i]), form.kind().bytes());
  store->to = {{to.data, form.bytes()}};
  if (form.calculation) store->reduction = &form, store->kind = &form.kind();
  issue_load(form, *store, to, find_shared(call.values[call.count - 1]), 0);
}
