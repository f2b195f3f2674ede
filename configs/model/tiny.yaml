kind: gpt
tokenizer: bytes
vocab_size: 256
seq_len: 64
layers: 2
heads: 4
width: 128
dropout: 0.0
