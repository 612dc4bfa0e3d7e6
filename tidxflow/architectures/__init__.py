"""The architectures of `transformers` that we compute, and their weights' names, both ways."""

from .base import Architecture
from .gpt2 import GPT2
from .gpt_neox import GPTNeoX
from .llama import Llama

ARCHITECTURES: dict[str, Architecture] = {a.model_type: a for a in (GPT2(), GPTNeoX(), Llama())}

__all__ = ["ARCHITECTURES", "Architecture"]
