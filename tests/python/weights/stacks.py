"""Checkpoints that hold all experts of a layer in one tensor."""

import re
from collections import defaultdict

import numpy as np

from checkpoints import fuse_on_disk


def stack_experts(tensors, transposed=False):
    """The experts' weights and scales become stacks, with gate and up fused. The rest stays."""
    experts = {name: array for name, array in tensors.items() if ".experts." in name}
    stacks = defaultdict(dict)
    for name, array in fuse_on_disk(experts).items():
        prefix, expert, part, suffix = re.fullmatch(
            r"(.*\.)(\d+)\.(\w+)\.weight(.*)", name
        ).groups()
        stacks[prefix + part + suffix][int(expert)] = array.T if transposed else array
    rest = {name: array for name, array in tensors.items() if name not in experts}
    return rest | {name: np.stack([each[e] for e in sorted(each)]) for name, each in stacks.items()}
