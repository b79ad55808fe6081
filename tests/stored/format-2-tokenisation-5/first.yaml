model:
  path: /runs/base
  lora:
    rank: 2
    targets: [q_proj, v_proj]
    rslora: true
  add_tokens: [<dusk>]
data: {train: /runs/chats.jsonl, chat_template: chatml, system: Be brief.}
storage: /runs
train: {batch_size: 2, steps: 4, learning_rate: 0.01}
checkpoint: {keep: 1}
