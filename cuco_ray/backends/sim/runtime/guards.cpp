// The memory checks pass over a thread's own stack and the host's memory. In the guarded build, g++ reports on those.
#include "world.h"

extern "C" void __ubsan_handle_type_mismatch_v1(const void*, const char* address) {
  if (size_t(address - self->stack) >= self->stack_bytes) return;
  ENTER();
  fail("out of bounds", "it accesses a local variable beyond its end. Check the index into the thread's own array");
}

// The layouts of UndefinedBehaviorSanitizer.
struct GuardedType {
  uint16_t kind, width_and_sign;
  char name[];
};
struct GuardedIndex {
  const char* file;
  uint32_t line, column;
  const GuardedType *array, *index;
};

// Device code runs on from one row of a tile into the next, and forms addresses that a predicate then leaves unused.
// So there only the accesses count.
extern "C" void __ubsan_handle_out_of_bounds(const GuardedIndex* where, uint64_t index) {
  if (!self->on_host) return;
  ENTER();
  const int unused = 64 - std::min(1 << (where->index->width_and_sign >> 1), 64);
  const int64_t value = where->index->width_and_sign & 1 ? int64_t(index << unused) >> unused : index;
  fail("out of bounds", "host code takes element %ld of an array of the type %.200s", value, where->array->name);
}
