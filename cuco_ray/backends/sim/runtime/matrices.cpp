// Narrow floats, and matrix products at native speed: for wmma, cuBLAS and twins of tensor-core code.
#include "matrices.h"

namespace sim {
namespace {

using cuco_sim::Matrix;
using cuco_sim::Type;

struct Format {
  int exponent, mantissa;
  unsigned largest;  // the bits of the largest finite value
};

const Format& format_of(Type type) {
  static constexpr Format from_f16[] = {{5, 10, 0x7BFF}, {8, 7, 0x7F7F}, {4, 3, 0x7E}, {5, 2, 0x7B}};
  return from_f16[int(type) - int(Type::f16)];
}

float decode(Format format, unsigned bits) {
  const unsigned sign = 1u << (format.exponent + format.mantissa), magnitude = bits & (sign - 1),
                 one = 1u << format.mantissa;
  const int exponent = magnitude / one, bias = (1 << (format.exponent - 1)) - 1;
  float value = ldexpf(magnitude % one + (exponent ? one : 0), std::max(exponent, 1) - bias - format.mantissa);
  if (magnitude > format.largest) value = magnitude % one ? NAN : INFINITY;
  return bits & sign ? -value : value;
}

template <class T> T read_as(const void* at) {
  T value;
  memcpy(&value, at, sizeof value);
  return value;
}

// How much faster than bf16 the tensor cores multiply a type.
double speed_of(Type type) { return size_of(type) == 1 ? 2 : size_of(type) == 2 ? 1 : type == Type::f32 ? 0.5 : 0.07; }

template <class Sum> void unpack(const Matrix& matrix, int rows, int cols, int pitch, std::vector<Sum>& into) {
  const size_t size = size_of(matrix.type);
  into.assign(size_t(rows) * pitch, 0);
  for (int row = 0; row < rows; ++row)
    for (int col = 0; col < cols; ++col) {
      const char* at = element(matrix, size, row, col);
      into[size_t(row) * pitch + col] = matrix.type == Type::bf16
                                            ? __builtin_bit_cast(float, unsigned(read_as<uint16_t>(at)) << 16)
                                            : load_number(matrix.type, at);
    }
}

// C = alpha A B + beta C, summed in order of k.
template <class Sum> void multiply_as(int m, int n, int k, Matrix a, Matrix b, Matrix c, double alpha, double beta) {
  typedef Sum Lanes __attribute__((vector_size(16), aligned(sizeof(Sum))));
  constexpr int width = 4 * sizeof(Lanes) / sizeof(Sum);
  static std::vector<Sum> left, right;
  const int pitch = (n + width - 1) / width * width;
  unpack(a, m, k, k, left);
  unpack(b, k, n, pitch, right);
  const size_t size = size_of(c.type);
  for (int first = 0; first < n; first += width)
    for (int row = 0; row < m; ++row) {
      Lanes s0 = {}, s1 = {}, s2 = {}, s3 = {};
      for (int i = 0; i < k; ++i) {
        const Sum factor = left[size_t(row) * k + i];
        const Lanes* values = reinterpret_cast<const Lanes*>(&right[size_t(i) * pitch + first]);
        s0 += factor * values[0], s1 += factor * values[1], s2 += factor * values[2], s3 += factor * values[3];
      }
      const Lanes sums[] = {s0, s1, s2, s3};
      for (int col = first; col < std::min(n, first + width); ++col) {
        char* at = element(c, size, row, col);
        store_number(c.type, at,
                     alpha * sums[(col - first) / (width / 4)][(col - first) % (width / 4)] +
                         (beta ? beta * load_number(c.type, at) : 0));
      }
    }
  work += uint64_t(m) * n * k / 8 + 2 * (uint64_t(m) * k + uint64_t(k) * n + 3 * uint64_t(m) * n);
}

}  // namespace

char* element(const Matrix& matrix, size_t size, ptrdiff_t row, ptrdiff_t col) {
  return static_cast<char*>(const_cast<void*>(matrix.data)) +
         (row * matrix.row_stride + col * matrix.col_stride) * ptrdiff_t(size);
}

void access_matrix(Matrix matrix, int rows, int cols, int how) {
  if (matrix.col_stride != 1) {
    std::swap(matrix.row_stride, matrix.col_stride);
    std::swap(rows, cols);
  }
  const size_t size = size_of(matrix.type), run = matrix.col_stride == 1 ? cols : 1;
  const Spent before = spent;
  for (int row = 0; row < rows; ++row)
    for (int col = 0; col < cols; col += run) access(element(matrix, size, row, col), run * size, how);
  // To the model it is one bulk transfer.
  spent.accesses = before.accesses + 1;
  spent.loads = std::min(spent.loads, before.loads + 1);
  spent.remote_loads = std::min(spent.remote_loads, before.remote_loads + 1);
}

void multiply(int m, int n, int k, Matrix a, Matrix b, Matrix c, double alpha, double beta) {
  if (m <= 0 || n <= 0 || mode.scouting) return;
  access_matrix(a, m, k, self->block ? kRead : kUncached);
  access_matrix(b, k, n, self->block ? kRead : kUncached);
  access_matrix(c, m, n, kWrite);
  if (a.type == Type::f64 || a.type >= Type::i8)
    multiply_as<double>(m, n, k, a, b, c, alpha, beta);
  else
    multiply_as<float>(m, n, k, a, b, c, alpha, beta);
  spent.tensor_flops += 2.0 * m * n * k / speed_of(a.type);
}

namespace {

void multiply_fragments(const std::vector<Actor*>& lanes) {
  if (lanes.size() < 32) fail("hang", "wmma needs all 32 lanes of a warp");
  const auto part = [](const Actor* lane) { return *static_cast<const cuco_sim::Fragments*>(lane->argument); };
  const cuco_sim::Fragments shape = part(lanes[0]);
  const int m = shape.m, n = shape.n, k = shape.k, size = size_of(shape.input), c_size = size_of(shape.c_type),
            d_size = size_of(shape.d_type);
  char a[2048], b[2048];
  double c[256];
  for (const Actor* lane : lanes) {
    const int index = lane->index % 32;
    memcpy(a + index * (m * k / 32) * size, part(lane).a, m * k / 32 * size);
    memcpy(b + index * (k * n / 32) * size, part(lane).b, k * n / 32 * size);
    for (int i = 0; i < m * n / 32; ++i)
      c[cuco_sim::fragment_index(index, i, m, n, true)] =
          load_number(shape.c_type, static_cast<const char*>(part(lane).c) + i * c_size);
  }
  multiply(m, n, k, {a, shape.input, k, 1}, {b, shape.input, n, 1}, {c, Type::f64, n, 1}, 1, 1);
  for (const Actor* lane : lanes)
    for (int i = 0; i < m * n / 32; ++i)
      store_number(shape.d_type, static_cast<char*>(part(lane).d) + i * d_size,
                   c[cuco_sim::fragment_index(lane->index % 32, i, m, n, true)]);
  charge();
}

}  // namespace

size_t size_of(Type type) {
  constexpr size_t sizes[] = {8, 4, 2, 2, 1, 1, 1, 1, 4, 4, 8, 8};
  return sizes[int(type)];
}

int64_t load_integer(Type type, const void* at) {
  switch (type) {
    case Type::i8: return read_as<int8_t>(at);
    case Type::u8: return read_as<uint8_t>(at);
    case Type::i32: return read_as<int32_t>(at);
    case Type::u32: return read_as<uint32_t>(at);
    default: return read_as<int64_t>(at);
  }
}

void store_integer(Type type, void* at, int64_t value) { memcpy(at, &value, size_of(type)); }

double load_number(Type type, const void* at) {
  if (type == Type::f32) return read_as<float>(at);
  if (type == Type::f64) return read_as<double>(at);
  if (type >= Type::i8) return load_integer(type, at);
  return cuco_sim::widen(type, size_of(type) == 2 ? read_as<uint16_t>(at) : read_as<uint8_t>(at));
}

void store_number(Type type, void* at, double value) {
  const float single = value;
  if (type == Type::f32)
    memcpy(at, &single, sizeof single);
  else if (type == Type::f64)
    memcpy(at, &value, sizeof value);
  else
    store_integer(type, at, type >= Type::i8 ? int64_t(value) : cuco_sim::narrow(type, value));
}

}  // namespace sim

