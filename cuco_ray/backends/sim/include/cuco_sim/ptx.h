// What inline PTX is translated into. ptx/instructions.py says which instructions each call serves.
#pragma once
#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace cuco_sim::ptx {

// nvcc refuses any other operand.
template <char Constraint, class T> constexpr bool fits =
    Constraint == 'n' || (std::is_floating_point_v<T> == (Constraint == 'f' || Constraint == 'd') &&
                          sizeof(T) == (Constraint == 'h' ? 2 : Constraint == 'r' || Constraint == 'f' ? 4 : 8));

template <char Constraint, class T> __attribute__((always_inline)) inline uint64_t bits(T value) {
  static_assert(fits<Constraint, T>, "an asm operand's type does not match its constraint");
  if constexpr (std::is_floating_point_v<T>)
    return __builtin_bit_cast(std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>, value);
  else
    return (uint64_t)value;
}

template <char Constraint, class T> __attribute__((always_inline)) inline void assign(T& target, uint64_t value) {
  static_assert(fits<Constraint, T>, "an asm operand's type does not match its constraint");
  if constexpr (std::is_floating_point_v<T>)
    target = __builtin_bit_cast(std::remove_cv_t<T>, std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>(value));
  else
    target = (std::remove_cv_t<T>)value;
}

// The values are those of all operands in the order written, with places for the results.
struct Call {
  const char* opcode;
  uint64_t* values;
  int count;
};

__attribute__((const)) uint64_t calculate(const char* opcode, uint64_t a, uint64_t b = 0, uint64_t c = 0,
                                          uint64_t d = 0);
uint64_t special_register(const char* name);
// For instructions with at most one result. It spares the kernel an array, whose stores would each call a hook.
uint64_t run(void instruction(Call), const char* opcode, int count, ...) noexcept;

void load(Call), store(Call), atomic(Call), multimem_reduce(Call), multimem_put(Call), thread_fence(Call);
void convert_address(Call), map_address(Call), rank_of_address(Call);
void copy(Call), bulk_copy(Call), tensor_copy(Call), store_later(Call), commit(Call), wait(Call), proxy_fence(Call);
void mbarrier_init(Call), mbarrier_invalidate(Call), mbarrier_expect(Call), mbarrier_arrive(Call), mbarrier_wait(Call),
    arrive_after_copies(Call);
void named_barrier(Call), warp_barrier(Call), cluster_barrier(Call), wait_for_grid(Call), sleep_for(Call), trap(Call);
void warp_shuffle(Call), warp_elect(Call), warp_vote(Call), warp_match(Call), warp_reduce(Call), warp_active(Call);
void load_matrices(Call), store_matrices(Call), transpose_matrix(Call), warp_product(Call);
void group_product(Call);  // the first two values are the address and the number of the sums
void commit_products(Call), wait_for_products(Call);

}  // namespace cuco_sim::ptx
