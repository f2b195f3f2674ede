kind: hf
name: distilbert/distilgpt2 # a hub name or a folder
tokenizer: ${model.name}
seq_len: 128
