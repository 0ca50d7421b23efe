// Everything that stands in for CUDA, NCCL and cuBLAS. It is precompiled and put before each kernel's source,
// so those libraries' own headers can be empty files.
#include <algorithm>
#include <array>
#include <bit>
#include <cassert>
#include <cfloat>
#include <climits>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <string>
#include <vector>

#include <cuco_sim/async_copies.h>
#include <cuco_sim/cublas_api.h>
#include <cuco_sim/driver_api.h>
#include <cuco_sim/gin_barriers.h>
#include <cuco_sim/groups.h>
#include <cuco_sim/launches.h>
#include <cuco_sim/ptx.h>
#include <cuco_sim/unsimulated.h>
#include <cuco_sim/wmma.h>
