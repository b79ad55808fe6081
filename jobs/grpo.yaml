# After grpo-sft.yaml, reward its model for each field of the calendar event that it gets right.
objective:
  kind: grpo
  rewards: ["jobs.rewards:right_fields"]
storage: runs
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}     # the first stage's adapter, which goes on training
  init_from: runs/grpo-sft        # this also brings its system prompt
data:
  train: jobs/data/notes-train.jsonl
  eval: jobs/data/notes-eval.jsonl
  prompt: "{note}"
train:
  batch_size: 2                   # prompts, each with a group of 8 replies
  steps: 10
  learning_rate: 3e-4
sampling:
  max_new_tokens: 48
