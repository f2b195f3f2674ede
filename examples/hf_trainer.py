"""A small Llama under the Hugging Face Trainer. Needs transformers and accelerate.

torchrun --standalone --nproc-per-node=2 examples/hf_trainer.py
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

from dist_mars.integrations.huggingface import MarsRecipe, ShardedMarsCallback

args = TrainingArguments(
    "runs/hf_trainer",
    max_steps=30,
    logging_steps=10,
    use_cpu=not torch.cuda.is_available(),
    ddp_find_unused_parameters=False,
    report_to="none",
)
set_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=100, num_hidden_layers=2, **sizes))
counting = (torch.randint(100, (512, 1)) + torch.arange(16)) % 100

trainer = Trainer(
    model,
    args,
    train_dataset=[{"input_ids": tokens, "labels": tokens} for tokens in counting],
    optimizer_cls_and_kwargs=(MarsRecipe, {"lr": 0.016}),  # or any of for_model's options
    callbacks=[ShardedMarsCallback()],
)
trainer.train()  # resume_from_checkpoint=True goes on, on any number of ranks
trainer.accelerator.end_training()
