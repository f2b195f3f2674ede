kind: gpt
tokenizer: openai-community/gpt2 # loaded only for text, not for token files
vocab_size: 50304 # 50,257 padded to a multiple of 128, for faster products
seq_len: 1024
layers: 12
heads: 12
width: 768
dropout: 0.0
