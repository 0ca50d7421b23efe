// PTX's arithmetic, comparisons and conversions. Approximate instructions give the exact result, rounded.
#include <cfloat>

#include "ptx.h"

namespace sim {

using cuco_sim::Type;
using Wide = __int128;

struct Integers {
  const Form& form;
  int bits;
  Wide a, b;         // as the type reads them
  uint64_t word[4];  // all operands, as given

  Wide product() const { return Wide(__uint128_t(a) * b) >> (form.high ? bits : 0); }
  uint64_t pattern() const { return word[0] & ~uint64_t{0} >> (64 - bits); }
  int shift() const { return std::min<uint32_t>(word[1], bits); }
};

struct Floats {
  const Form& form;
  double a, b, c;
};

struct Calculation {
  std::string_view name;
  Wide (*integers)(const Integers&);
  double (*floats)(const Floats&);
};

namespace {

uint64_t low_bits(int count) { return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1; }

double extreme(const Floats& x, bool greatest) {
  if (x.form.words.size() > 2 && x.form.has("NaN") && std::isunordered(x.a, x.b)) return NAN;
  const bool magnitudes = x.form.words.size() > 3 && x.form.has("abs");
  const double a = magnitudes ? fabs(x.a) : x.a, b = magnitudes ? fabs(x.b) : x.b;
  const double result = a == b ? (std::signbit(a) == greatest ? b : a) : greatest ? fmax(a, b) : fmin(a, b);
  return magnitudes && std::signbit(x.a) != std::signbit(x.b) ? -result : result;
}

Wide permute(const Integers& x) {
  const uint64_t bytes = x.word[1] << 32 | uint32_t(x.word[0]);
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    const unsigned choice = x.word[2] >> 4 * i, byte = bytes >> 8 * (choice & 7) & 255;
    result |= (choice & 8 ? byte / 128 * 255 : byte) << 8 * i;
  }
  return result;
}

Wide truth_table(const Integers& x) {
  uint64_t result = 0;
  for (int row = 0; row < 8; ++row)
    if (x.word[3] >> row & 1)
      result |=
          (row & 4 ? x.word[0] : ~x.word[0]) & (row & 2 ? x.word[1] : ~x.word[1]) & (row & 1 ? x.word[2] : ~x.word[2]);
  return result;
}

Wide funnel(const Integers& x) {
  const int by = x.form.has("clamp") ? std::min<uint32_t>(x.word[2], 32) : x.word[2] % 32;
  const uint64_t both = x.word[1] << 32 | uint32_t(x.word[0]);
  return x.form.has("l") ? both << by >> 32 : both >> by;
}

Wide extract(const Integers& x) {
  const int length = std::min<int>(x.word[2] & 255, 64);
  const Wide field = x.a >> std::min<int>(x.word[1] & 255, 64) & low_bits(length);
  return x.form.kind().family == 's' && length && field >> (length - 1) ? field - (Wide(1) << length) : field;
}

Wide insert(const Integers& x) {
  const int at = std::min<int>(x.word[2] & 255, 64);
  const Wide mask = Wide(__uint128_t(low_bits(x.word[3] & 255)) << at);
  return (x.b & ~mask) | (Wide(__uint128_t(x.a) << at) & mask);
}

Wide highest_bit(const Integers& x) {
  const uint64_t magnitude = x.a < 0 ? ~x.a : x.a;
  if (!magnitude) return -1;
  return x.form.has("shiftamt") ? __builtin_clzll(magnitude) - (64 - x.bits) : 63 - __builtin_clzll(magnitude);
}

Wide reverse(const Integers& x) {
  uint64_t result = 0;
  for (int i = 0; i < x.bits; ++i) result |= (x.word[0] >> i & 1) << (x.bits - 1 - i);
  return result;
}

Wide dot_product(const Integers& x) {
  const auto byte = [&](int operand, int i) {
    const uint8_t value = x.word[operand] >> 8 * i;
    return x.form.kind(operand).family == 's' ? int(int8_t(value)) : int(value);
  };
  Wide sum = x.word[2];
  for (int i = 0; i < 4; ++i) sum += byte(0, i) * byte(1, i);
  return sum;
}

#define INTEGERS(result) [](const Integers& x) -> Wide { return result; }
#define FLOATS(result) [](const Floats& x) -> double { return result; }
const Calculation kCalculations[] = {
    {"add", INTEGERS(x.a + x.b), FLOATS(x.a + x.b)},
    {"sub", INTEGERS(x.a - x.b), FLOATS(x.a - x.b)},
    {"mul", INTEGERS(x.product()), FLOATS(x.a * x.b)},
    {"mad", INTEGERS(x.product() + x.word[2]), FLOATS(fma(x.a, x.b, x.c))},
    {"fma", nullptr, FLOATS(fma(x.a, x.b, x.c))},
    {"div", INTEGERS(x.b ? x.a / x.b : -1), FLOATS(x.a / x.b)},
    {"rem", INTEGERS(x.b ? x.a % x.b : -1)},
    {"abs", INTEGERS(x.a < 0 ? -x.a : x.a), FLOATS(fabs(x.a))},
    {"neg", INTEGERS(-x.a), FLOATS(-x.a)},
    {"min", INTEGERS(std::min(x.a, x.b)), FLOATS(extreme(x, false))},
    {"max", INTEGERS(std::max(x.a, x.b)), FLOATS(extreme(x, true))},
    {"copysign", nullptr, FLOATS(copysign(x.b, x.a))},
    {"rcp", nullptr, FLOATS(1 / x.a)},
    {"sqrt", nullptr, FLOATS(sqrt(x.a))},
    {"rsqrt", nullptr, FLOATS(1 / sqrt(x.a))},
    {"ex2", nullptr, FLOATS(exp2(x.a))},
    {"lg2", nullptr, FLOATS(log2(x.a))},
    {"sin", nullptr, FLOATS(sin(x.a))},
    {"cos", nullptr, FLOATS(cos(x.a))},
    {"tanh", nullptr, FLOATS(tanh(x.a))},
    {"and", INTEGERS(x.a & x.b)},
    {"or", INTEGERS(x.a | x.b)},
    {"xor", INTEGERS(x.a ^ x.b)},
    {"not", INTEGERS(~x.a)},
    {"cnot", INTEGERS(!x.a)},
    {"shl", INTEGERS(Wide(__uint128_t(x.a) << x.shift()))},
    {"shr", INTEGERS(x.a >> x.shift())},
    {"popc", INTEGERS(__builtin_popcountll(x.pattern()))},
    {"clz", INTEGERS(x.a ? __builtin_clzll(x.pattern()) - (64 - x.bits) : x.bits)},
    {"brev", reverse},
    {"bfind", highest_bit},
    {"bfe", extract},
    {"bfi", insert},
    {"shf", funnel},
    {"prmt", permute},
    {"lop3", truth_table},
    {"dp4a", dot_product},
    // Of atomics, where `a` is what was there.
    {"exch", INTEGERS(x.b)},
    {"inc", INTEGERS(x.a >= x.b ? 0 : x.a + 1)},
    {"dec", INTEGERS(!x.a || x.a > x.b ? x.b : x.a - 1)},
};
#undef INTEGERS
#undef FLOATS

Wide whole(const Kind& kind, uint64_t word) {
  return kind.family == 's' ? Wide(int64_t(kind.extended(word))) : Wide(kind.extended(word));
}

template <class T> T clamped(const Kind& kind, T value) {
  const Wide least = kind.family == 's' ? -(Wide(1) << (kind.bits - 1)) : 0;
  return std::clamp(value, T(least), T(least + (Wide(1) << kind.bits) - 1));
}

double flushed(const Form& form, const Kind& kind, double value) {
  return form.ftz && fabs(value) < (kind.type == Type::f16 ? 0x1p-14 : FLT_MIN) ? copysign(0, value) : value;
}

uint64_t float_result(const Form& form, const Kind& kind, double value) {
  if (form.sat) value = value > 0 ? std::min(value, 1.0) : 0;
  if (form.relu && value <= 0) value = 0;
  uint64_t word = rounded(kind, flushed(form, kind, value), form.integral ? Rounding::nearest : form.rounding);
  if (form.finite && std::isinf(kind.number(word))) --word;
  if (kind.name == "tf32" && std::isfinite(value)) {
    const bool away = form.has("rna") || word >> 13 & 1;
    word = (word + (form.rounding == Rounding::zero ? 0 : 0xFFF + away)) & ~0x1FFFu;
  }
  return word;
}

uint64_t convert_lane(const Form& form, const Kind& to, const Kind& from, uint64_t word) {
  if (to.family != 'f' && from.family != 'f')
    return to.extended(form.sat ? clamped(to, whole(from, word)) : whole(from, word));
  double value =
      from.type == Type::f32 && from.family == 'f' ? flushed(form, from, from.number(word)) : from.number(word);
  if (form.integral) {
    const double choices[] = {nearbyint(value), trunc(value), floor(value), ceil(value)};
    value = choices[int(form.rounding)];
  }
  if (to.family == 'f') return float_result(form, to, value);
  return value != value ? 0 : to.extended(clamped(to, Wide(std::clamp(value, -0x1p65, 0x1p65))));
}

// Of two floats that make a pair, the first goes to the upper half.
uint64_t convert(const Form& form, uint64_t a, uint64_t b, uint64_t c) {
  const Kind &to = form.kind(0), &from = form.kind(1);
  if (form.has("pack")) {
    const auto part = [&](uint64_t word) { return convert_lane(form, to, from, word) & low_bits(to.bits); };
    return (c << to.bits | part(a)) << to.bits | part(b);
  }
  if (to.lanes == 1) return convert_lane(form, to, from, a);
  const uint64_t upper = from.lanes == 2 ? a >> from.bits : a, lower = from.lanes == 2 ? a : b;
  return convert_lane(form, to, from, upper) << to.bits | convert_lane(form, to, from, lower);
}

bool compare(const Form& form, uint64_t a, uint64_t b, bool other) {
  const Kind& kind = form.kind();
  if (kind.lanes > 1) malformed(form);
  const std::partial_ordering order = kind.family == 'f'
                                          ? flushed(form, kind, kind.number(a)) <=> flushed(form, kind, kind.number(b))
                                          : std::partial_ordering(whole(kind, a) <=> whole(kind, b));
  const std::string_view test = *std::find_if(form.words.begin() + 1, form.words.end() - 1, [](std::string_view word) {
    return word != "ftz" && !find_calculation(word);
  });
  const std::string_view base = test.substr(0, 2);
  const bool holds = order == std::partial_ordering::unordered ? test == "nan" || test.back() == 'u'
                     : base == "eq"                            ? order == 0
                     : base == "ne"                            ? order != 0
                     : base == "lt" || base == "lo"            ? order < 0
                     : base == "le" || base == "ls"            ? order <= 0
                     : base == "gt" || base == "hi"            ? order > 0
                     : base == "ge" || base == "hs"            ? order >= 0
                                                               : test == "num";
  if (!form.calculation) return holds;
  return form.has("and") ? holds && other : form.has("or") ? holds || other : holds != other;
}

uint64_t calculate_lane(const Form& form, const Kind& kind, uint64_t a, uint64_t b, uint64_t c, uint64_t d) {
  const Calculation* calculation = form.calculation;
  if (!calculation || (kind.family == 'f' ? !calculation->floats : !calculation->integers)) malformed(form);
  if (kind.family == 'f') {
    const auto read = [&](uint64_t word) { return flushed(form, kind, kind.number(word)); };
    return float_result(form, kind, calculation->floats({form, read(a), read(b), read(c)}));
  }
  Wide result = calculation->integers({form, kind.bits, whole(kind, a), whole(kind, b), {a, b, c, d}});
  if (form.sat) result = clamped(kind, result);
  if (form.relu && result < 0) result = 0;
  return result & low_bits(kind.bits << form.wide);
}

}  // namespace

