// An all-to-all whose counts come out of a loop over the ranks, timed through a lambda.
#include <mpi.h>
#include <nccl.h>
#include <vector>

int main(int argc, char** argv) {
  int rank, size;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  const size_t unit = argc > 1 ? atol(argv[1]) : 65536;
  ncclUniqueId id;
  ncclComm_t comm;
  cudaStream_t stream;
  ncclCommInitRank(&comm, size, id, rank);
  cudaStreamCreate(&stream);

  std::vector<size_t> counts(size), starts(size);
  size_t total = 0;
  for (int peer = 0; peer < size; ++peer) {
    counts[peer] = unit * (peer + 1);
    starts[peer] = total;
    total += counts[peer];
  }
  int *outgoing, *incoming;
  cudaMalloc(&outgoing, total * sizeof(int));
  cudaMalloc(&incoming, size * counts[rank] * sizeof(int));

  auto exchange = [&] {
    ncclGroupStart();
    for (int peer = 0; peer < size; ++peer) {
      ncclSend(outgoing + starts[peer], counts[peer], ncclInt, peer, comm, stream);
      ncclRecv(incoming + peer * counts[rank], counts[rank], ncclInt, peer, comm, stream);
    }
    ncclGroupEnd();
  };
  exchange();
  cudaStreamSynchronize(stream);
  const double began = MPI_Wtime();
  for (int i = 0; i < 20; ++i) exchange();
  cudaStreamSynchronize(stream);
  printf("%f\n", MPI_Wtime() - began);
}
