"""A kernel device's own passes, custom calls and DNN library."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_backend as xb
from stream_executor import dnn
from stream_executor.cpu.executor import HostExecutor
from tests.support.opencl_devices import check, device_with, execute
from tests.support.opencl_devices import whole_numbers as numbers
from tests.support.programs import module_of
from tests.support.repository import ROOT
from transfer import Layout, TransferManager
from xla_backend.backends.opencl import OpenClCompiler, OpenClExecutable
from xla_backend.passes.own_passes import OwnPass

MANUAL = ROOT / "docs" / "api.md"
X = numbers(6)


def _read(executor, memory):
    data = np.empty(memory.size, np.uint8)
    executor.copy_to_host(data, memory)
    return data


def _device(functions=(), natives=None, **capabilities):
    """`natives` gives each op or custom call of the device as a NumPy function of the op and its operands."""

    class Executable(OpenClExecutable):
        def run_native(self, instruction, operands, results):
            self.synchronize()
            arrays = [x.layout.unpack(_read(self.executor, x.memory), x.shape) for x in operands]
            result = natives[instruction.attributes.get("call_target_name", instruction.opcode)](
                instruction, *arrays
            )
            self.executor.copy_to_device(results[0].memory, results[0].layout.pack(result))

    class Compiler(OpenClCompiler):
        def passes(self, executor):
            return functions

        def build(self, program, executor):
            executable = super().build(program, executor)
            executable.__class__ = Executable
            return executable

    return device_with(Compiler, **capabilities)


def test_a_pass_makes_an_op_of_the_devices_own_in_loops_too():
    def use_powers(op):
        if op.opcode == "multiply" and op.operands[0] is op.operands[1]:
            return op.replace(opcode="acme.power", operands=op.operands[:1], attributes={"exponent": 2})
        return None

    ran = []

    def power(op, x):
        ran.append(repr(op))
        return x ** op.attributes["exponent"]

    device = _device([use_powers], {"acme.power": power})
    check(device, lambda x: lax.fori_loop(0, 2, lambda _, y: y * y - x, x * x), X)
    assert len(ran) == 3 and all("test_extensions.py" in text for text in ran)


@pytest.mark.parametrize(("factors", "call_count"), [((2, 2), 1), ((2, 3), 2), ((0.0, -0.0), 2)])
def test_native_ops_merge_only_if_their_attributes_are_the_same(factors, call_count):
    remaining, ran = iter(factors), []

    def use_scales(op):
        if op.opcode in ("abs", "negate"):
            return op.replace(opcode="acme.scale", attributes={"factor": next(remaining)})
        return None

    def scale(op, x):
        ran.append(op)
        return x * np.float32(op.attributes["factor"])

    device = _device([use_scales], {"acme.scale": scale})
    executable = device.compile(module_of(lambda x: (abs(x), -x), X), xb.Options(verify=True))
    results = execute(device, executable, [X])
    assert [x.tobytes() for x in results] == [(X * np.float32(factor)).tobytes() for factor in factors]
    assert len(ran) == call_count


def test_a_native_custom_call_gets_its_attributes():
    scale = jax.ffi.ffi_call("acme_scale", jax.ShapeDtypeStruct(X.shape, X.dtype))
    natives = {"acme_scale": lambda op, x: x * dict(op.attributes["config"])["factor"]}
    device = _device(natives=natives, native_ops=frozenset(natives))
    module = module_of(lambda x: scale(x + 1, factor=np.float32(3)), X)
    np.testing.assert_array_equal(execute(device, device.compile(module, xb.Options()), [X])[0], 3 * X + 3)


def test_a_pass_sees_each_op_once_and_may_build_on_it():
    seen = []

    def double_negations(op):
        seen.append(op.opcode)
        if op.opcode == "negate":
            return op.replace(opcode="add", operands=[op, op])
        # The negation under the sum must still be the plain one.
        return op.replace(operands=op.operands[0].operands[:1]) if op.opcode == "abs" else None

    device = _device([double_negations])
    executable = device.compile(module_of(lambda x: (-x, abs(-x), x.sum()), X), xb.Options(verify=True))
    np.testing.assert_equal(execute(device, executable, [X]), [-2 * X, abs(X), X.sum()])
    assert "add" not in seen and seen.count("abs") == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda op: op.replace(opcode="acme_op"), "invalid acme_op.*opcode"),
        (lambda op: op.replace(operands=[]), "invalid reshape"),
        (lambda op: op.replace(opcode="acme.op", attributes={"sizes": [1]}), "unhashable"),
        (lambda op: op.operands[0], "the pass lambda must give .* the same shape for reshape"),
        (lambda op: True, "not True"),
    ],
)
def test_a_faulty_pass_is_an_error(function, message):
    with pytest.raises(xb.InvalidArgumentError, match=message):
        OwnPass(function).run(module_of(lambda x: x.reshape(2, 3), X))


class _Library(dnn.DnnSupport):
    """Borrows the CPU's, and offers some kinds of operation."""

    version, newest_device = (1, 0, 0), "test"

    def __init__(self, kinds):
        self.kinds, self.ran = kinds, []

    def algorithms(self, operation):
        inexact = dnn.AlgorithmResult(algorithm="inexact", notes=frozenset({"winograd"}))
        plain = dnn.AlgorithmResult(algorithm="plain", workspace_bytes=100)
        return [inexact, plain] if operation.kind in self.kinds else []

    def run(self, stream, operation, algorithm, *, memories, alpha, beta, workspace):
        def work():
            host, copies = HostExecutor(0), {}
            for name, memory in memories.items():
                copies[name] = host.allocate(memory.size)
                host.copy_to_device(copies[name], _read(stream.executor, memory))
            dnn.Handle().run(operation, alpha=alpha, beta=beta, **copies)
            result = _read(host, copies[operation.destination])
            stream.executor.copy_to_device(memories[operation.destination], result)
            self.ran.append((operation.kind, algorithm, workspace.size))

        stream.enqueue(work)


