# FSDP units by size, not by block: less is gathered at once, in more collectives.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: jobs/data/notes-train.jsonl
  prompt: "{note}"
  completion: "{event}"
parallel:
  workers: 2
  wrap: 800_000                   # parameters; or by class, as [LlamaAttention, LlamaMLP]
