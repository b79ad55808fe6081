name: classifier-stopped
storage: /runs
seed: 0
objective:
  kind: classify
  problem_type: single_label_classification
  labels:
  - colour
  - sum
  - thing
model:
  path: /runs/base
  revision: null
  config: {}
  weights: pretrained
  processor: {}
  vision: auto
  batch_norm: frozen
  lora: null
  quantize: null
  freeze: []
  add_tokens: []
  init_from: null
  trust_remote_code: false
data:
  train: /runs/labels.jsonl
  eval: null
  eval_fraction: null
  prompt: null
  completion: null
  text: null
  text_pair: null
  messages: null
  system: null
  references: null
  chosen: null
  rejected: null
  label: null
  image: null
  image_root: null
  ignore: null
  targets: replies
  special_tokens: error
  reasoning: auto
  chat_template: null
  chat_template_args: {}
  bad_rows: error
  max_length: 256
  max_target_length: auto
  overlong: error
  shuffle: true
  augment: []
train:
  batch_size: 2
  epochs: 1
  steps: 4
  optimizer: adamw
  learning_rate: 0.01
  min_learning_rate: 0.0
  schedule: cosine
  warmup: 0.03
  decay: 0.1
  weight_decay: 0.0
  clip_norm: 1.0
  balancing_loss: 0.0
  precision: fp32
  micro_tokens: 2048
  recompute: none
  share_prefixes: true
  compile: false
parallel:
  workers: 2
  device: cpu
  context: 1
  shard: all
  experts: 1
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
  keep: 1
eval:
  every: null
  metrics: []
  max_new_tokens: auto
  batch_size: auto
  best: loss
  direction: min
  patience: null
sampling:
  "n": 1
  max_new_tokens: auto
  temperature: auto
  top_p: 1.0
  top_k: null
  rewards: []
  keep: all
  min_reward: null
  server: null
  server_folder: null
export:
  checkpoint: last
  dtype: auto
  merge: true
  hub: null
  private: true
report:
  trackers: []
  project: raytrain
  entity: null
  tags: []
profile: null
cluster:
  image: null
  image_paths: []
  namespace: null
  workers_per_node: auto
  tpu: null
  topology: null
  cpus: auto
  memory: auto
  disk: auto
  env: {}
  secrets: []
  pull_secrets: []
  volume_claim: null
  volume_path: /mnt/raytrain
  service_account: null
  queue: null
  scheduler: kueue
  grace: auto
  ttl: 600
  labels: {}
  job_patch: {}
  head_patch: {}
  worker_patch: {}
  server: null
  pipeline:
    train: rayjob
    publish: null
record:
  format: 2
  started: "2026-12-31"
  content:
    model.path: files 76d5bc9a613f5917
    data.train: 8 examples, tokens 9119d246f14f13c1
  versions:
    python: "3.11.7"
    raytrain: "0.1.0"
    torch: 2.13.0+cpu
    transformers: "5.27.1"
    tokenizers: "0.23.3"
    peft: "0.22.0"
    ray: "2.61.0"
  form: text and label
  tokenisation: 5
  first_format: 2
  longest_reply: null
  threads: null
  id: a447c6dcc026f926