uint64_t Kind::extended(uint64_t word) const {
  return family == 's' ? int64_t(word << (64 - bits)) >> (64 - bits) : word & low_bits(bits);
}

double Kind::number(uint64_t word) const {
  return family == 'f' ? load_number(type, &word) : double(whole(*this, word));
}

const Calculation* find_calculation(std::string_view name) {
  for (const Calculation& calculation : kCalculations)
    if (calculation.name == name) return &calculation;
  return nullptr;
}

// For the instructions that products and attention run on every element.
Shortcut find_shortcut(std::string_view opcode) {
  if (opcode == "ex2.approx.ftz.f32")
    return [](uint64_t a, uint64_t) -> uint64_t {
      const float power = __builtin_bit_cast(float, uint32_t(a));
      return power < -126 ? 0 : __builtin_bit_cast(uint32_t, exp2f(power));
    };
  if (opcode == "cvt.rn.bf16x2.f32")
    return [](uint64_t a, uint64_t b) -> uint64_t {
      const auto half = [](uint32_t word) {
        return word << 1 > 0xFF000000 ? 0x7FFF : (word + 0x7FFF + (word >> 16 & 1)) >> 16;
      };
      return half(a) << 16 | half(b);
    };
  return nullptr;
}

uint64_t rounded(const Kind& kind, double value, Rounding rounding) {
  if (value != value) return low_bits(kind.bits - 1);
  uint64_t word = 0;
  store_number(kind.type, &word, value);
  if (rounding == Rounding::nearest) return word;
  const bool inward = rounding == Rounding::zero || (rounding == Rounding::down) != std::signbit(value);
  const double nearest = fabs(kind.number(word));
  return inward ? word - (nearest > fabs(value)) : word + (nearest < fabs(value));
}

uint64_t calculate(const Form& form, const Kind& kind, uint64_t a, uint64_t b, uint64_t c, uint64_t d) {
  const uint64_t lower = calculate_lane(form, kind, a, b, c, d);
  if (kind.lanes == 1) return lower;
  return calculate_lane(form, kind, a >> kind.bits, b >> kind.bits, c >> kind.bits, 0) << kind.bits | lower;
}

}  // namespace sim

uint64_t cuco_sim::ptx::calculate(const char* opcode, uint64_t a, uint64_t b, uint64_t c, uint64_t d) {
  const Form& form = form_of(opcode);
  if (form.shortcut) return form.shortcut(a, b);
  const std::string_view name = form.words[0];
  if (name == "cvt") return convert(form, a, b, c);
  if (name == "selp") return c ? a : b;
  if (name == "setp") return compare(form, a, b, c);
  return sim::calculate(form, form.kind(), a, b, c, d);
}
