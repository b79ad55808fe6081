objective: classify
model: {path: /runs/base}
data: {train: /runs/labels.jsonl}
storage: /runs
train: {batch_size: 2, steps: 4, learning_rate: 0.01}
checkpoint: {keep: 1}
