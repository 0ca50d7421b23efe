// ldmatrix, stmatrix, mma and wgmma. The last lane to arrive does the work of its whole warp.
#include "async.h"
#include "trace.h"

namespace sim {
namespace {

constexpr Engine kProduct{"wgmma",
                          "A wgmma reads shared memory from its issue to the wgmma.wait_group that covers it. Issue it "
                          "after the wait for its operands, and hand their memory back only after that wait.",
                          kRead};
constexpr int kWidest = 256, kDeepest = 32;

struct Part {
  const Form& form;
  uint64_t* values;
  int count;
  uint32_t* sums = nullptr;
};

struct Parts {
  const Part* lanes[32];

  explicit Parts(const std::vector<Actor*>& group) {
    const Form& form = static_cast<Part*>(group[0]->argument)->form;
    if (group.size() < 32) fail("hang", "%s needs all 32 lanes of a warp", form.opcode);
    for (const Actor* lane : group) lanes[lane->index % 32] = static_cast<Part*>(lane->argument);
    for (const Part* part : lanes)
      if (&part->form != &form)
        fail("hang", "the lanes of a warp meet in %s and in %s", form.opcode, part->form.opcode);
  }
  const Form& form() const { return lanes[0]->form; }
  uint64_t* operator[](int lane) const { return lanes[lane]->values; }
};

void together(Part mine, void (*work)(const std::vector<Actor*>&)) { gather_warp(~0u, &mine, work); }

// In an 8 by 8 matrix of 16-bit elements, lane l has columns 2 (l % 4) and the next of row l / 4.
using Square = uint16_t[8][8];

uint16_t& element_of(Square& square, int lane, int half, bool transposed) {
  const int row = lane / 4, col = lane % 4 * 2 + half;
  return transposed ? square[col][row] : square[row][col];
}

void scatter(Square& square, const Parts& parts, int index, bool transposed) {
  for (int lane = 0; lane < 32; ++lane)
    parts[lane][index] = element_of(square, lane, 0, transposed) | uint32_t(element_of(square, lane, 1, transposed))
                                                                       << 16;
}

void collect(Square& square, const Parts& parts, int index, bool transposed) {
  for (int lane = 0; lane < 32; ++lane)
    for (int half = 0; half < 2; ++half) element_of(square, lane, half, transposed) = parts[lane][index] >> 16 * half;
}

char* row_at(const Form& form, uint64_t address, int how) {
  char* row = find_shared(address, false).data;
  check_alignment(form, row, 16);
  access(row, 16, how);
  return row;
}

void load_squares(const std::vector<Actor*>& group) {
  const Parts parts(group);
  const Form& form = parts.form();
  for (int i = 0; i < form.vector; ++i) {
    Square square;
    for (int row = 0; row < 8; ++row) memcpy(square[row], row_at(form, parts[8 * i + row][form.vector], kRead), 16);
    scatter(square, parts, i, form.has("trans"));
  }
}

void store_squares(const std::vector<Actor*>& group) {
  const Parts parts(group);
  const Form& form = parts.form();
  for (int i = 0; i < form.vector; ++i) {
    Square square;
    collect(square, parts, 1 + i, form.has("trans"));
    for (int row = 0; row < 8; ++row) memcpy(row_at(form, parts[8 * i + row][0], kWrite), square[row], 16);
  }
}

void transpose_square(const std::vector<Actor*>& group) {
  const Parts parts(group);
  Square square;
  collect(square, parts, 1, false);
  scatter(square, parts, 0, true);
}

// Writes `count` elements, `stride` apart. Floats hold every operand, and every sum of 32 products of integers.
void decode(const Kind& kind, const void* elements, int count, float* to, int stride) {
  const auto each = [&]<class T>(T, auto value) {
    for (int i = 0; i < count; ++i) to[i * stride] = value(static_cast<const T*>(elements)[i]);
  };
  if (kind.family != 'f')
    each(uint8_t(), [&](uint8_t bits) { return kind.family == 's' ? int8_t(bits) : int(bits); });
  else if (kind.bits == 32)
    each(uint32_t(), [](uint32_t bits) { return __builtin_bit_cast(float, bits & ~0x1FFFu); });
  else if (kind.type == cuco_sim::Type::bf16)
    each(uint16_t(), [](uint32_t bits) { return __builtin_bit_cast(float, bits << 16); });
  else if (kind.bits == 16)
    each(uint16_t(), [&](uint16_t bits) { return cuco_sim::widen(kind.type, bits); });
  else
    each(uint8_t(), [&](uint8_t bits) { return cuco_sim::widen(kind.type, bits); });
}

// A warp's 16 rows of a product.
struct Product {
  alignas(16) float a[16][kDeepest], b[kDeepest][kWidest], d[16][kWidest];

