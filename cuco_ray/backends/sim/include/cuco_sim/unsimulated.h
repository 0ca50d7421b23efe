// Calls that a program may hold in code that its step does not reach. The runtime has none of them, and compiler.py
// names one that is left after linking.
#pragma once
#include "nccl_api.h"

using cudaGraph_t = struct CUgraph_st*;
using cudaGraphExec_t = struct CUgraphExec_st*;
using cudaGraphNode_t = struct CUgraphNode_st*;
using cudaMemPool_t = struct CUmemPoolHandle_st*;
using cudaHostFn_t = void (*)(void*);
struct cudaIpcMemHandle_t {
  char reserved[64];
};
enum cudaStreamCaptureMode {
  cudaStreamCaptureModeGlobal,
  cudaStreamCaptureModeThreadLocal,
  cudaStreamCaptureModeRelaxed
};
enum cudaLimit {
  cudaLimitStackSize,
  cudaLimitPrintfFifoSize,
  cudaLimitMallocHeapSize,
  cudaLimitPersistingL2CacheSize = 6
};
constexpr unsigned cudaHostAllocWriteCombined = 4, cudaHostRegisterDefault = 0, cudaIpcMemLazyEnablePeerAccess = 1,
                   cudaMemAttachGlobal = 1;
constexpr int cudaCpuDeviceId = -1;

extern "C" {

cudaError_t cudaSetDevice(...), cudaSetDeviceFlags(...), cudaDeviceReset(...), cudaDeviceSetLimit(...),
    cudaDeviceCanAccessPeer(...), cudaDeviceEnablePeerAccess(...), cudaDeviceDisablePeerAccess(...),
    cudaDeviceGetPCIBusId(...), cudaMemGetInfo(...), cudaMallocManaged(...), cudaMallocAsync(...), cudaFreeAsync(...),
    cudaMallocPitch(...), cudaMemPrefetchAsync(...), cudaMemAdvise(...), cudaHostRegister(...), cudaHostUnregister(...),
    cudaMemcpy2D(...), cudaMemcpyPeer(...), cudaMemcpyPeerAsync(...), cudaIpcGetMemHandle(...),
    cudaIpcOpenMemHandle(...), cudaIpcCloseMemHandle(...), cudaLaunchHostFunc(...), cudaStreamAddCallback(...),
    cudaStreamBeginCapture(...), cudaStreamEndCapture(...), cudaGraphInstantiate(...),
    cudaGraphInstantiateWithFlags(...), cudaGraphUpload(...), cudaGraphLaunch(...), cudaGraphDestroy(...),
    cudaGraphExecDestroy(...);
ncclResult_t ncclGetUniqueId(...), ncclCommInitRank(...), ncclCommInitRankConfig(...), ncclCommInitAll(...),
    ncclCommSplit(...), ncclCommFinalize(...), ncclCommDestroy(...), ncclCommAbort(...), ncclCommRegister(...),
    ncclCommDeregister(...);
}
