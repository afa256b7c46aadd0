"""The least of each host that an adapter touches. Their kernels return their own name and what they were given."""

import sys
from types import ModuleType

import torch

MAGI2 = "vllm_omni.diffusion.models.magi2"


def host_attention(*args, **options):
    return "host attention", args, options


def host_swiglu7(*args, **options):
    return "host swiglu7", args, options


def host_topk(*args, **options):
    return "host topk", args, options


def host_sparse_mla(*args, **options):
    return "host sparse_mla", args, options


def _module(monkeypatch, name, **contents):
    module = ModuleType(name)
    vars(module).update(contents)
    monkeypatch.setitem(sys.modules, name, module)
    return module


def magi2(monkeypatch):
    """Its `attention`, `layers` and `modeling_magi2` modules."""
    monkeypatch.setattr("longspan.integrations.vllm_omni._replaced", {})
    return (
        _module(monkeypatch, f"{MAGI2}.attention", packed_attention_with_sink=host_attention),
        _module(monkeypatch, f"{MAGI2}.layers", swiglu7=host_swiglu7),
        _module(monkeypatch, f"{MAGI2}.modeling_magi2", swiglu7=host_swiglu7),
    )


def dsa_layer(backend):
    layer = torch.nn.Module()
    layer.sparse_mla_backend, layer.sparse_mla_func = backend, host_sparse_mla
    layer.indexer = torch.nn.Module()
    layer.indexer.indexer_backend, layer.indexer.dsa_topk_indices_func = backend, host_topk
    return layer


def dsa_config(monkeypatch):
    """xtuner's `DSAMLAConfig`."""

    class Config:
        def __init__(self, sparse_mla_backend):
            self.backend = sparse_mla_backend

        def build(self, hidden_size, layer_idx=0):
            layer = dsa_layer(self.backend)
            layer.built_with = (hidden_size, layer_idx)
            return layer

    return _module(monkeypatch, "xtuner.v1.model.moe.glm52", DSAMLAConfig=Config).DSAMLAConfig
