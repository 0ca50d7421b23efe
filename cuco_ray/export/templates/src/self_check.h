// The winner against the baseline, on this machine. The judge may have had another GPU model, SM count or link.
#pragma once
#include "instance.h"

namespace exported {

// The GPU is stuck, so there is nothing to fall back on.
struct Hang : std::runtime_error {
  using runtime_error::runtime_error;
};

// Collective, and waits for the device. Throws on every rank if one of them gets other values from the winner.
// It runs once for each communicator, shape and SM count, in memory of its own.
void self_check(const Machine& machine, const Shape& shape, const API(options)& options);

}  // namespace exported
