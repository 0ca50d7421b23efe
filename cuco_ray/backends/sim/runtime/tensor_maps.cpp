// Tensor maps, and the bulk copies of their boxes (TMA).
#include <cuco_sim/driver_api.h>

#include "async.h"

namespace sim {
namespace {

constexpr uint64_t kEncoded = 0x70614D726F736E54;

struct TensorMap {
  uint64_t mark;
  char* data;
  uint64_t sizes[5], strides[5];  // in elements, and in bytes
  uint16_t box[5];
  uint8_t dimensions, type, swizzle;
  bool fills_nan;
};
static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));

const Kind& element_of(int type) {
  static constexpr const char* names[] = {"u8",  "u16", "u32",  "s32", "u64", "s64", "f16",
                                          "f32", "f64", "bf16", "f32", "f32", "f32"};
  return form_of(names[type]).kind();
}

const char* refusal(const TensorMap& map) {
  if (size_t(map.data) % 16) return "the address is not a multiple of 16";
  for (int i = 0; i < map.dimensions; ++i) {
    if (!map.sizes[i] || map.sizes[i] > uint64_t{1} << 32) return "a size is 0 or above 2^32";
    if (i && (map.strides[i] % 16 || map.strides[i] >> 40)) return "a stride is not a multiple of 16 bytes below 2^40";
    if (!map.box[i] || map.box[i] > 256) return "a side of the box is 0 or above 256";
  }
  const size_t row = map.box[0] * map.strides[0];
  if (row % 16) return "a row of the box is not a multiple of 16 bytes";
  if (map.swizzle && row > map.swizzle) return "a row of the box is wider than the swizzle";
  if (map.fills_nan && element_of(map.type).family != 'f') return "only floats can be filled with NaN";
  return nullptr;
}

TensorMap read_map(const Form& form, uint64_t address) {
  const void* at = reinterpret_cast<const void*>(address);
  TensorMap map;
  access(at, sizeof map, kUncached);
  check_alignment(form, at, 64);
  memcpy(&map, at, sizeof map);
  if (map.mark != kEncoded)
    fail("crash", "%s is given a tensor map that cuTensorMapEncodeTiled has not filled", form.opcode);
  if (map.dimensions != form.dimensions)
    fail("crash", "%s is given a map of %d dimensions", form.opcode, map.dimensions);
  if (map.swizzle && map.box[0] * map.strides[0] != map.swizzle)
    fail("unsupported", "a box whose rows are narrower than its swizzle. Choose the swizzle of the rows' width");
  return map;
}

void add_range(std::vector<Range>& ranges, char* data, size_t bytes) {
  if (!bytes) return;
  if (!ranges.empty() && (ranges.back().data ? ranges.back().data + ranges.back().bytes : nullptr) == data)
    ranges.back().bytes += bytes;
  else
    ranges.push_back({data, bytes});
}

// The box's bytes in the order that they have in shared memory.
std::vector<Range> box_at(const TensorMap& map, const uint64_t* corner) {
  const int64_t size = map.strides[0], width = map.box[0], left = int32_t(corner[0]);
  const int64_t first = std::clamp<int64_t>(-left, 0, width),
                end = std::clamp<int64_t>(map.sizes[0] - left, first, width);
  int rows = 1;
  for (int i = 1; i < map.dimensions; ++i) rows *= map.box[i];
  std::vector<Range> ranges;
  for (int row = 0; row < rows; ++row) {
    char* data = map.data + (left + first) * size;
    for (int i = 1, rest = row; i < map.dimensions; rest /= map.box[i++]) {
      const uint64_t index = int64_t(int32_t(corner[i])) + rest % map.box[i];
      data = data && index < map.sizes[i] ? data + index * map.strides[i] : nullptr;
    }
    add_range(ranges, nullptr, first * size);
    add_range(ranges, data, (end - first) * size);
    add_range(ranges, nullptr, (width - end) * size);
  }
  return ranges;
}

}  // namespace
}  // namespace sim

CUresult cuTensorMapEncodeTiled(CUtensorMap* made, CUtensorMapDataType type, cuuint32_t dimensions, void* data,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  ENTER();
  if (dimensions < 1 || dimensions > 5 || unsigned(type) > CU_TENSOR_MAP_DATA_TYPE_TFLOAT32_FTZ ||
      unsigned(swizzle) > 3)
    fail("crash", "cuTensorMapEncodeTiled fails: it takes 1 to 5 dimensions, and the types and swizzles of Hopper");
  TensorMap map{kEncoded, static_cast<char*>(data)};
  map.dimensions = dimensions, map.type = type, map.swizzle = swizzle ? 16 << swizzle : 0, map.fills_nan = fill;
  for (unsigned i = 0; i < dimensions; ++i) {
    if (interleave || steps[i] != 1)
      fail("unsupported", "a tensor map with interleaving or element strides. Use a dense box");
    map.sizes[i] = sizes[i], map.strides[i] = i ? strides[i - 1] : element_of(type).bytes();
    map.box[i] = std::min(box[i], 257u);
  }
  if (const char* reason = refusal(map)) fail("crash", "cuTensorMapEncodeTiled fails: %s", reason);
  memcpy(made, &map, sizeof map);
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* found) {
  ENTER();
  if (strcmp(name, "cuTensorMapEncodeTiled")) fail("unsupported", "the driver's %s. Use CUDA's runtime API", name);
  *function = reinterpret_cast<void*>(cuTensorMapEncodeTiled);
  if (found) *found = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// A load is [to], [map, corner], [mbarrier] and the blocks of a multicast. A store is [map, corner], [from].
void cuco_sim::ptx::tensor_copy(Call call) {
  ENTER();
  const Form& form = form_of(call);
  const bool stores = form.to_global;
  if (call.count != form.dimensions + (stores ? 2 : 3 + form.has("multicast::cluster"))) malformed(form);
  const uint64_t* corner = call.values + (stores ? 1 : 2);
  const TensorMap map = read_map(form, corner[-1]);
  const Shared shared = find_shared(stores ? corner[form.dimensions] : call.values[0], form.in_cluster);
  check_alignment(form, shared.data, 128);
  if (int32_t(corner[0]) * map.strides[0] % 16)
    fail("crash", "%s starts at column %d, which is not a multiple of 16 bytes", form.opcode, int32_t(corner[0]));
  size_t bytes = map.strides[0];
  for (int i = 0; i < map.dimensions; ++i) bytes *= map.box[i];
  if (bytes > 256 << 10)
    fail("crash", "%s is given a box of %zu bytes, more than shared memory holds", form.opcode, bytes);

  const AsyncPtr copy = stores ? bulk_store(form, &element_of(map.type)) : bulk_load(shared);
  if (mode.scouting) {
    copy->to = {{nullptr, bytes}};  // only its size counts
  } else {
    copy->from = box_at(map, corner), copy->to = {{shared.data, bytes}};
    copy->swizzle = map.swizzle, copy->swizzled_at = shared.offset, copy->fill = map.fills_nan ? -1 : 0;
  }
  if (!stores)
    return issue_load(form, *copy, shared, find_shared(corner[form.dimensions], form.in_cluster),
                      call.values[call.count - 1]);
  if (mode.scouting) return cover(self->site, kSharedSiteRan);
  std::swap(copy->from, copy->to);
  issue_store(copy);
}
