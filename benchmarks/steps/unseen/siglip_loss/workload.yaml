name: siglip_loss
description: >-
  SigLIP's sigmoid loss over the global batch. Each rank L2-normalises its image and text embeddings to bfloat16,
  gathers all texts, takes its images' cosines with them, and gives the mean loss and the gradient of the summed loss
  with respect to the logits. Image i of rank r matches text r * batch + i. batch and dim are multiples of 8.
ranks: [4]
shapes:
  default: {batch: 1024, dim: 1152}
  sim: {batch: 16, dim: 64}
inputs:
  image: {dtype: bf16, shape: [batch, 8 * (dim / 8)], ordinary: true}
  text: {dtype: bf16, shape: [8 * (batch / 8), dim], ordinary: true}
  scale: {dtype: float32, shape: [1], range: [8, 16], ordinary: true}
  bias: {dtype: float32, shape: [1], range: [-10, -6], ordinary: true}
outputs:
  # reference.py adds what rounding the unit vectors and the cosines to bfloat16 can cause.
  dlogits: {dtype: bf16, shape: [batch, ranks * batch], ordinary: true, rtol: 4e-3}
  loss: {dtype: float32, shape: [1], ordinary: true, rtol: 1e-4, same_on_all_ranks: true}
