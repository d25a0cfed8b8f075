"""NVIDIA GPUs: the driver, and NVIDIA's libraries. Only `CudaExecutor` is public."""

from stream_executor.cuda.executor import CudaExecutor

__all__ = ["CudaExecutor"]