  void a_from_registers(const Parts& parts, int first, int count, const Kind& kind) {
    const int each = 32 / kind.bits;
    for (int lane = 0; lane < 32; ++lane)
      for (int i = 0; i < count; ++i) {
        const uint32_t word = parts[lane][first + i];
        char bytes[4];
        memcpy(bytes, &word, 4);
        decode(kind, bytes, each, &a[lane / 4 + i % 2 * 8][(i / 2 * 4 + lane % 4) * each], 1);
      }
  }

  void multiply(int n, int k) {
    typedef float Four __attribute__((vector_size(16), may_alias));
    for (int row = 0; row < 16; row += 2)
      for (int col = 0; col < n; col += 8) {
        Four s0 = {}, s1 = {}, s2 = {}, s3 = {};
        for (int i = 0; i < k; ++i) {
          const Four* values = reinterpret_cast<const Four*>(&b[i][col]);
          s0 += a[row][i] * values[0], s1 += a[row][i] * values[1];
          s2 += a[row + 1][i] * values[0], s3 += a[row + 1][i] * values[1];
        }
        Four *upper = reinterpret_cast<Four*>(&d[row][col]), *lower = reinterpret_cast<Four*>(&d[row + 1][col]);
        upper[0] = s0, upper[1] = s1, lower[0] = s2, lower[1] = s3;
      }
    work += 10 * n * k + 60 * n;
  }

  // A lane's i-th sum. It has two neighbours in each 8 columns, in two rows that are 8 apart.
  const float& sum(int lane, int i) const { return d[lane / 4 + (i & 2) * 4][i / 4 * 8 + lane % 4 * 2 + i % 2]; }
} product;

// Adds the product, times `sign`, to a lane's accumulators.
void accumulate(const Kind& kind, bool saturate, uint32_t* words, int count, int lane, float sign) {
  if (kind.family == 'f' && kind.bits == 32) {
    typedef float Two __attribute__((vector_size(8), aligned(4), may_alias));
    for (int i = 0; i < count; i += 2)
      *reinterpret_cast<Two*>(words + i) += sign * reinterpret_cast<const Two&>(product.sum(lane, i));
    return;
  }
  for (int i = 0; i < count; ++i) {
    const float term = sign * product.sum(lane, i);
    if (kind.family != 'f') {
      const int64_t total = int32_t(words[i]) + int64_t(term);
      words[i] = saturate ? std::clamp<int64_t>(total, INT32_MIN, INT32_MAX) : total;
    } else {
      const int shift = i % 2 * 16;
      words[i / 2] = (words[i / 2] & 0xFFFF0000u >> shift) | rounded(kind, kind.number(words[i / 2] >> shift) + term)
                                                                 << shift;
    }
  }
}

// In the time of bf16.
double flops_of(const Form& form) { return 2.0 * 16 * form.n * form.k * form.kind(1).bits / 16; }

// The registers of d, a, b and c
void multiply_registers(const std::vector<Actor*>& group) {
  const Parts parts(group);
  const Form& form = parts.form();
  const Kind &sums = form.kind(0), &right = form.kind(2);
  const int each = 32 / right.bits, of_d = sums.bits / 8, of_b = form.k / each / 4, of_a = 2 * of_b;
  product.a_from_registers(parts, of_d, of_a, form.kind(1));
  for (int lane = 0; lane < 32; ++lane)
    for (int i = 0; i < of_b; ++i) {
      char bytes[4];
      memcpy(bytes, &parts[lane][of_d + of_a + i], 4);
      decode(right, bytes, each, &product.b[(4 * i + lane % 4) * each][lane / 4], kWidest);
    }
  product.multiply(8, form.k);
  for (int lane = 0; lane < 32; ++lane) {
    uint32_t words[4];
    std::copy_n(parts[lane] + of_d + of_a + of_b, of_d, words);
    accumulate(sums, form.finite, words, 4, lane, 1);
    std::copy_n(words, of_d, parts[lane]);
  }
  spent.tensor_flops += flops_of(form);
  charge();
}

// An operand of wgmma in shared memory. It is made of pieces of 16 bytes, which run along k unless it is transposed.
class Operand {
 public:
  Operand(const Form& form, uint64_t descriptor, const Kind& kind, bool transposed, std::vector<Range>& reads)
      : start_((descriptor & 0x3FFF) << 4),
        leading_((descriptor >> 16 & 0x3FFF) << 4),
        stride_((descriptor >> 32 & 0x3FFF) << 4),
        swizzle_(descriptor >> 62 ? 256 >> (descriptor >> 62) : 0),
        data_(find_shared(start_, false).data),
        memory_(allocation_at(data_)),
        kind_(kind),
        transposed_(transposed),
        reads_(reads) {
    if (descriptor >> 49 & 7)
      fail("unsupported", "a wgmma descriptor with a base offset. Align the tile to 1024 bytes");
    if (transposed && kind.bits != 16) malformed(form);
  }

