# An intent classifier: DistilBERT with a new head, on packed rows.
objective: classify
model:
  path: distilbert/distilbert-base-uncased
data:
  train: jobs/data/intents.csv
  eval_fraction: 0.2
  text: "{message}"
  label: "{intent}"
train:
  epochs: 10
  learning_rate: 1e-4
