// Bulk copies and wgmma go around the path of ordinary accesses. Only a proxy fence orders them after one.
#include <unordered_set>

#include "async.h"

namespace sim {
namespace {

struct ProxyFence {
  Key thread;
  Tick tick;
  Clock clock;
};
struct ProxyFences {
  Tick shared = 0, global = 0;          // the latest
  std::vector<ProxyFence> by_warp[32];  // those that cover shared memory, oldest first
};
std::unordered_map<Key, ProxyFences> proxy_fences;  // by block
std::unordered_set<Site> bulk_stores, engine_sites;

void forget_old_fences() {
  static Tick since;
  if (std::exchange(since, horizon) != horizon) proxy_fences.clear();
}

const ProxyFences* fences_of(Key agent) {
  forget_old_fences();
  const auto found = proxy_fences.find(agent & kBlock);
  return found == proxy_fences.end() ? nullptr : &found->second;
}

bool is_thread(Key agent) { return agent & ~kBlock && !is_async(agent); }
int warp_of(Key thread) { return (thread >> 8 & 255) - 1; }

// Whether one of a warp's fences follows the access, and comes before the issue.
bool fenced_by(const std::vector<ProxyFence>& fences, Key agent, Tick access, const Async& load) {
  const auto first = std::ranges::upper_bound(fences, access, {}, &ProxyFence::tick);
  return std::any_of(first, fences.end(), [&](const ProxyFence& fence) {
    return look_up(fence.clock, agent).ran > access && look_up(load.clock, fence.thread).ran > fence.tick;
  });
}

bool fenced_between(Key agent, Tick access, const Async& load) {
  const ProxyFences *theirs = fences_of(agent), *ours = fences_of(load.issuer);
  const auto fenced = [&](const std::vector<ProxyFence>& fences) { return fenced_by(fences, agent, access, load); };
  // The likely warps first.
  if (theirs && fenced(theirs->by_warp[warp_of(agent)])) return true;
  if (ours && fenced(ours->by_warp[warp_of(load.issuer)])) return true;
  return (theirs && std::ranges::any_of(theirs->by_warp, fenced)) || (ours && std::ranges::any_of(ours->by_warp, fenced));
}

}  // namespace

void note_engine(Site site) { engine_sites.insert(site); }
void note_bulk_store(Site site) { bulk_stores.insert(site); }

// Any fence counts that the writer's or the reader's block has run since the store.
void check_sources(const Async& operation) {
  const bool shared = is_shared(first_data(operation.from));
  const auto fenced = [&](Key agent, Tick write) {
    const ProxyFences* fences = fences_of(agent);
    return fences && (shared ? fences->shared : fences->global) > write;
  };
  const char* at;
  const AccessVisitor check = [&](Key writer, Tick write, Site site) {
    if (!is_thread(writer) || bulk_stores.count(site) || fenced(self->key, write) || fenced(writer, write)) return;
    const Known known = look_up(operation.clock, writer);
    const bool kernel_ended = known.settled > write || (same(kStream, writer, self->key) && write < operation.floor);
    if (kernel_ended || known.ran <= write) return;  // the second is a plain race
    report.in_one_block = same(kBlock, writer, self->key);
    fail("race",
         "%s reads %s, which an ordinary store has written (%s, at @%x@), with no proxy fence between them. Add "
         "fence.proxy.async%s after the stores, before the barrier or after the wait that follows them",
         operation.engine.name, describe(at).c_str(), describe(writer).c_str(), site,
         shared ? ".shared::cta" : ".global");
  };
  Tick seen = 0;
  for (const Range& range : operation.from)
    if ((at = range.data)) each_last(Last::write, range.data, range.bytes, seen, check);
}

// A thread may arrive on a barrier while its load is still queued, and the copy then overtakes that load.
void check_target(const Async& load) {
  const auto [data, bytes] = load.to[0];
  if (!data || load.from.empty()) return;  // st.async has no source, and is no bulk copy
  const AccessVisitor check = [&](Key agent, Tick access, Site site) {
    if (!is_thread(agent) || engine_sites.count(site) || fenced_between(agent, access, load)) return;
    if (look_up(load.clock, agent).ran <= access) return;  // a plain race
    report.in_one_block = same(kBlock, agent, self->key);
    fail("race",
         "%s overwrites %s, which an ordinary load or store has used (%s, at @%x@), with no proxy fence between them. "
         "It can overtake that access, even across an mbarrier. Add fence.proxy.async.shared::cta between the wait for "
         "the free buffer and the bulk load, or before each user hands the buffer back",
         load.engine.name, describe(load.to[0].data).c_str(), describe(agent).c_str(), site);
  };
  for (const Last kind : {Last::read, Last::far_read, Last::write}) {
    Tick seen = 0;
    each_last(kind, data, bytes, seen, check);
  }
}

}  // namespace sim

void cuco_sim::ptx::proxy_fence(Call call) {
  ENTER();
  const Form& form = form_of(call);
  cover(self->site, kSharedSiteRan);
  forget_old_fences();
  ProxyFences& fences = proxy_fences[self->block->key];
  tick();
  if (!form.shared) fences.global = now;
  if (form.to_global) return;
  fences.shared = now;
  fences.by_warp[warp_of(self->key)].push_back({self->key, now, knowledge()});
}
