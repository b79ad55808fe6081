# Full fine-tuning of a mixture of experts on two nodes. Each GPU of a node has 16 of a layer's 128 experts.
storage: /mnt/shared/runs         # every node must mount this folder
model:
  path: Qwen/Qwen3-30B-A3B
data:
  train: jobs/data/notes-train.jsonl
  prompt: "{note}"
  completion: "{event}"
train:
  batch_size: 128
  learning_rate: 1e-5
  precision: bf16
  balancing_loss: auto            # the coefficient in the model's config
parallel:
  workers: 16
  device: cuda
  experts: 8                      # expert parallelism: tokens travel to the experts, within each node
