// Whether the winner's output is the baseline's, as far as the workload's tolerance asks.
#pragma once
#include <cmath>
#include <cstring>
#include <span>

#include "tables.h"

namespace exported {

using Bytes = std::span<const unsigned char>;

// NaN stands for infinity too. An integer comes out unsigned.
inline double decode(const unsigned char* element, Format format) {
  uint64_t bits = 0;
  memcpy(&bits, element, format.bytes);
  if (!format.exponent_bits) return bits;
  const int mantissa_bits = 8 * format.bytes - 1 - format.exponent_bits, top = (1 << format.exponent_bits) - 1;
  const uint64_t one = uint64_t(1) << mantissa_bits, mantissa = bits & (one - 1);
  const int exponent = bits >> mantissa_bits & top;
  // float8_e4m3fn uses its top exponent for numbers, but for one NaN.
  if (exponent == top && (format.exponent_bits != 4 || mantissa == one - 1)) return NAN;
  const double size = std::ldexp(exponent ? one + mantissa : mantissa, max(exponent, 1) - top / 2 - mantissa_bits);
  return bits >> (8 * format.bytes - 1) ? -size : size;
}

// The first value that is too far off, in words, or nothing. A small value may be what is left of a sum of typical ones.
template <class Values, class Same>
std::string first_mismatch(size_t count, Values got, Values wanted, Same same_bits, Format format, Tolerance tolerance) {
  double squares = 0, samples = 0;
  for (size_t i = 0; i < count; i += count >> 20 | 1, ++samples)
    if (const double value = wanted(i); !std::isnan(value)) squares += value * value;
  const double typical = std::sqrt(squares / samples), range = std::ldexp(1, 8 * format.bytes);
  for (size_t i = 0; i < count; ++i) {
    if (same_bits(i)) continue;
    const double own = got(i), other = wanted(i);
    double error = std::abs(own - other);
    if (!format.exponent_bits) error = min(error, range - error);  // -1 is next to 0
    const double allowed = tolerance.absolute + (tolerance.relative ? tolerance.relative * max(std::abs(other), typical) : 0);
    if (error <= allowed || (std::isnan(own) && std::isnan(other))) continue;
    return "value " + std::to_string(i) + " is " + std::to_string(own) + ", and the baseline's " + std::to_string(other);
  }
  return "";
}

inline std::string compare(Bytes got, Bytes wanted, Format format, Tolerance tolerance) {
  if (got.size() != wanted.size()) return "it has another number of valid rows than the baseline's";
  if (std::ranges::equal(got, wanted)) return "";
  const size_t count = got.size() / format.bytes;
  const auto in_order = [&](Bytes bytes) { return [=](size_t i) { return decode(&bytes[i * format.bytes], format); }; };
  const auto sorted = [&](Bytes bytes) {
    std::vector<double> values(count);
    for (size_t i = 0; i < count; ++i) values[i] = in_order(bytes)(i);
    std::sort(values.begin(), std::partition(values.begin(), values.end(), [](double value) { return !std::isnan(value); }));
    return [values = std::move(values)](size_t i) { return values[i]; };
  };
  const auto same_bits = [&](size_t i) { return !memcmp(&got[i * format.bytes], &wanted[i * format.bytes], format.bytes); };
  const std::string found = first_mismatch(count, in_order(got), in_order(wanted), same_bits, format, tolerance);
  if (found.empty() || !tolerance.any_order) return found;
  return first_mismatch(count, sorted(got), sorted(wanted), [](size_t) { return false; }, format, tolerance).empty() ? "" : found;
}

}  // namespace exported
