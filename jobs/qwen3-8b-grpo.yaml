# GRPO on grade-school maths, with all of Qwen3 8B trained on one node. The workers also sample the replies.
objective:
  kind: grpo
  rewards: [number]               # 1 if the reply's final number is the one in the row's answer; needs the metrics extra
  group_size: 8
model:
  path: Qwen/Qwen3-8B
data:
  train: {path: openai/gsm8k, config: main}
  eval: {path: openai/gsm8k, config: main, split: "test[:256]"}
  prompt: "{question}\n\nSolve this step by step, and put the final number in \\boxed{{}}."
  chat_template_args: {enable_thinking: false}
  max_length: 512                 # of a prompt
sampling:
  max_new_tokens: 1024
train:
  batch_size: 64                  # prompts, so a step has 512 replies
  steps: 100
  precision: bf16
eval:
  every: 20
parallel:
  workers: 8
  device: cuda
