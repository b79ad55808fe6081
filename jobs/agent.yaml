# After agent-sft.yaml, reward right answers, which the model can only get by calling its tool.
objective:
  kind: grpo
  tools: ["jobs.rewards:multiply"]
  max_turns: 2
  rewards: [exact_match]
storage: runs
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}
  init_from: runs/agent-sft
data:
  train: jobs/data/products/train.jsonl
  eval: jobs/data/products/eval.jsonl
train:
  batch_size: 2
  steps: 8
  learning_rate: 2e-4
sampling:
  max_new_tokens: 48
