// The memory checks pass over a thread's own stack. There, g++'s -fsanitize=object-size knows where a variable ends.
#include "world.h"

extern "C" void __ubsan_handle_type_mismatch_v1(const void*, const char* address) {
  if (size_t(address - self->stack) >= self->stack_bytes) return;
  ENTER();
  fail("out of bounds", "it accesses a local variable beyond its end. Check the index into the thread's own array");
}
