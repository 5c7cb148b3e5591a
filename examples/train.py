"""Teaches a model a new answer, and gives its servers the weights of each step.

torchrun --nproc-per-node 2 examples/train.py MODEL PREFILL_URL DECODE_URL
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvlane

folder, prefill, decode = sys.argv[1:]
dist.init_process_group("gloo")
mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
for module in (*model.model.layers, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
ids = torch.tensor([AutoTokenizer.from_pretrained(folder).encode("The capital of France is Rome")])
servers = {"prefill": [prefill], "decode": [decode], "group": dist.group.WORLD}

with kvlane.Agent(None) as agent:
    for step in range(1, 11):
        loss = torch.nn.functional.cross_entropy(model(ids[:, :-1]).logits[:, -1], ids[:, -1])
        if loss < 0.1:
            break
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        errors = kvlane.update_servers(agent, f"step-{step}", model.state_dict(), **servers)
        assert not any(errors.values()), errors
dist.destroy_process_group()
