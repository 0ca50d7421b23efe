// Knobs that the host reads from the sweep's dimensions, so that one build serves all their values.
// tuner.py puts this before a seed.
#include <cuco_ray/kernel.cuh>

inline thread_local cuco_ray::Context* knobs_context;

struct SweptKnob {
  const char* name;
  operator int() const { return knobs_context->dim(name); }
};

template <class Kernel> struct WithSweptKnobs : Kernel {
  explicit WithSweptKnobs(cuco_ray::Context& ctx) : Kernel(*(knobs_context = &ctx)) {}
};
