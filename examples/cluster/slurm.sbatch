#!/usr/bin/env bash
# Usage, from the repository's root: sbatch examples/cluster/slurm.sbatch OUT
# Starts Ray on two nodes and searches with a group across them. Submitted again, it goes on with the same run.
#SBATCH --job-name=cuco-ray
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=16
#SBATCH --time=02:00:00
#SBATCH --exclusive
set -euo pipefail

out=$1
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1):6379
if cuco-ray status "$out" >/dev/null 2>&1; then
  search=(cuco-ray resume "$out")
else
  search=(cuco-ray run gemm_allgather --ranks 4 --config examples/cluster/roce.yaml --out "$out")
fi

# Without the token, any user who can reach these nodes could run code as you.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN SLURM_EXPORT_ENV=ALL
export RAY_SYMMETRIC_RUN_CLUSTER_WAIT_TIMEOUT=300 # Ray gives all nodes 30 s to start, too little on a shared disk

# Every node runs this. The head starts Ray and the search, and the others join it.
# Each node's Ray counts the GPUs that Slurm shows it, which under --exclusive need not be this script's count.
srun ray symmetric-run --address "$head" --min-nodes "$SLURM_JOB_NUM_NODES" \
  --num-cpus "$SLURM_CPUS_PER_TASK" -- "${search[@]}" --address "$head"
