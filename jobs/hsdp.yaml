# Two replicas, each split over two workers. On a cluster, `shard: node` keeps gathers inside a node.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: jobs/data/notes-train.jsonl
  prompt: "{note}"
  completion: "{event}"
parallel:
  workers: 4
  shard: 2
