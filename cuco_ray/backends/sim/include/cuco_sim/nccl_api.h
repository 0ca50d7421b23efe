// The part of NCCL 2.32's host API that the simulator runs, and the types that its device API shares.
#pragma once
#include "cuda_api.h"

#define NCCL_MAJOR 2
#define NCCL_MINOR 32
#define NCCL_PATCH 7
#define NCCL_VERSION(major, minor, patch) ((major) * 10000 + (minor) * 100 + (patch))
#define NCCL_VERSION_CODE NCCL_VERSION(NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH)
#define NCCL_WIN_DEFAULT 0
#define NCCL_WIN_COLL_SYMMETRIC 1
#define NCCL_WIN_STRICT_ORDERING 2
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096
#define NCCL_SUFFIX ""
#define NCCL_COMM_NULL NULL
#define NCCL_UNIQUE_ID_BYTES 128
#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_SPLIT_NOCOLOR -1
#define NCCL_CTA_POLICY_DEFAULT 0
#define NCCL_CTA_POLICY_EFFICIENCY 1
#define NCCL_CTA_POLICY_ZERO 2
#define NCCL_API_MAGIC 0xcafebeef
#define CUCO_SIM_NCCL_HEAD(type) .size = sizeof(type), .magic = NCCL_API_MAGIC, .version = NCCL_VERSION_CODE
#define NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER                                                                \
  {CUCO_SIM_NCCL_HEAD(ncclDevCommRequirements), .ginContextCount = 4, .ginStrongSignalsRequired = true, \
   .ginVaSignalsRequired = true}
#define NCCL_COMM_PROPERTIES_INITIALIZER {CUCO_SIM_NCCL_HEAD(ncclCommProperties)}
#define NCCL_CONFIG_INITIALIZER {CUCO_SIM_NCCL_HEAD(ncclConfig_t)}

using ncclComm_t = struct ncclComm*;
using ncclWindow_t = struct ncclWindow_vidmem*;
using ncclDevResourceHandle = uint32_t;
using ncclDevResourceHandle_t = uint32_t;
using ncclGinSignal_t = uint32_t;
using ncclGinCounter_t = uint32_t;

enum ncclResult_t {
  ncclSuccess,
  ncclUnhandledCudaError,
  ncclSystemError,
  ncclInternalError,
  ncclInvalidArgument,
  ncclInvalidUsage,
  ncclRemoteError,
  ncclInProgress,
  ncclTimeout
};
enum ncclRedOp_t { ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg };
enum ncclDataType_t {
  ncclInt8,
  ncclUint8,
  ncclInt32,
  ncclUint32,
  ncclInt64,
  ncclUint64,
  ncclFloat16,
  ncclFloat32,
  ncclFloat64,
  ncclBfloat16,
  ncclFloat8e4m3,
  ncclFloat8e5m2,
  ncclChar = ncclInt8,
  ncclInt = ncclInt32,
  ncclHalf = ncclFloat16,
  ncclFloat = ncclFloat32,
  ncclDouble = ncclFloat64
};
enum ncclGinConnectionType_t { NCCL_GIN_CONNECTION_NONE, NCCL_GIN_CONNECTION_FULL, NCCL_GIN_CONNECTION_RAIL };
enum ncclGinType_t { NCCL_GIN_TYPE_NONE, NCCL_GIN_TYPE_PROXY = 2, NCCL_GIN_TYPE_GDAKI };

typedef struct ncclTeam {
  int nRanks, rank, stride;
} ncclTeam_t;
typedef struct ncclMultimemHandle {
  void* mcBasePtr;
} ncclMultimemHandle_t;
typedef struct ncclLsaBarrierHandle {
  ncclDevResourceHandle bufHandle;
  int nBarriers;
} ncclLsaBarrierHandle_t;
typedef struct ncclGinBarrierHandle {
  ncclGinSignal_t signal0;
  int nBarriers, members;  // the simulator's own
} ncclGinBarrierHandle_t;

typedef struct ncclDevResourceRequirements {
  ncclDevResourceRequirements* next;
  size_t bufferSize, bufferAlign;
  ncclDevResourceHandle* outBufferHandle;
  int ginSignalCount, ginCounterCount;
  ncclGinSignal_t* outGinSignalStart;
  ncclGinCounter_t* outGinCounterStart;
} ncclDevResourceRequirements_t;

typedef struct ncclDevCommRequirements {
  size_t size;
  unsigned magic, version;
  ncclDevResourceRequirements* resourceRequirementsList;
  bool lsaMultimem;
  int barrierCount, lsaBarrierCount, railGinBarrierCount;
  bool ginForceEnable;
  int ginContextCount, ginSignalCount, ginCounterCount;
  ncclGinConnectionType_t ginConnectionType;
  bool ginExclusiveContexts;
  int ginQueueDepth, ginTrafficClass, worldGinBarrierCount;
  bool ginStrongSignalsRequired, ginVaSignalsRequired;
  ncclGinType_t ginType;
} ncclDevCommRequirements_t;

