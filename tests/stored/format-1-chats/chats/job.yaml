name: chats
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
  chat_template: |-
    {% for m in messages %}<|im_start|>{{ m.role }}
    {% if loop.last and m.role == 'assistant' %}[think]{% endif %}{{ m.content }}<|im_end|>
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
    {% endif %}
  chat_template_args: {}
  bad_rows: error
  max_length: 256
  max_target_length: auto
  overlong: error
  shuffle: true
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
  share_prefixes: true
parallel:
  workers: 1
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
report:
  trackers: []
  project: raytrain
profile: null
cluster:
  image: null
  image_paths: []
  namespace: null
  workers_per_node: auto
  cpus: auto
  memory: auto
  env: {}
  secrets: []
  pull_secrets: []
  volume_claim: null
  volume_path: /mnt/raytrain
  service_account: null
  queue: null
  scheduler: kueue
  grace: 300
  head_patch: {}
  worker_patch: {}
  pipeline:
    train: rayjob
    publish: null
record:
  format: 1
  started: "2026-12-29"
  content:
    model.path: files 5e4e9823f707a6ca
    data.train: 4 examples, tokens be7d5f370fbf3140
  versions:
    python: "3.11.7"
    raytrain: "0.1.0"
    torch: 2.13.0+cpu
    transformers: "5.27.1"
    tokenizers: "0.23.3"
    peft: "0.22.0"
    ray: "2.61.0"
  form: messages
  id: ae76a3e31cac3f12
