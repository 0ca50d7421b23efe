// Generated from messages.py, which explains the fields.
#pragma once
#include <cstdint>

enum class Form { symmetric, plain, copy_engines, direct_sends };
enum class Delay { none, late_start, slowed, partly_slowed, late_end };

namespace request {
struct Envelope {
  int64_t request;
  int64_t bytes;
  int64_t patience_ms;
};
struct Dim {
  char name[256];
  int64_t largest;
};
struct Role {
  char name[256];
  bool on[256];
};
struct TensorSpec {
  char name[256];
  bool input_on[256];
  bool output_on[256];
  int64_t constant;
  int64_t ordinary;
  int64_t bytes;
};
struct TensorUse {
  int64_t bytes;
  int64_t source;
  int64_t snapshot;
};
struct StepOrder {
  int64_t instance;
  int64_t object;
  int64_t timed;
  int64_t prepare;
  int64_t delay;
  int64_t victim;
  int64_t poison;
  int64_t place;
  int64_t weights_place;
  int64_t dims[64];
  TensorUse tensors[64];
};
struct Start {
  static constexpr int number = 0;
  int64_t ranks;
  int64_t first;
  int64_t count;
  int64_t device;
  int64_t gpus;
  int64_t shared_gpu;
  int64_t sms;
};
struct NewId {
  static constexpr int number = 1;
  int64_t unused;
};
struct Join {
  static constexpr int number = 2;
  char nccl_id[1024];
};
struct MeasureLink {
  static constexpr int number = 3;
  int64_t turn;
};
struct MakeBank {
  static constexpr int number = 4;
  int64_t bytes;
};
struct MakeLayout {
  static constexpr int number = 5;
  int64_t layout;
  int64_t form;
  int64_t graph;
  int64_t dim_count;
  int64_t role_count;
  int64_t tensor_count;
  Dim dims[64];
  Role roles[16];
  TensorSpec tensors[64];
};
struct DropLayout {
  static constexpr int number = 6;
  int64_t layout;
};
struct Load {
  static constexpr int number = 7;
  int64_t instance;
  int64_t layout;
  int64_t memory_limit;
  int64_t traced;
  char path[4096];
};
struct Construct {
  static constexpr int number = 8;
  int64_t instance;
  int64_t wait_limit_ns;
};
struct Unload {
  static constexpr int number = 9;
  int64_t instance;
};
struct Run {
  static constexpr int number = 10;
  int64_t delay_ns;
  int64_t count;
  StepOrder steps[128];
};
}  // namespace request
