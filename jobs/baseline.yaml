# One worker, nothing sharded. ddp, fsdp and hsdp give these same losses.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: jobs/data/notes-train.jsonl
  prompt: "{note}"
  completion: "{event}"
parallel:
  workers: 1
