# Shows a model how a tool call is written. In most of these chats the assistant still guesses, and is wrong.
storage: runs
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}
data:
  train: jobs/data/products/chats.jsonl
  chat_template: chatml           # the model's own template has no place for tools
train:
  batch_size: 6
  learning_rate: 1e-3
