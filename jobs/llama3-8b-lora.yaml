# Llama 3 8B with LoRA, on however many GPUs there are.
model:
  path: meta-llama/Meta-Llama-3-8B-Instruct   # gated: accept its terms and set HF_TOKEN
  lora: {rank: 16, alpha: 32}
data:
  train: jobs/data/notes-train.jsonl
  prompt: "{note}"
  completion: "{event}"
train:
  precision: bf16                 # the frozen weights take 16 GB, split over the workers
  recompute: all
parallel:
  device: cuda
