"""Convolutions, attention, biases and activations on device memory, as in cuDNN. See docs/dnn.md."""

from stream_executor.dnn.descriptors import (
    ActivationDescriptor,
    AttentionDescriptor,
    ConvolutionDescriptor,
    FilterDescriptor,
    Operation,
    TensorDescriptor,
)
from stream_executor.dnn.errors import BadParameterError, DnnError, NotSupportedError
from stream_executor.dnn.handle import Handle
from stream_executor.dnn.support import AlgorithmResult, DnnSupport

__all__ = [
    "ActivationDescriptor",
    "AlgorithmResult",
    "AttentionDescriptor",
    "BadParameterError",
    "ConvolutionDescriptor",
    "DnnError",
    "DnnSupport",
    "FilterDescriptor",
    "Handle",
    "NotSupportedError",
    "Operation",
    "TensorDescriptor",
]
