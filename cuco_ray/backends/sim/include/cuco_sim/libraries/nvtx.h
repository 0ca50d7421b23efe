// NVTX, whose ranges and names matter only to a profiler.
#pragma once

#define NVTX_VERSION 3
#define NVTX_EVENT_ATTRIB_STRUCT_SIZE uint16_t(sizeof(nvtxEventAttributes_t))
#define NVTX3_FUNC_RANGE() ((void)0)
#define NVTX3_FUNC_RANGE_IN(domain) ((void)0)

using nvtxRangeId_t = uint64_t;
using nvtxDomainHandle_t = struct nvtxDomainRegistration_st*;
using nvtxStringHandle_t = struct nvtxStringRegistration_st*;
enum { NVTX_COLOR_UNKNOWN, NVTX_COLOR_ARGB };
enum { NVTX_MESSAGE_UNKNOWN, NVTX_MESSAGE_TYPE_ASCII, NVTX_MESSAGE_TYPE_UNICODE, NVTX_MESSAGE_TYPE_REGISTERED };
enum { NVTX_PAYLOAD_UNKNOWN, NVTX_PAYLOAD_TYPE_UNSIGNED_INT64, NVTX_PAYLOAD_TYPE_INT64, NVTX_PAYLOAD_TYPE_DOUBLE };

struct nvtxEventAttributes_t {
  uint16_t version, size;
  uint32_t category;
  int32_t colorType;
  uint32_t color;
  int32_t payloadType, reserved0;
  union {
    uint64_t ullValue;
    int64_t llValue;
    double dValue;
  } payload;
  int32_t messageType;
  union {
    const char* ascii;
    const wchar_t* unicode;
    nvtxStringHandle_t registered;
  } message;
};

#define CUCO_SIM_NOTHING(Result, name) \
  template <class... Args> Result name(const Args&...) { return Result(); }
#define CUCO_SIM_TEXTS(Result, name) CUCO_SIM_NOTHING(Result, name##A) CUCO_SIM_NOTHING(Result, name##W)
#define CUCO_SIM_EVENTS(Result, name)  \
  CUCO_SIM_TEXTS(Result, nvtx##name)   \
  CUCO_SIM_NOTHING(Result, nvtx##name) \
  CUCO_SIM_NOTHING(Result, nvtx##name##Ex) CUCO_SIM_NOTHING(Result, nvtxDomain##name##Ex)
CUCO_SIM_EVENTS(void, Mark)
CUCO_SIM_EVENTS(int, RangePush)
CUCO_SIM_EVENTS(nvtxRangeId_t, RangeStart)
CUCO_SIM_NOTHING(int, nvtxRangePop)
CUCO_SIM_NOTHING(int, nvtxDomainRangePop)
CUCO_SIM_NOTHING(void, nvtxRangeEnd)
CUCO_SIM_NOTHING(void, nvtxDomainRangeEnd)
CUCO_SIM_NOTHING(void, nvtxDomainDestroy)
CUCO_SIM_NOTHING(void, nvtxInitialize)
CUCO_SIM_NOTHING(void, nvtxNameOsThread)
CUCO_SIM_TEXTS(void, nvtxNameOsThread)
CUCO_SIM_TEXTS(void, nvtxNameCategory)
CUCO_SIM_TEXTS(void, nvtxDomainNameCategory)
CUCO_SIM_TEXTS(void, nvtxNameCudaDevice)
CUCO_SIM_TEXTS(void, nvtxNameCudaStream)
CUCO_SIM_TEXTS(void, nvtxNameCudaEvent)
CUCO_SIM_TEXTS(void, nvtxNameCuStream)
CUCO_SIM_TEXTS(nvtxDomainHandle_t, nvtxDomainCreate)
CUCO_SIM_TEXTS(nvtxStringHandle_t, nvtxDomainRegisterString)

namespace nvtx3 {

struct anything {
  template <class... Args> constexpr anything(const Args&...) {}
};
using scoped_range = anything;
using unique_range = anything;
using range_handle = anything;
using event_attributes = anything;
using message = anything;
using category = anything;
using payload = anything;
using color = anything;
using rgb = anything;
using argb = anything;
template <class Domain = void> using scoped_range_in = anything;
CUCO_SIM_NOTHING(void, mark)
CUCO_SIM_NOTHING(range_handle, start_range)
CUCO_SIM_NOTHING(void, end_range)

}  // namespace nvtx3

#undef CUCO_SIM_EVENTS
#undef CUCO_SIM_TEXTS
#undef CUCO_SIM_NOTHING
