"""NumPy arrays in and out of the DNN library."""

import numpy as np

from stream_executor import dnn


def upload(handle, array):
    memory = handle.stream.executor.allocate(array.nbytes)
    handle.stream.copy_to_device(memory, np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    return memory


def download(handle, memory, dtype):
    data = np.empty(memory.size, np.uint8)
    handle.stream.copy_to_host(data, memory)
    handle.stream.record_event().wait()
    return data.view(dtype)


def view(flat, descriptor):
    strides = [stride * flat.itemsize for stride in descriptor.strides]
    return np.ndarray(descriptor.dimensions, flat.dtype, flat.view(np.uint8), strides=strides)


def describe(array, layout="NCHW"):
    return dnn.TensorDescriptor(dtype=array.dtype, dimensions=array.shape, layout=layout)


def run(handle, operation, arrays, **options):
    return run_all(handle, operation, arrays, **options)[operation.destination]


def run_all(handle, operation, arrays, **options):
    """The destinations afterwards, by name. The gaps that their strides leave must keep their bytes."""
    descriptors = {**operation.tensors, "side_input": operation.y}
    flats = {}
    for name, array in arrays.items():
        descriptor = descriptors[name]
        flats[name] = np.full(descriptor.byte_size, 0x7F, np.uint8).view(descriptor.dtype)
        view(flats[name], descriptor)[...] = array
    memories = {name: upload(handle, flat) for name, flat in flats.items()}
    handle.run(operation, **memories, **options)
    results = {}
    for name in operation.destinations:
        after = download(handle, memories[name], flats[name].dtype)
        results[name] = view(after, descriptors[name]).copy()
        view(flats[name], descriptors[name])[...] = results[name]
        assert after.tobytes() == flats[name].tobytes()
    return results