  // Element (first + row, i) goes to to[row * row_stride + i * k_stride].
  void read(int first, int rows, float* to, int row_stride, int k_stride) {
    const int each = 128 / kind_.bits;
    for (int row = 0; row < rows; row += transposed_ ? 8 : 1)
      for (int i = 0; i < 2 * each; i += transposed_ ? 1 : each)
        decode(kind_, piece(transposed_ ? across(first + row, i) : along(first + row, i / each)), each,
               to + row * row_stride + i * k_stride, transposed_ ? row_stride : k_stride);
  }

 private:
  uint32_t along(int row, int half) const {
    return row / 8 * stride_ + (swizzle_ ? row % 8 * swizzle_ + 16 * half : row % 8 * 16 + half * leading_);
  }
  uint32_t across(int row, int i) const {
    if (!swizzle_) return row / 8 * stride_ + i % 8 * 16 + i / 8 * leading_;
    return 2 * row / swizzle_ * leading_ + 2 * row % swizzle_ + i % 8 * swizzle_ + i / 8 * stride_;
  }

  const char* piece(uint32_t offset) {
    char* at = data_ + int32_t(swizzled(start_ + offset, swizzle_) - start_);
    if (!memory_ || at < memory_->data || at + 16 > memory_->data + memory_->bytes)
      fail("out of bounds", "a wgmma descriptor reaches beyond its shared memory, from %s", describe(data_).c_str());
    Range* last = reads_.empty() ? nullptr : &reads_.back();
    if (last && (last->data + last->bytes == at || last->data == at + 16))
      *last = {std::min(last->data, at), last->bytes + 16};
    else
      reads_.push_back({at, 16});
    return at;
  }

