# After `make quickstart`, teach its model with DPO to prefer the right calendar event to one with a wrong detail.
objective: {kind: dpo, beta: 0.1}
storage: runs
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}     # the quickstart's adapter, which goes on training
  init_from: runs/quickstart      # this is also the reference model
data:
  train: jobs/data/notes-pairs.jsonl
  eval_fraction: 0.25
  system: Turn the note into a calendar event.
  prompt: "{note}"
  chosen: "{event}"
  rejected: "{mistake}"
train:
  batch_size: 8
  learning_rate: 1e-4
eval:
  max_new_tokens: 48
