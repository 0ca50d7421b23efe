// PyTorch's tensors, read through DLPack's C exchange API (version 1). Its layout is a standard, so this needs no header
// of PyTorch's, and asking a tensor through Python would take longer than launching the kernel.
#pragma once
#include <cstdint>

namespace exported {

struct TensorView {  // DLTensor
  char* data;
  int32_t device_type, device, axes;
  uint32_t dtype;
  const int64_t *shape, *strides;
  uint64_t offset;

  bool is_contiguous() const {
    bool dense = true;
    int64_t expected = 1;
    for (int axis = axes; axis--; expected *= shape[axis]) dense &= shape[axis] == 1 || strides[axis] == expected;
    return dense || !expected;
  }
};

// A function that fails gives -1, with a Python exception set.
struct ExchangeApi {
  uint32_t major, minor;
  const void *earlier_api, *allocate, *managed_from_object, *managed_to_object;
  int (*view)(void* object, TensorView* out);
  int (*current_stream)(int32_t device_type, int32_t device, void** out);
};

constexpr int32_t cuda_device_type = 2;

}  // namespace exported
