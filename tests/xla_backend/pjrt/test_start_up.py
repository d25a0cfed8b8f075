"""How JAX finds and starts our platforms."""

import re

import pytest

from tests.support.process import run_python
from tests.support.tiled_example import installed_folder


def check(code, **variables):
    process = run_python("-c", code, **variables)
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")


def test_being_installed_changes_nothing_and_loads_no_compiler():
    check("""
import sys, xla_backend
assert not {"jax", "numpy", "llvmlite"} & sys.modules.keys()
import jax, pytest
assert jax.default_backend() == "cpu" and not jax.config.jax_platforms
assert jax.devices("xb_cpu")[0].platform == "xb_cpu"
assert not {f"xla_backend.{x}" for x in ("importer", "lowering", "passes", "pjrt.core")} & sys.modules.keys()
with pytest.raises(RuntimeError, match="only when JAX_PLATFORMS names it"):
    jax.devices("xb_interpreter")
""")


def test_a_named_platform_is_the_default_and_may_have_several_devices():
    code = """
import jax, numpy as np
assert jax.devices() == jax.devices("xb_cpu")
first, second, third = jax.devices()
x = jax.device_put(np.arange(6), third) + 1
assert x.devices() == {third}
y = jax.device_put(x, second) * 2.0
assert y.devices() == {second} and y.tolist() == [2, 4, 6, 8, 10, 12]
assert jax.jit(lambda x: jax.pure_callback(np.negative, x, x))(x).tolist() == [-1, -2, -3, -4, -5, -6]

sharded = jax.device_put(x, jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P("d")))
assert sharded.tolist() == x.tolist()
"""
    check(code, JAX_PLATFORMS="xb_cpu", XLA_BACKEND_CPU_DEVICES="3")


def test_getting_ready_needs_no_part_of_jax_and_builds_all_that_it_lists():
    check("""
import pkgutil, sys
from xla_backend.pjrt import preparation
preparation.prepare(["xb_cpu"])
preparation.await_preparation()
assert "jax" not in sys.modules
from jaxlib.mlir._mlir_libs import _chlo, _mlirHlo, _sdy, _stablehlo
from jaxlib.mlir.dialects import chlo, mhlo, sdy, stablehlo
for extension, dialect in ((_chlo, chlo), (_mlirHlo, mhlo), (_sdy, sdy), (_stablehlo, stablehlo)):
    assert set(dir(extension)) <= set(dir(dialect))
from codegen.llvm.linker import LoadedCode
LoadedCode.__init__ = None
for name in (*preparation._CODE, *preparation._CPU_CODE):
    assert pkgutil.resolve_name(name)()
""")


def test_a_fork_and_settings_may_follow_the_import_of_jax():
    code = """
import os, warnings
import jax
os.environ["XLA_BACKEND_CPU_DEVICES"] = "2"
warnings.simplefilter("ignore", DeprecationWarning)
if not (child := os.fork()):
    os._exit(len(jax.devices()) + int(jax.numpy.arange(4).sum()))
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 8
"""
    check(code, JAX_PLATFORMS="xb_cpu")


def test_threads_that_race_to_be_the_first_prepare_jax_once():
    check("""
import time
from concurrent.futures import ThreadPoolExecutor
from xla_backend.runtime.jax_internals import callbacks, lowerings
calls = []
callbacks.install = lambda names: calls.append(time.sleep(0.05))
with ThreadPoolExecutor(4) as pool:
    list(pool.map(lowerings.install, ["xb_cpu"] * 4))
assert len(calls) == 1
""")


def test_a_named_platform_that_cannot_start_is_an_error():
    process = run_python("-c", "import jax; jax.devices()", JAX_PLATFORMS="xb_missing,cpu")
    assert process.returncode == 1
    assert "unknown platform 'missing'; there are cpu, interpreter" in process.stderr


def test_an_installed_backend_is_a_jax_platform():
    code = f"""
import sys; sys.path.append({installed_folder()!r})
import jax, numpy as np
first, second = jax.devices()
host = np.arange(15, dtype=np.float32).reshape(3, 5)
x = jax.jit(lambda x: (x + 1).reshape(15), donate_argnums=0)(jax.device_put(host))
y = jax.device_put(x, second) * 2.0
assert first.platform == "xb_tiled" and y.devices() == {{second}}
assert np.array_equal(y, 2 * (host.ravel() + 1))
"""
    check(code, JAX_PLATFORMS="xb_tiled")


@pytest.mark.parametrize("file", ["transfer.py", "codegen.py", "stream_executor/__init__.py"])
def test_a_users_module_with_one_of_our_names_matters_only_to_our_platform(file, tmp_path):
    name, script = re.match(r"\w+", file)[0], tmp_path / "script.py"
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("print('imported'); MINE = 7")
    script.write_text(f"import jax; print(jax.numpy.arange(4).sum()); import {name}; print({name}.MINE)")
    unasked, asked = run_python(script), run_python(script, JAX_PLATFORMS="xb_cpu")
    assert (unasked.returncode, unasked.stdout, unasked.stderr) == (0, "6\nimported\n7\n", "")
    assert f"{file} hides the package '{name}'" in asked.stderr and not asked.stdout
