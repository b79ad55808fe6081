# QLoRA fine-tuning of Llama 3 70B, on one 80 GB GPU or four of 24 GB.
model:
  path: meta-llama/Meta-Llama-3-70B-Instruct   # gated: accept its terms and set HF_TOKEN
  quantize: nf4                   # the frozen weights take 41 GB, sharded across the workers
  lora: {rank: 16, alpha: 32}
data:
  train: jobs/data/notes-train.jsonl
  prompt: "{note}"
  completion: "{event}"
  max_length: 2048
parallel:
  device: cuda
export:
  merge: false                    # the merged model would take 141 GB
