// The report, and findings in words. A finding ends the process.
#include <csignal>
#include <cstdarg>
#include <sys/time.h>
#include <sysexits.h>
#include <ucontext.h>
#include <unistd.h>

#include "wire.h"
#include "world.h"

namespace sim {
namespace {

std::string vformat(const char* pattern, va_list values) {
  char text[2048];
  vsnprintf(text, sizeof text, pattern, values);
  return text;
}

// Counting from 1, with the steps that ageing has skipped.
int64_t age_of(const Cue& step) {
  int64_t skipped = 0;
  for (const Jump& jump : report.jumps) skipped = jump.step <= step.number ? jump.skipped : skipped;
  return step.number + 1 + skipped;
}

const Stream::Record* record_of(Key agent) {
  if (is_host(agent)) return nullptr;
  const Stream::Record* found = nullptr;
  for (const Stream::Record& record : stream_of(agent).history)
    if (record.first <= uint32_t(agent >> 16)) found = &record;
  return found;
}

std::string describe_wait(const Actor& actor) {
  const Actor::Wait& wait = actor.wait;
  const Poll* poll = nullptr;
  for (const Poll& candidate : actor.polls)
    if (candidate.repeats && (!poll || candidate.repeats > poll->repeats)) poll = &candidate;
  std::string text;
  if (wait.what) {
    text = format("waits for %s", wait.what);
    if (wait.counter != -1 || wait.peer >= 0) text += format(" %d", wait.counter);
    if (wait.peer >= 0) text += format(" from rank %d", wait.peer);
    if (wait.expected) text += format(" to reach %lu", wait.expected);
    if (poll) text += format("; it stays at %lu", poll->value);
    return text;
  }
  if (actor.blocked_at) return format("waits for %s", actor.blocked_at);
  return poll ? format("spins on %s, which stays at %lu", describe(poll->at).c_str(), poll->value) : "keeps running";
}

// Where in the kernel's library a signal came, or 0.
Site interrupted_at([[maybe_unused]] const ucontext_t& context) {
  size_t address = 0;
#if defined(__x86_64__)
  address = context.uc_mcontext.gregs[REG_RIP];
#elif defined(__aarch64__)
  address = context.uc_mcontext.pc;
#endif
  const size_t place = self ? address - size_t(self->rank->library) : library_bytes;
  return place < library_bytes ? place : 0;
}

void on_signal(int number, siginfo_t* info, void* context) {
  const Site site = interrupted_at(*static_cast<ucontext_t*>(context));
  if (number == SIGVTALRM) {
    // g++ puts no hook in an empty loop, so only a timer can notice one.
    static uint64_t last_count;
    const uint64_t count = work + spent.basic_blocks;
    if (std::exchange(last_count, count) != count || !site) return;
  }
  if (site) self->site = site;
  if (number == SIGVTALRM) fail("hang", "a loop never ends");
  if (self->block && number == SIGFPE) fail("unsupported", "an integer division by zero, which does not trap on a GPU");
  if (self->block && number == SIGSEGV && info->si_code == SI_KERNEL)  // of an aligned vector instruction
    fail("crash", "it accesses 16 bytes at a misaligned address");
  if (self->block && number == SIGSEGV) fail("unsupported", "device code that faults outside the memory checks");
  fail("crash", "the process ends with the signal \"%s\"", strsignal(number));
}

}  // namespace

std::string format(const char* pattern, ...) {
  va_list values;
  va_start(values, pattern);
  const std::string text = vformat(pattern, values);
  va_end(values);
  return text;
}

void finish(const char* cause, const std::string& message) {
  report.cause = cause, report.message = message, report.work = work;
  report.unfinished_launch = first_unfinished_launch();
  if (*cause && self && self->step) report.failed_step = self->step->number;
  if (self && !strcmp(cause, "unsupported")) cover(self->site, kSharedSiteRan);  // so that a real run looks for it
  for (size_t site = 0; site < std::min(library_bytes, sizeof coverage); ++site) {
    if (coverage[site] & kBlockRan) report.blocks.push_back(site);
    if (coverage[site] & kSharedSiteRan) report.shared_sites.push_back(site);
  }
  FILE* file = fopen("report.json", "w");
  if (file) write(file, report);
  _exit(!file || fclose(file) || fflush(outputs) || ferror(outputs) ? EX_IOERR : 0);
}

void fail(const char* cause, const char* pattern, ...) {
  va_list values;
  va_start(values, pattern);
  const std::string text = vformat(pattern, values);
  finish(cause, self ? format("%s.\n  in %s, at @%x@", text.c_str(), describe(self->key).c_str(), self->site) : text);
}

const Cue* step_of(Key agent) {
  const Stream::Record* record = record_of(agent);
  return record ? record->step : nullptr;
}

std::string describe(Key agent) {
  std::string text = format("rank %d, ", rank_of(agent));
  if (is_host(agent)) return text + "host code";
  const Stream& stream = stream_of(agent);
  const Stream::Record* record = record_of(agent);
  if (is_async(agent))
    text += format("block %u, %s", uint32_t(agent >> 16) - record->first - 1,
                   self && self->key == agent && self->engine ? self->engine : "an asynchronous copy");
  else if (agent & ~kBlock)
    text += format("block %u, thread %d", uint32_t(agent >> 16) - record->first - 1,
                   (int(agent >> 8 & 255) - 1) * 32 + int(agent & 255) - 1);
  else if (record)
    text += record->what;
  if (&stream != ranks[rank_of(agent)].main) text += " on " + stream.name;
  return record && record->step ? text + format(", step %ld", age_of(*record->step)) : text;
}

void report_hang() {
  struct Group {
    const Actor* first;
    int count;
  };
  // Threads that poll come first: barriers and streams mostly wait for them.
  std::map<std::tuple<int, int, Site>, Group> groups;
  for (const Actor& actor : actors) {
    const bool resting = !actor.block && (!actor.blocked_at || !actor.site);
    if (!actor.alive || resting) continue;
    const int order = !actor.block ? 1 : actor.blocked_at ? 2 : 0;
    Group& group = groups.try_emplace({order, actor.rank->index, actor.site}, Group{&actor, 0}).first->second;
    if (actor.key < group.first->key) group.first = &actor;
    ++group.count;
  }
  std::string message = "nothing can make progress any more.";
  int shown[3] = {};
  for (const auto& [where, group] : groups) {
    if (++shown[std::get<0>(where)] > 4) continue;
    message += format("\n  %s, %s", describe(group.first->key).c_str(), describe_wait(*group.first).c_str());
    if (group.count > 1) message += format(" (%d more threads wait here)", group.count - 1);
    message += format(", at @%x@", group.first->site);
  }
  if (!groups.empty()) self = const_cast<Actor*>(groups.begin()->second.first);
  finish("hang", message);
}

void catch_signals() {
  static char spare[1 << 17];
  const stack_t stack{spare, 0, sizeof spare};
  sigaltstack(&stack, nullptr);
  struct sigaction action = {};
  action.sa_sigaction = on_signal, action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;
  for (const int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP, SIGVTALRM})
    sigaction(number, &action, nullptr);
  const itimerval period{{0, 200'000}, {0, 200'000}};
  setitimer(ITIMER_VIRTUAL, &period, nullptr);
}

}  // namespace sim

void cuco_sim::unsupported(const char* construct) {
  ENTER();
  sim::fail("unsupported", "%s", construct);
}

void cuco_sim::reject(const char* cause, const char* pattern, ...) {
  ENTER();
  va_list values;
  va_start(values, pattern);
  sim::fail(cause, "%s", sim::vformat(pattern, values).c_str());
}

void cuco_sim::waiting_for(const char* what, int peer, int counter, uint64_t expected) {
  sim::self->wait = {what, peer, counter, expected};
}

extern "C" void __wrap___assert_fail(const char* condition, const char*, unsigned, const char*) {
  ENTER();
  report.refused = true;
  sim::fail("crash", "the assertion `%s` fails", condition);
}

extern "C" void __wrap_exit(int status) {
  ENTER();
  sim::fail("crash", "the kernel ends the process, with status %d", status);
}
