import ml_dtypes
import numpy as np
import pytest

from tests.support.process import run_python
from xla_backend.tools.cli import main

PROGRAM = """
func.func @main(%x: tensor<?xf32>) -> (tensor<?xf32>, tensor<?xf32>) {
  %0 = stablehlo.multiply %x, %x : tensor<?xf32>
  return %0, %x : tensor<?xf32>, tensor<?xf32>
}"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "square.mlir").write_text(PROGRAM)
    (tmp_path / "narrow.mlir").write_text(PROGRAM.replace("?xf32", "3xbf16"))
    (tmp_path / "huge.mlir").write_text(PROGRAM.replace("?", str(1 << 55)))
    np.save("records.npy", np.zeros(3, [("low", "u1"), ("high", "u1")]))
    np.save("x.npy", np.float32([1, 2, 3]))
    np.save("narrow.npy", np.array([1, 2, 3], ml_dtypes.bfloat16))


def test_run_prints_or_saves(platform, capsys):
    command = ["run", "square.mlir", "--platform", platform, "--input", "x.npy"]
    assert main(command) == 0
    assert capsys.readouterr().out == "result 0: f32[3]\n[1. 4. 9.]\nresult 1: f32[3]\n[1. 2. 3.]\n"
    assert main([*command, "--output", "out.npz"]) == 0
    with np.load("out.npz") as saved:
        assert [saved[name].tolist() for name in saved] == [[1, 4, 9], [1, 2, 3]]


def test_types_that_numpy_saves_as_bytes():
    assert main(["run", "narrow.mlir", "--input", "narrow.npy", "--output", "out.npz"]) == 0
    with np.load("out.npz") as saved:
        assert saved["arr_0"].view(ml_dtypes.bfloat16).tolist() == [1, 4, 9]


def test_bf16_sizes_a_module(tmp_path, capsys):
    (tmp_path / "any.mlir").write_text(PROGRAM.replace("f32", "bf16"))
    assert main(["show", "any.mlir", "--input", "narrow.npy", "--stage", "hlo"]) == 0
    assert "bf16[3] multiply" in capsys.readouterr().out


def test_ctrl_c_needs_no_traceback(monkeypatch, capsys):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("xla_backend.tools.program_commands.compile_for", interrupt)
    assert main(["run", "square.mlir"]) == 130
    assert capsys.readouterr().err == "xla-backend: interrupted\n"


@pytest.mark.parametrize(
    ("stage", "text"),
    [
        ("hlo", "multiply"),
        ("optimized", "multiply"),
        ("kernel", "multiply"),
        ("llvm", "fmul"),
        ("asm", "mul"),
    ],
)
def test_show(stage, text, capsys):
    assert main(["show", "square.mlir", "--input", "x.npy", "--stage", stage]) == 0
    assert text in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run missing.mlir", "cannot read missing.mlir"),
        ("run narrow.mlir", "one --input for each of [bf16[3]], not 0"),
        ("run narrow.mlir --input x.npy", "argument 0"),
        ("run narrow.mlir --input records.npy", "argument 0 is no usable array"),
        ("profile huge.mlir", "allocate"),
        ("aot square.mlir narrow.mlir --input x.npy -o out", "--input sizes one file"),
        ("run square.mlir --input square.mlir", "as a .npy or .npz file"),
        ("run square.mlir --input x.npy --output no/such.npz", "cannot write"),
        ("run square.mlir --platform tpu", "unknown platform 'tpu'"),
        ("show narrow.mlir --platform interpreter --stage asm", "no stage 'asm'"),
    ],
)
def test_errors_are_one_line(command, message, capsys):
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_asking_about_the_command_loads_no_compiler(flag):
    process = run_python("-X", "importtime", "-m", "xla_backend", flag)
    imported = {line.split()[-1] for line in process.stderr.splitlines()}
    assert process.returncode == 0 and "xla_backend.tools.cli" in imported
    assert not imported & {"jax", "jaxlib", "llvmlite", "xla_backend.hlo"}


def test_devices():
    process = run_python("-m", "xla_backend", "devices", XLA_BACKEND_CPU_DEVICES="2")
    names = [line.split()[0] for line in process.stdout.splitlines()]
    assert names[:3] == ["cpu:0", "cpu:1", "interpreter:0"]
    assert "opencl" in {name.partition(":")[0] for name in names[3:]}
