// The types of workload.h, and the arithmetic of its shapes.
#pragma once
#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace exported {

using Sizes = std::vector<int64_t>;

struct Dimension {
  std::string name;
  bool varies;
};

// An element's bits. A float has a sign, then its exponent, then its mantissa; an integer has no exponent.
struct Format {
  size_t bytes;
  int exponent_bits;
};

// How far two right results may be apart.
struct Tolerance {
  double relative, absolute;
  bool any_order;  // the order of its values may depend on timing
};

struct TensorKind {
  std::string name;
  Format format;
  bool input, output, ordinary, constant;
  int role, valid_rows;  // places in `roles` and `tensor_kinds`, or -1
  Tolerance tolerance;
  Sizes (*extents)(const Sizes& dims, int64_t ranks);
};

struct Role {
  std::string name;
  bool (*has)(int64_t rank, int64_t ranks);
};

struct Range {
  int64_t min, max, step;

  bool holds(int64_t size) const { return min <= size && size <= max && (size - min) % step == 0; }
};

// Inputs for the self-check, as pieces of samples.bin. A piece that is shorter than its tensor repeats.
struct Sample {
  struct Piece {
    size_t offset, bytes;
  };
  Sizes dims;
  std::vector<std::vector<Piece>> pieces;  // by rank, then by tensor
};

struct Shape {
  int ranks;
  std::vector<Range> ranges;
  std::vector<Sample> samples;  // the largest sizes come first

  bool holds(const Sizes& dims) const {
    return std::ranges::equal(ranges, dims, [](Range range, int64_t size) { return range.holds(size); });
  }

  bool contains(const Shape& other) const {
    return std::ranges::equal(ranges, other.ranges, [](Range own, Range inner) {
      return own.holds(inner.min) && own.holds(inner.max) && (inner.min == inner.max || inner.step % own.step == 0);
    });
  }

  // Its largest sizes up to `limit`. If it has none, it does not hold the result, or the result is over the limit.
  Sizes largest_within(Sizes limit) const {
    for (size_t i = 0; i < limit.size(); ++i) {
      const Range range = ranges[i];
      limit[i] = range.min + (std::min(limit[i], range.max) - range.min) / range.step * range.step;
    }
    return limit;
  }
};

using std::max, std::min;

inline int64_t wide(int64_t value) { return value; }

inline int64_t floor_div(int64_t a, int64_t b) {
  if (b == 0) throw std::invalid_argument("a shape divides by zero");
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

inline int64_t floor_mod(int64_t a, int64_t b) { return a - b * floor_div(a, b); }
inline int64_t cdiv(int64_t a, int64_t b) { return -floor_div(-a, b); }

inline int64_t exact_div(int64_t a, int64_t b) {
  if (floor_mod(a, b)) throw std::invalid_argument(std::to_string(a) + " is not a multiple of " + std::to_string(b));
  return a / b;
}

}  // namespace exported