@pytest.mark.parametrize("kinds", [["backward_data", "backward_filter", "forward"], ["forward"]])
def test_convolutions_go_to_the_dnn_library_where_it_offers_them(kinds, monkeypatch):
    def loss(x, w):
        return jnp.sum(lax.conv(x + 1, w, (2, 1), "SAME") ** 2)

    device, library = device_with(), _Library(kinds)
    monkeypatch.setattr(device.executor, "dnn_support", lambda: library)
    executable = check(device, jax.grad(loss, (0, 1)), numbers(2, 3, 8, 7), numbers(4, 3, 3, 3))
    assert sorted(library.ran) == [(kind, "plain", 100) for kind in kinds]
    assert any(x.opcode == "convolution" for x in executable.module.entry.walk()) == (len(kinds) == 1)


def test_ops_have_the_attributes_that_the_manual_promises():
    def program(x):
        call = jax.ffi.ffi_call("acme", jax.ShapeDtypeStruct((), np.float32))
        y = jnp.pad(jnp.concatenate([x.T, x[1:]]) @ x + lax.iota(np.float32, 3), 1)
        return y.sum() < call(x), lax.conv(x[None], x[None], (1,), "SAME")

    found = {op.opcode: op.attributes for op in module_of(program, numbers(3, 3)).entry.walk()}
    table = MANUAL.read_text().partition("| Opcodes | Attributes | Note |")[2].partition("\n\n")[0]
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \|", table, re.MULTILINE)
    assert len(rows) > 10
    for opcode, attributes in rows:
        assert set(re.findall(r"\w+", attributes)) <= set(found[opcode]), opcode


def test_kernels_refuse_a_tiled_layout():
    class Tiling(TransferManager):
        def choose_layout(self, shape):
            return Layout(tile=(2, 2))

    device = device_with()
    device.compiler.transfers = Tiling()
    with pytest.raises(xb.InvalidArgumentError, match="need the default Layout"):
        device.compile(module_of(jnp.transpose, numbers(3, 5)), xb.Options())
