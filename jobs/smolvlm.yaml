# Questions about pictures: LoRA on a vision-language model, whose vision tower stays frozen.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {}
  processor: {do_image_splitting: false}
data:
  train: jobs/data/shapes/questions.jsonl
train:
  batch_size: 8
  learning_rate: 1e-3
