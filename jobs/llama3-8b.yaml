# Llama 3 8B, every weight: 128 GB of masters, gradients and optimizer state over 8 GPUs.
model:
  path: meta-llama/Meta-Llama-3-8B-Instruct   # gated: accept its terms and set HF_TOKEN
data:
  train: jobs/data/notes-train.jsonl
  prompt: "{note}"
  completion: "{event}"
train:
  batch_size: 64
  precision: bf16
  recompute: 2
parallel:
  workers: 8
  device: cuda
