// The self-check's comparison, which needs no GPU.
#include <cassert>

#include "compare.h"

using namespace exported;

template <class T> bool same(std::vector<T> got, std::vector<T> wanted, int exponent_bits, Tolerance tolerance) {
  const auto bytes = [](const std::vector<T>& all) { return Bytes((const unsigned char*)all.data(), all.size() * sizeof(T)); };
  return compare(bytes(got), bytes(wanted), {sizeof(T), exponent_bits}, tolerance).empty();
}

template <class T> double value(T bits, int exponent_bits) { return decode((const unsigned char*)&bits, {sizeof bits, exponent_bits}); }

int main() {
  assert(value(-1.5e-300, 11) == -1.5e-300 && value(1e-42f, 8) == 1e-42f);
  assert(value<uint16_t>(0xC020, 8) == -2.5 && value<uint16_t>(0x7BFF, 5) == 65504);
  assert(value<uint8_t>(0x7E, 4) == 448 && std::isnan(value<uint8_t>(0x7F, 4)) && value<uint8_t>(0x7B, 5) == 57344);

  const Tolerance exact{}, loose{.relative = 0.01}, unordered{.any_order = true}, one{.absolute = 1};
  assert(same<float>({100.5, 0.5, NAN}, {100, 0, -NAN}, 8, loose));
  assert(!same<float>({100, 2}, {100, 0}, 8, loose));
  assert(!same<float>({100, NAN}, {100, 0}, 8, loose));
  assert(!same<float>({1.0000001f}, {1}, 8, exact));
  assert(!same<float>({1}, {1, 1}, 8, exact));
  assert(!same<int>({1, 2}, {2, 1}, 0, exact) && same<int>({1, 2}, {2, 1}, 0, unordered) && !same<int>({1, 1}, {2, 1}, 0, unordered));
  assert(same<int8_t>({-1}, {0}, 0, one) && !same<int8_t>({-2}, {0}, 0, one));
}
