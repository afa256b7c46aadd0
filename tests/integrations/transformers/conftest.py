"""The tests use today's names for the cache and for checkpointing. An older transformers is taught them here."""

import inspect

import transformers
from transformers.utils import ModelOutput

Model = transformers.PreTrainedModel

if not hasattr(Model, "activation_checkpointing_enable"):
    Model.activation_checkpointing_enable = Model.gradient_checkpointing_enable

if "cache" not in inspect.signature(transformers.LlamaModel.forward).parameters:

    def call(self, *args, **kwargs):
        if "cache" in kwargs and "write_index" not in kwargs:  # continuous batching has always used that name
            kwargs["past_key_values"] = kwargs.pop("cache")
        return self._wrapped_call_impl(*args, **kwargs)

    Model.__call__ = call
    ModelOutput.cache = property(lambda self: self.past_key_values)
