// PTX's arithmetic, conversions, special registers and warp-wide instructions give what a GPU gives.
#include "common.cuh"

// Runs one instruction on operands of 32 bits.
#define RUN(instruction, ...)                                     \
  [&](unsigned a, unsigned b = 0, unsigned c = 0) {               \
    unsigned d;                                                   \
    asm volatile("{" instruction ";}" : "=r"(d) : "r"(a), "r"(b), "r"(c)); \
    return d;                                                     \
  }(__VA_ARGS__)
#define ONE(opcode, ...) RUN(opcode " %0, %1", __VA_ARGS__)
#define TWO(opcode, ...) RUN(opcode " %0, %1, %2", __VA_ARGS__)
#define THREE(opcode, ...) RUN(opcode " %0, %1, %2, %3", __VA_ARGS__)
#define SPECIAL(name) RUN("mov.u32 %0, %%" #name, 0)

__device__ unsigned bits(float value) { return __float_as_uint(value); }

__device__ void integers() {
  assert(TWO("add.sat.s32", 0x7fffffff, 5) == 0x7fffffff && TWO("sub.u32", 1, 2) == ~0u);
  assert(TWO("mul.hi.u32", ~0u, 16) == 15 && TWO("mul.hi.s32", ~0u, 16) == ~0u && THREE("mad.lo.s32", -3, 4, 2) == -10u);
  assert(TWO("min.s32", -1, 1) == ~0u && TWO("min.u32", -1, 1) == 1 && TWO("rem.s32", -7, 3) == ~0u);
  assert(TWO("shr.s32", -8, 40) == ~0u && TWO("shr.u32", -8, 28) == 15 && TWO("shl.b32", 1, 32) == 0);
  assert(THREE("prmt.b32", 0x83020100, 0x07060504, 0xb741) == 0xff070401);
  assert(RUN("lop3.b32 %0, %1, %2, %3, (0xf0 & 0xcc) | 0xaa", 0xff00, 0x0ff0, 1) == 0x0f01);
  assert(THREE("bfe.s32", 0xf80, 7, 5) == ~0u && THREE("bfe.u32", 0xf80, 8, 8) == 15);
  assert(RUN("bfi.b32 %0, %1, %2, 4, 8", 0x1ab, 0xf000f) == 0xf0abf);
  assert(THREE("shf.l.wrap.b32", 0xf0000000, 1, 36) == 0x1f && THREE("shf.r.clamp.b32", 1, 2, 36) == 2);
  assert(ONE("popc.b32", 0xf1) == 5 && ONE("clz.b32", 0x100) == 23 && ONE("brev.b32", 6) == 0x60000000);
  assert(ONE("bfind.u32", 0x100) == 8 && THREE("dp4a.s32.u32", 0xff02, 0xff03, 1) == 1u + 6 - 255);
  assert(RUN(".reg .b64 w; .reg .b32 low; mul.wide.s32 w, %1, %2; mov.b64 {low, %0}, w", -2, 3) == ~0u);
  assert(RUN(".reg .b16 h<2>; mov.b32 {h0, h1}, %1; mov.b32 %0, {h1, h0}", 0x12345678) == 0x56781234);
  assert(RUN(".reg .pred p;\n mov.u32 %0, 0;\nLOOP%=: add.u32 %0, %0, 3; // until it is past\n"
             "setp.lt.u32 p, %0, 10;\n\t@p bra.uni LOOP%=", 0) == 12);
}

__device__ void floats() {
  assert(TWO("cvt.rn.bf16x2.f32", bits(1.00390625f), bits(-1.01171875f)) == 0x3f80bf82);  // ties go to even
  assert(TWO("cvt.rz.f16x2.f32", bits(1e9f), bits(1.0009f)) == 0x7bff3c00);
  assert(TWO("cvt.rn.relu.f16x2.f32", bits(-1), bits(1e9f)) == 0x7c00);
  assert(RUN(".reg .b16 h; cvt.rn.satfinite.e4m3x2.f32 h, %1, %2; cvt.rn.f16x2.e4m3x2 %0, h", bits(1e3f), bits(-1.1f)) ==
         0x5f00bc80);
  assert(ONE("cvt.rni.s32.f32", bits(2.5f)) == 2 && ONE("cvt.rmi.s32.f32", bits(-0.5f)) == ~0u);
  assert(ONE("cvt.rni.sat.s8.f32", bits(-300)) == -128u && ONE("cvt.rzi.u32.f32", bits(-3)) == 0);
  assert(THREE("cvt.pack.sat.s8.s32.b32", -300, 300, 0x1234) == 0x1234807f);
  assert(ONE("cvt.rz.f32.u32", ~0u) == 0x4f7fffff && ONE("cvt.rna.tf32.f32", 0x3f801000) == 0x3f802000);
  assert(TWO("add.rp.f32", bits(1), bits(1e-9f)) == 0x3f800001 && TWO("mul.ftz.f32", 1, bits(1e9f)) == 0);
  assert(TWO("max.bf16x2", 0x7fffbf80, 0x40003f80) == 0x40003f80 && TWO("max.NaN.f32", ~0u, 0) == 0x7fffffff);
  assert(TWO("max.xorsign.abs.bf16x2", 0xc0003f80, 0x3f804000) == 0xc0004000 && TWO("min.f32", 0, 1u << 31) == 1u << 31);
  assert(THREE("fma.rn.f16x2", 0x40004200, 0x40004000, 0x3c003c00) == 0x45004700);
  assert(RUN("fma.rn.f32 %0, %1, 0f40000000, 0.5", bits(3)) == bits(6.5f));
  assert(ONE("ex2.approx.ftz.f32", bits(3)) == bits(8) && ONE("ex2.approx.ftz.f32", bits(-130)) == 0);
  assert(ONE("rcp.approx.ftz.f32", bits(4)) == bits(0.25f) && ONE("rsqrt.approx.f32", bits(4)) == bits(0.5f));
  assert(fabsf(__uint_as_float(ONE("tanh.approx.f32", bits(0.5f))) - 0.4621f) < 1e-3f);
  assert(RUN(".reg .pred p, q; setp.ltu.f32 p, %1, %2; setp.lt.or.f32 q, %1, %2, !p; selp.u32 %0, 7, 9, q", ~0u, 0) == 9);
}

