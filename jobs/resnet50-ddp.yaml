# ResNet-50 with data parallelism: each worker holds the whole model.
objective: classify
model:
  path: microsoft/resnet-50
  batch_norm: batch               # statistics over the whole step, so the layout does not change them
data:
  train: jobs/data/shapes/train   # a subfolder for each class
  eval: jobs/data/shapes/test
  augment: [crop, flip]
train:
  batch_size: 12
  epochs: 5
  learning_rate: 3e-4
  precision: fp32
parallel:
  workers: 2
  shard: none
