// What a kernel declares to the search: its directive and its knobs.
#pragma once
#include <cstddef>

namespace cuco_ray {

enum class Backend { lsa, gin, hybrid };          // hybrid: LSA within an LSA team, GIN between teams
enum class Issuer { thread, warp, cta };          // who cooperates on one transfer
enum class Placement { after, pipelined, fused }; // after all compute, after each chunk, or inside the producer
enum class SyncScope { world, team, peer };       // a wait involves all, the LSA team too, or the sender alone

template <Backend B, Issuer I, Placement P, SyncScope S, size_t Granularity> struct DirectiveOf {
  static_assert(Granularity >= 16 && Granularity % 16 == 0, "granularity is in bytes, a multiple of 16");
  static constexpr Backend backend = B;
  static constexpr Issuer issuer = I;
  static constexpr Placement placement = P;
  static constexpr SyncScope sync_scope = S;
  static constexpr size_t granularity = Granularity;
};

template <class... Choices> constexpr bool one_of(long long value, Choices... choices) {
  return ((value == choices) || ...);
}

}  // namespace cuco_ray

// CUCO_DIRECTIVE(lsa, warp, fused, peer, 16384); defines the type `Directive`.
#define CUCO_DIRECTIVE(backend, issuer, placement, sync_scope, granularity)                       \
  using Directive = cuco_ray::DirectiveOf<cuco_ray::Backend::backend, cuco_ray::Issuer::issuer,   \
                                          cuco_ray::Placement::placement, cuco_ray::SyncScope::sync_scope, granularity>

// CUCO_KNOB(stages, 4, /* of */ 2, 3, 4, 5); defines `constexpr int stages = 4` and lets the search try the others.
#define CUCO_KNOB(name, value, ...)                                                               \
  static_assert(cuco_ray::one_of(value, __VA_ARGS__), "knob " #name " must be one of its choices"); \
  [[maybe_unused]] constexpr int name = value
