# A model planted one flaw in each kernel, and labelled it, without sight of the diagnoses' code. All are for 4 ranks.
barrier_each_tile.cu:
  workload: examples/scale_allgather
  flaw: needless barrier
  planted: After every 16 KiB tile each block signals and waits for its counterparts on all ranks, though nothing in the
    kernel reads what they sent.
late_rank.cu:
  workload: gemm_allgather
  flaw: late rank
  planted: The last rank alone scans a and b for an unused maximum before its GEMM, so it opens the round late and the
    others wait for it.
tiny_chunks.cu:
  workload: examples/collectives/reduce_scatter
  flaw: tiny chunks
  planted: Each block stages and puts 512 bytes at a time, so one warp in 32 works and every chunk pays a full memory
    latency.
sent_twice.cu:
  workload: examples/scale_allgather
  flaw: data sent twice
  planted: Every rank pushes its result to all peers, and each peer then pulls the same data again over the copy that
    it already has.
no_overlap.cu:
  workload: gemm_allgather
  flaw: no overlap
  planted: The whole GEMM finishes before a second kernel fetches the peers' products, so no transfer overlaps compute.
two_blocks.cu:
  workload: examples/collectives/reduce_scatter
  flaw: too few blocks
  planted: The grid allows 256 values a thread, which gives 2 blocks for the rank's 24 SMs.
ranks_in_turn.cu:
  workload: examples/scale_allgather
  flaw: ranks take turns
  planted: Each rank waits for the previous rank to finish all its stores before it starts its own, so the four transfers
    run one after another.
all_rows_sent.cu:
  workload: examples/collectives/reduce_scatter
  flaw: data sent twice
  planted: Every rank sends all four rows to every peer, though each peer needs only its own, so four times the needed
    bytes travel.
six_blocks.cu:
  workload: gemm_allgather
  flaw: too few blocks
  planted: The rank's SM count is divided by the number of ranks once more, so the fused GEMM runs 6 blocks on 24 SMs.
uncoalesced.cu:
  workload: examples/scale_allgather
  flaw: uncoalesced
  planted: Each thread takes a contiguous run of vectors, so a warp's loads and peer stores are 176 bytes apart and each
    fills half a sector.
