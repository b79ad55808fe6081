objective: dpo
model:
  path: /runs/base
  lora:
    rank: 2
    targets: [q_proj, v_proj]
  quantize: nf4
data: {train: /runs/pairs.jsonl, eval_fraction: 0.25}
eval: {every: 2, patience: 2}
storage: /runs
train: {batch_size: 2, steps: 4, learning_rate: 0.01}
checkpoint: {keep: 1}
