kind: hf
name: distilbert/distilgpt2 # a hub name or a folder
tokenizer: ${model.name}
seq_len: 128
find_unused_parameters: false # for a model that leaves some parameters out of a pass