  uint32_t start_, leading_, stride_, swizzle_;
  char* data_;
  const Allocation* memory_;
  const Kind& kind_;
  bool transposed_;
  std::vector<Range>& reads_;
};

Batches& own_products() { return made(self->block->async).products[self->index / 32]; }

// The operands after the sums: a's descriptor or four registers, b's descriptor, whether to accumulate; for floats the
// signs of a and b; for 16-bit floats whether a (in shared memory) and b are transposed.
// ptxas keeps a thread from its sums until the wait, so they can be written at once.
void multiply_shared(const std::vector<Actor*>& group) {
  const Parts parts(group);
  const Form& form = parts.form();
  const Kind &sums = form.kind(0), &left = form.kind(1);
  const int count = parts.lanes[0]->count, signs = left.family == 'f' ? 2 : 0, turns = left.bits == 16;
  const bool in_registers = count == 6 + signs + turns;
  if (!in_registers && count != 3 + signs + 2 * turns) malformed(form);
  const uint64_t* rest = parts[0] + (in_registers ? 4 : 1);

  const auto operation = std::make_shared<Async>(Async{kProduct});
  operation->from.reserve(2 * (16 + form.n));
  if (in_registers)
    product.a_from_registers(parts, 0, 4, left);
  else
    Operand(form, parts[0][0], left, turns && rest[4], operation->from)
        .read(self->index / 32 % 4 * 16, 16, product.a[0], kDeepest, 1);
  Operand(form, rest[0], form.kind(2), turns && parts[0][count - 1], operation->from)
      .read(0, form.n, product.b[0], 1, kWidest);
  check_sources(*operation);
  product.multiply(form.n, form.k);
  const float sign = signs ? int32_t(rest[2]) * int32_t(rest[3]) : 1;
  for (int lane = 0; lane < 32; ++lane) {
    if (!rest[1]) memset(parts.lanes[lane]->sums, 0, form.n / 2 * sums.bytes());
    accumulate(sums, form.finite, parts.lanes[lane]->sums, form.n / 2, lane, sign);
  }
  operation->done = self->block->sm->tensor_cores.serve(self->time, slowdown() * flops_of(form) / machine.tensor_flops);
  TRACE(multiplies(flops_of(form), operation->done));
  own_products().add(operation);
}

}  // namespace
}  // namespace sim

void cuco_sim::ptx::load_matrices(Call call) {
  ENTER();
  const Form& form = form_of(call);
  if (call.count != form.vector + 1) malformed(form);
  together({form, call.values}, load_squares);
}

void cuco_sim::ptx::store_matrices(Call call) {
  ENTER();
  const Form& form = form_of(call);
  if (call.count != form.vector + 1) malformed(form);
  together({form, call.values}, store_squares);
}

void cuco_sim::ptx::transpose_matrix(Call call) {
  ENTER();
  together({form_of(call), call.values}, transpose_square);
}

void cuco_sim::ptx::warp_product(Call call) {
  ENTER();
  const Form& form = form_of(call);
  const int bits = form.k * form.kind(1).bits;
  if ((bits != 128 && bits != 256) || form.kind(0).bits > 32 || form.kind(0).bits != form.kind(3).bits ||
      form.kind(1).bits != form.kind(2).bits || call.count != form.kind(0).bits / 4 + 3 * bits / 128)
    malformed(form);
  if (mode.scouting) return;
  together({form, call.values}, multiply_registers);
}

void cuco_sim::ptx::group_product(Call call) {
  ENTER();
  const int count = call.values[1];
  const Form& form = form_of(call);
  if (form.n % 8 || form.n > kWidest || form.k * form.kind(1).bits != 256 || form.kind(1).bits != form.kind(2).bits ||
      count != form.n * form.kind(0).bits / 64)
    malformed(form);
  if (self->index / 128 * 128 + 128 > int(self->block->warps.size()) * 32)
    fail("crash", "wgmma needs a whole warpgroup: four warps, from a multiple of four");
  if (mode.scouting) return;
  together({form, call.values + 2, call.count - 2, reinterpret_cast<uint32_t*>(call.values[0])}, multiply_shared);
}

void cuco_sim::ptx::commit_products(Call call) {
  ENTER();
  form_of(call);
  if (lane() == 0) ++own_products().committed;  // every lane has passed the warp's products, and none the next
}

void cuco_sim::ptx::wait_for_products(Call call) {
  ENTER();
  together({form_of(call), call.values},
           [](const std::vector<Actor*>& group) { own_products().wait(Parts(group)[0][0]); });
}