float cuco_sim::widen(Type type, unsigned bits) {
  static std::vector<float> tables[6];
  std::vector<float>& table = tables[int(type)];
  if (table.empty())
    for (unsigned i = 0; i >> 8 * size_of(type) == 0; ++i) table.push_back(decode(format_of(type), i));
  return table[bits];
}

unsigned cuco_sim::narrow(Type type, double value) {
  const auto [exponent_bits, mantissa, largest] = format_of(type);
  const unsigned sign_bit = 1u << (exponent_bits + mantissa);
  if (value != value) return sign_bit - 1;
  const uint64_t bits = __builtin_bit_cast(uint64_t, value),
                 significand = (bits & ~uint64_t{0} >> 12) | uint64_t{1} << 52;
  const int exponent = int(bits >> 52 & 0x7FF) - 1023 + (1 << (exponent_bits - 1)) - 1;
  const int dropped = std::min(52 - mantissa + std::max(1 - exponent, 0), 63);
  const uint64_t rounded = (significand + (uint64_t{1} << (dropped - 1)) - 1 + (significand >> dropped & 1)) >> dropped;
  const uint64_t magnitude = rounded + (uint64_t(std::max(exponent - 1, 0)) << mantissa);
  return (bits >> 63) * sign_bit | std::min<uint64_t>(magnitude, largest + (size_of(type) == 2));
}

void cuco_sim::mma(int m, int n, int k, Matrix a, Matrix b, Matrix c, bool accumulate) {
  ENTER();
  multiply(m, n, k, a, b, c, 1, accumulate);
}
void cuco_sim::charge_tensor(double flops) { spent.tensor_flops += flops; }
void cuco_sim::warp_mma(const Fragments& mine) {
  ENTER();
  gather_warp(~0u, const_cast<Fragments*>(&mine), multiply_fragments);
}

// CUDA's guide asks for 32-byte pointers, but tiles of 8-bit elements side by side are only 16 bytes apart.
void cuco_sim::check_tile(const void* data, size_t stride_bytes) {
  ENTER();
  if (stride_bytes % 16)
    fail("crash", "a wmma load or store has a stride of %zu bytes. It must be a multiple of 16 bytes", stride_bytes);
  if (size_t(data) % 16 && allocation_at(data))
    fail("crash", "a wmma load or store starts at a misaligned address: %s. Align the tile to 32 bytes",
         describe(data).c_str());
}
