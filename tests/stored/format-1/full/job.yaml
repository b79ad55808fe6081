name: full
storage: /runs
seed: 0
model:
  path: /runs/base
  revision: null
  config: {}
  lora: null
  add_tokens: []
  init_from: null
  trust_remote_code: false
data:
  train: /runs/rows.jsonl
  eval: null
  eval_fraction: null
  prompt: null
  completion: null
  text: null
  messages: null
  system: null
  chat_template: null
  chat_template_args: {}
  bad_rows: error
  max_length: 256
  max_target_length: auto
  overlong: error
  shuffle: false
train:
  batch_size: 2
  epochs: 1
  steps: 4
  learning_rate: 0.01
  schedule: constant
  warmup: 0.0
  weight_decay: 0.0
  clip_norm: 1.0
  precision: fp32
  micro_tokens: 2048
  recompute: none
parallel:
  workers: 2
  device: cpu
  context: 1
  shard: all
  wrap: block
  reshard: true
  offload: false
  threads: 1
  retries: 3
  wait: 600.0
  timeout: 600.0
checkpoint:
  minutes: 10.0
  every: null
  keep: 2
eval:
  every: null
  metrics: []
  max_new_tokens: 128
  batch_size: 16
  best: loss
  patience: null
export:
  checkpoint: last
  dtype: auto
  merge: true
record:
  format: 1
  started: '2026-12-25'
  content:
    model.path: files 5e4e9823f707a6ca
    data.train: 4 examples, tokens d9b78ad98760f429
  versions:
    python: 3.11.7
    raytrain: 0.1.0
    torch: 2.13.0+cpu
    transformers: 5.27.1
    tokenizers: 0.23.3
    peft: 0.22.0
    ray: 2.61.0
  form: prompt and completion
  id: 9d47a658cc8ad1dc
