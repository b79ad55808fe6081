# After `make quickstart`, reward its model for each field of the calendar event that it gets right.
objective:
  kind: grpo
  rewards: ["jobs.rewards:right_fields"]
storage: runs
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}     # the quickstart's adapter, which goes on training
  init_from: runs/quickstart      # this also brings its system prompt
data:
  train: jobs/data/notes-train.jsonl
  eval: jobs/data/notes-eval.jsonl
  prompt: "{note}"
train:
  batch_size: 4                   # prompts, each with a group of 8 replies
  steps: 12
  learning_rate: 2e-4
sampling:
  max_new_tokens: 48