typedef struct ncclCommProperties {
  size_t size;
  unsigned magic, version;
  int rank, nRanks, cudaDev, nvmlDev;
  bool deviceApiSupport, multimemSupport;
  ncclGinType_t ginType;
  int nLsaTeams;
  bool hostRmaSupport;
  ncclGinType_t railedGinType;
  ncclGinConnectionType_t ginConnectionType;
} ncclCommProperties_t;

typedef struct ncclDevComm {
  int rank, nRanks, lsaRank, lsaSize;
  ncclWindow_t resourceWindow;
  ncclMultimemHandle lsaMultimem;
  ncclLsaBarrierHandle lsaBarrier, hybridLsaBarrier;
  ncclGinBarrierHandle railGinBarrier, worldGinBarrier, hybridRailGinBarrier, hybridDenseGinBarrier;
  int ginSignalCount, ginCounterCount;
  uint32_t ginContextCount;  // 0 without GIN
  int ginContextStride;
  // The simulator's own: each context's signals, shadows and counters follow one another in this window.
  ncclWindow_t ginWindow;
  int firstContext;
} ncclDevComm_t;

struct ncclUniqueId {
  char internal[NCCL_UNIQUE_ID_BYTES];
};
struct ncclConfig_t {
  size_t size;
  unsigned magic, version;
  int blocking, cgaClusterSize, minCTAs, maxCTAs;
  const char *netName, *commName;
  int splitShare, trafficClass, collnetEnable, CTAPolicy, shrinkShare, nvlsCTAs, nChannelsPerNetPeer;
};

extern "C" {

inline ncclResult_t ncclCommCuDevice(ncclComm_t, int* device) { return *device = 0, ncclSuccess; }
inline ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }
const char* ncclGetErrorString(ncclResult_t);
const char* ncclGetLastError(ncclComm_t);
ncclResult_t ncclGetVersion(int* version);
ncclResult_t ncclCommCount(ncclComm_t, int* count);
ncclResult_t ncclCommUserRank(ncclComm_t, int* rank);
ncclResult_t ncclCommQueryProperties(ncclComm_t, ncclCommProperties*);
ncclTeam ncclTeamWorld(ncclComm_t);
ncclTeam ncclTeamLsa(ncclComm_t);
ncclTeam ncclTeamRail(ncclComm_t);
int ncclTeamRankToWorld(ncclComm_t, ncclTeam, int rank);
int ncclTeamRankToLsa(ncclComm_t, ncclTeam, int rank);

ncclResult_t ncclMemAlloc(void** pointer, size_t bytes);
ncclResult_t ncclMemFree(void* pointer);
ncclResult_t ncclCommWindowRegister(ncclComm_t, void* buffer, size_t bytes, ncclWindow_t*, int flags);
ncclResult_t ncclCommWindowDeregister(ncclComm_t, ncclWindow_t);
ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t, size_t offset, int lsa_rank, cuco_sim::Out<void*> pointer);
ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t, size_t offset, int peer, cuco_sim::Out<void*> pointer);
ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t, size_t offset, cuco_sim::Out<void*> pointer);
ncclResult_t ncclDevCommCreate(ncclComm_t, const ncclDevCommRequirements*, ncclDevComm*);
ncclResult_t ncclDevCommDestroy(ncclComm_t, const ncclDevComm*);
ncclResult_t ncclLsaBarrierCreateRequirement(ncclTeam, int count, ncclLsaBarrierHandle*, ncclDevResourceRequirements*);
ncclResult_t ncclGinBarrierCreateRequirement(ncclComm_t, ncclTeam, int count, ncclGinBarrierHandle*,
                                             ncclDevResourceRequirements*);

ncclResult_t ncclGroupStart();
ncclResult_t ncclGroupEnd();
ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t, ncclComm_t, cudaStream_t);
ncclResult_t ncclAlltoAll(const void* from, void* to, size_t count, ncclDataType_t, ncclComm_t, cudaStream_t);
ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t, ncclRedOp_t, ncclComm_t,
                           cudaStream_t);
ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t, ncclRedOp_t, ncclComm_t,
                               cudaStream_t);
ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t, ncclRedOp_t, int root, ncclComm_t,
                        cudaStream_t);
ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t, int root, ncclComm_t,
                           cudaStream_t);
ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t, int root, ncclComm_t, cudaStream_t);
ncclResult_t ncclGather(const void* from, void* to, size_t count, ncclDataType_t, int root, ncclComm_t, cudaStream_t);
ncclResult_t ncclScatter(const void* from, void* to, size_t count, ncclDataType_t, int root, ncclComm_t, cudaStream_t);
ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t, int peer, ncclComm_t, cudaStream_t);
ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t, int peer, ncclComm_t, cudaStream_t);
}
