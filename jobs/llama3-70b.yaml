# Llama 3 70B, every weight: 1,130 GB of masters, gradients and optimizer state over 32 GPUs.
storage: /mnt/shared/runs         # every node must mount it
model:
  path: meta-llama/Meta-Llama-3-70B-Instruct  # gated: set HF_TOKEN on every node
data:
  train: jobs/data/notes-train.jsonl
  prompt: "{note}"
  completion: "{event}"
train:
  batch_size: 128
  learning_rate: 1e-5
  precision: bf16
  recompute: all
parallel:
  workers: 32
  device: cuda
  context: 2
