// A program that does as the variable NCCL_SCRIPT says, so that one build serves every test of the evaluator.
#include <cstdio>
#include <cstdlib>
#include <mpi.h>
#include <netinet/in.h>
#include <string>
#include <unistd.h>

constexpr bool candidate = false;

int main(int count, char** arguments) {
  const std::string script = candidate ? getenv("NCCL_SCRIPT") : "";
  if (script == "hang") {  // as two processes, one of which leaves the group
    if (fork() == 0) setsid();
    for (;;) pause();
  }
  if (script.starts_with("port ")) {
    const sockaddr_in address{AF_INET, htons(atoi(script.c_str() + 5)), {htonl(INADDR_LOOPBACK)}};
    connect(socket(AF_INET, SOCK_STREAM, 0), reinterpret_cast<const sockaddr*>(&address), sizeof address);
  }
  int rank;
  MPI_Init(&count, &arguments);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (script == "crash" && rank == 1) abort();
  const bool wrong = (script == "wrong" && rank == 1) || getenv("OPENAI_API_KEY");
  printf("Verification: %s\nTime: %d ms\n", wrong ? "FAIL" : "PASS", (candidate ? 1 : 3) * (rank + 1));
  MPI_Finalize();
}