__device__ void warps() {
  const unsigned lane = threadIdx.x % 32;
  assert(SPECIAL(laneid) == lane && SPECIAL(tid.x) == threadIdx.x && SPECIAL(nctaid.x) == gridDim.x);
  assert(SPECIAL(lanemask_lt) == (1u << lane) - 1 && SPECIAL(smid) < SPECIAL(nsmid));
  assert(RUN("shfl.sync.bfly.b32 %0, %1, 1, 31, -1", lane) == (lane ^ 1));
  assert(RUN("shfl.sync.idx.b32 %0, %1, 2, 0x181f, -1", lane) == lane / 8 * 8 + 2);
  assert(RUN(".reg .pred p; shfl.sync.up.b32 %0|p, %1, 3, 0, -1; @!p mov.u32 %0, 99", lane) == (lane < 3 ? 99 : lane - 3));
  assert(RUN("shfl.sync.down.b32 %0, %1, 4, 0x101f, -1", lane) == (lane % 16 < 12 ? lane + 4 : lane));
  assert(RUN(".reg .pred p; setp.ge.u32 p, %1, 30; vote.sync.ballot.b32 %0, p, -1", lane) == 3u << 30);
  assert(RUN("redux.sync.min.s32 %0, %1, -1", lane - 5) == -5u && RUN("match.any.sync.b32 %0, %1, -1", lane / 16) == 0xffffu << lane / 16 * 16);
  assert(__popc(__ballot_sync(~0u, RUN(".reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p", 0))) == 1);
  assert(RUN(".reg .pred p; setp.lt.u32 p, %1, 5; bar.red.popc.u32 %0, 1, 64, p", lane) == 10);
}

__device__ void memory(Step s) {
  __shared__ __align__(16) unsigned words[64][4];
  const unsigned own = __cvta_generic_to_shared(words[threadIdx.x]);
  asm volatile("st.shared.v4.u32 [%0], {%1, 2, 3, 0x80};" ::"r"(own), "r"(threadIdx.x) : "memory");
  assert(RUN("ld.shared.s8 %0, [%1+12]", own) == -128u && words[threadIdx.x][0] == threadIdx.x);
  assert(RUN("atom.shared.inc.u32 %0, [%1 + 8], 3", own) == 3 && RUN("atom.relaxed.cta.shared.cas.b32 %0, [%1+8], 0, 7", own) == 0);
  assert(words[threadIdx.x][2] == 7);

  float4* sums = s.scratch.as<float4>() + threadIdx.x;
  const float* next = s.x.as<float>();
  asm volatile("prefetch.global.L2 [%0];" ::"l"(next++));
  assert(next == s.x.as<float>() + 1);
  uint64_t policy, low, high;
  asm volatile("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("st.global.L2::cache_hint.v4.f32 [%0], {%1, %1, %1, %1}, %2;" ::"l"(sums), "f"(1.f), "l"(policy) : "memory");
  asm volatile("red.relaxed.sys.global.add.v2.f32 [%0], {%1, %2};" ::"l"(sums), "f"(1.f), "f"(2.f) : "memory");
  asm volatile("{.reg .b128 all; ld.relaxed.sys.global.b128 all, [%2]; mov.b128 {%0, %1}, all;}"
               : "=l"(low), "=l"(high) : "l"(sums) : "memory");
  assert(low == (uint64_t(bits(3)) << 32 | bits(2)) && unsigned(high) == bits(1));
}

__global__ void check(Step s) { integers(), floats(), warps(), memory(s); }
CUCO_KERNEL(Before<check>)
