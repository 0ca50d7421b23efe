# Why each fault that passes is harmless in the kernels that run it. Model-labelled, from reading the code.
The extra pass of the loop does nothing, since each access in it has a guard of its own:
- 'cuco_ray/collectives_staged.cuh: «for (int first = 0; first < → for (int first = 0; first <= »'
- 'all_reduce/marked_words.cu: «for (int base = first + tid - lane; base < → for (int base = first + tid - lane; base <= »'
- 'all_reduce/marked_words.cu: «for (int j = first + tid; j < → for (int j = first + tid; j <= »'
- 'all_reduce/two_shots.cu: «for (int j = first + tid; j < → for (int j = first + tid; j <= »'
- 'all_to_all/bulk_teams.cu: «for (int at = int(blockIdx.x) * chunk; at < → for (int at = int(blockIdx.x) * chunk; at <= »'
- 'all_to_all/bulk_teams.cu: «for (int j = t - (sender * n + at) % 32; j < → for (int j = t - (sender * n + at) % 32; j <= »'
- 'cuco_ray/channel_link.cuh: «for (int peer = group.thread_rank(); peer < → for (int peer = group.thread_rank(); peer <= »'
- 'own_workload/mailbox.cu: «for (int base = 32 * warp; base < → for (int base = 32 * warp; base <= »'
- 'own_workload/tagged_words.cu: «for (int base = 0; base < → for (int base = 0; base <= »'
- 'own_workload/tagged_words.cu: «for (int p = 0; p < → for (int p = 0; p <= » #2'
- 'own_workload/tagged_words.cu: «for (int p = 0; p < → for (int p = 0; p <= » #3'
It only divides or orders the same work in another way:
- 'cuco_ray/collectives.cuh: mp<size_t>((bytes + each« - 1 → »'
- 'cuco_ray/collectives.cuh: )) * 1024, cap / blocks_« + 1 → »'
- 'all_reduce/marked_words.cu: { return ((count + parts« - 1 → »'
- 'all_to_all/bulk_teams.cu: int>(ctx.sms, (n + chunk« - 1 → »'
- 'allreduce_rmsnorm/fused_gin.cu: , (norm.tokens + ctx.sms« - 1 → »'
- 'cuco_ray/attention.cuh: e.query + Rows, queries)« - 1 → »'
- 'moe/fused_gin.cu: yer.slots() + pack_warps« - 1 → »'
- 'moe/fused_lsa.cu: «for (int i = 0; i < → for (int i = 0; i <= »'
It moves or adds a slot that nothing else uses:
- 'cuco_ray/collectives_staged.cuh: l_to_all ? ranks : ranks« - 1 → »'
- 'all_reduce/two_shots.cu: float4* theirs[R« - 1 → »'
- 'cuco_ray/channel_link.cuh: x) const { return state_«[index] → [(index) + 1]»'
The call next to it synchronises the same threads:
- 'all_to_all/bulk_teams.cu: «__syncwarp() → (void)0»'
- 'own_workload/tagged_words.cu: «__syncwarp() → (void)0»'
- 'own_workload/tagged_words.cu: «__syncwarp() → (void)0» #2'
- 'own_workload/tagged_words.cu: «__syncwarp() → (void)0» #3'
- 'own_workload/tagged_words.cu: «__syncwarp() → (void)0» #4'
The kernel's knobs or back end leave this branch out:
- 'cuco_ray/channel.cuh: el<D>::uses_gin ? cuda::«memory_order_release → memory_order_relaxed»'
A GIN signal ignores this order, and always follows its puts:
- 'cuco_ray/channel.cuh: , closes * whole, cuda::«memory_order_release → memory_order_relaxed»'
The wait only spares polling, and the one after it checks every word:
- 'all_reduce/marked_words.cu: «__syncwarp() → (void)0»'
- 'all_reduce/marked_words.cu: «__syncwarp() → (void)0» #2'
- 'all_reduce/marked_words.cu: «__syncwarp() → (void)0» #3'
- 'all_reduce/marked_words.cu: «cuco_ray::spin_until(dog, "first answer", peer, → (void)0»'
- 'all_reduce/marked_words.cu: «cuco_ray::spin_until(dog, "first offer", peer, 0 → (void)0»'
The proxy fence follows no store that the bulk copy reads:
- 'all_to_all/bulk_teams.cu: «asm volatile("fence.proxy.async;" : : : "memory" → (void)0»'
- 'own_workload/tagged_words.cu: «asm volatile("fence.proxy.async;" ::: "memory") → (void)0»'
Every word is rewritten in every step, so its tag need only differ from the last:
- 'own_workload/tagged_words.cu: const uint32_t tag = «uint32_t → uint16_t»'
- 'own_workload/tagged_words.cu: const «uint32_t → uint16_t»'
The data that a rank has received already shows how far its sender has come:
- 'all_reduce/marked_words.cu: «round.await(ncclCoopCta(), channel.others()) → (void)0»'
- 'cuco_ray/channel.cuh: if (!ready_.has(peer)) «await(ncclCoopThread(), peer) → (void)0»'
- 'cuco_ray/channel_mailbox.cuh: «spin_until(round.link().dog, "open() of the roun → (void)0 »'
It waits for more than it needs:
- 'cuco_ray/channel_mailbox.cuh: ready_slot, round.number« - 1 → »'
Under GIN the call is the same, or its signal follows the puts whatever its order:
- 'allreduce_rmsnorm/fused_gin.cu: «round.signal( → round.acknowledge(»'
- 'allreduce_rmsnorm/fused_gin.cu: «round.signal( → round.acknowledge(» #2'
- 'moe/fused_gin.cu: «round.close( → round.done_reading(»'
- 'moe/fused_gin.cu: «round.signal( → round.acknowledge(»'
- 'ulysses_attention/fused_gin.cu: f (stage == stages - 1) «round.close( → round.done_reading(»'
- 'ulysses_attention/fused_gin.cu: «round.signal( → round.acknowledge(»'
Only bulk copies read the data behind this flag, and they pass no cache that could be stale:
- 'moe/fused_gin.cu: .row / 128]).load(cuda::«memory_order_acquire → memory_order_relaxed»'
- 'moe/fused_lsa.cu: .row / 128]).load(cuda::«memory_order_acquire → memory_order_relaxed»'
It reads a value that it does not use, inside the tensor's symmetric buffer:
- 'allreduce_rmsnorm/fused_lsa.cu: hreadIdx.x), norm.pieces« - 1 → »'
It guards a use that these kernels do not make, such as a second product, a cluster or a resumed attention:
- 'cuco_ray/attention_tiles.cuh: if constexpr (Hopper) «ptx::mbarrier_init_fence() → (void)0»'
- 'cuco_ray/attention_tiles.cuh: «__syncwarp() → (void)0»'
- 'cuco_ray/attention_tiles.cuh: «while (!(left = mine.plan.read(mine.tile, ++visi → (void)(!(left = mine.plan.read(mine.tile, ++visi»'
- 'cuco_ray/gemm_hopper.cuh: «__syncthreads() → (void)0» #2'
- 'cuco_ray/gemm_hopper.cuh: «ptx::fence_proxy_async_shared() → (void)0»'
- 'cuco_ray/memory_ptx.cuh: _proxy_async_shared() { «asm volatile("fence.proxy.async.shared::cta;" :: → (void)0»'
The store is data, which the signal after it releases:
- 'cuco_ray/multimem.cuh: asm volatile("multimem.«st.relaxed.sys → st»'
Nothing that follows in the block touches the puts' sources:
- 'cuco_ray/channel_link.cuh: «group.sync() → (void)0» #3'
These kernels mail one word at a time, so the second is padding:
- 'cuco_ray/channel_mailbox.cuh: * i], stamp | bits[2 * i« + 1 → »'
The put that follows waits for the same peers:
- 'cuco_ray/collectives_kernels.cuh: «round.await(block, to) → (void)0»'
Under LSA there are no puts to flush, and the block has just met:
- 'cuco_ray/collectives_messages.cuh: «link.flush(block) → (void)0»'
It matters only beside cuBLAS on a shared GPU, and this kernel calls none:
- 'cuco_ray/collectives.cuh: «ctx_.before_waiting_kernel() → (void)0»'
- 'cuco_ray/collectives.cuh: «ctx_.before_waiting_kernel() → (void)0» #2'
This kernel reads the sums only after a later collective, whose handshake follows the end of the launch that wrote them:
- 'cuco_ray/collectives_kernels.cuh: else «round.close( → round.done_reading(»'
