# Four workers share each example, so each holds about a quarter of its activations.
# Point data.train at long rows to see the saving.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: jobs/data/notes-train.jsonl
  prompt: "{note}"
  completion: "{event}"
  max_length: 8192
  overlong: truncate
train:
  micro_tokens: 2048              # per worker, so a micro-batch holds 8,192
  recompute: 2                    # every second block
parallel:
  workers: 4
  context: 4
