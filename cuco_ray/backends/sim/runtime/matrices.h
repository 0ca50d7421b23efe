// Products of whole matrices in memory.
#pragma once
#include "world.h"

namespace sim {

char* element(const cuco_sim::Matrix& matrix, size_t size, ptrdiff_t row, ptrdiff_t col);
void access_matrix(cuco_sim::Matrix matrix, int rows, int cols, int how);
// c = alpha a b + beta c
void multiply(int m, int n, int k, cuco_sim::Matrix a, cuco_sim::Matrix b, cuco_sim::Matrix c, double alpha,
              double beta);

}  // namespace sim
