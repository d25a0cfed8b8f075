"""The kit catches and locates planted faults, and accepts what a backend declares."""

import pytest

import xla_backend as xb
from tests.support.opencl_driver import require_opencl
from tests.support.process import run_python
from xla_backend.tools.cli import main

SOME_OPS = ["abs", "ceil", "convert", "floor", "negate", "reduce", "sign"]


def check(backend, only, types=("f32",), **options):
    return xb.check(
        f"tests.support.faulty_backends:{backend}", only=only, types=types, **{"jobs": 1} | options
    )


@pytest.mark.parametrize(
    ("backend", "part", "name", "message"),
    [
        ("SHORT_COPY", "memory", "copy_to_device", "copy_to_device(257): after copy_to_device"),
        ("SHORT_READ", "memory", "copy_to_host", "copy_to_host left bytes unwritten"),
        ("SHARED_MEMORY", "memory", "separate_allocations", "one allocation was changed through another"),
        ("NO_WAIT", "streams", "wait_for", "wait_for held no work back"),
        ("EARLY_EVENT", "events", "event_follows_work", "ready before the work enqueued ahead of it"),
        ("LOST_ERROR", "events", "event_carries_error", "the error of some work was lost"),
    ],
)
def test_a_fault_of_the_runtime_is_named_and_stops_the_rest(backend, part, name, message):
    report = check(backend, [part, "add"])
    assert name in report.failures and message in str(report), report
    assert "add f32" not in report.passed + report.failures and "Stopped early" in str(report)


def test_a_wrong_layout_stops_only_its_type():
    report = check("WRONG_LAYOUT", ["transfers", "abs"], ["f16", "f32"])
    assert (report.failures, report.passed) == (["transfer f16"], ["transfer f32", "abs f32"])
    assert "transfer((2, 3), 'f16')" in str(report)


@pytest.mark.parametrize(
    ("backend", "failures", "message"),
    [
        ("WRONG_ROUNDING", ["convert f32"], "(to bf16): wrong result: 1 of 1 elements differ"),
        ("MISSING_TAIL", ["reduce bf16", "reduce f32"], "(sum of rows): wrong result"),
        ("OVERWRITTEN_ARGUMENT", ["negate bf16", "negate f32"], "changed argument: argument 0: 1 of 1 "),
    ],
)
def test_a_wrong_op_fails_alone(backend, failures, message):
    report = check(backend, SOME_OPS, ["f32", "bf16"])
    assert sorted(report.failures) == failures and message in str(report), report
    assert len(report.passed) == 2 * len(SOME_OPS) - len(failures)


@pytest.mark.parametrize(("backend", "kind", "timeout"), [("CRASH", "crash", 120), ("HANG", "hang", 3)])
def test_the_check_survives(backend, kind, timeout):
    report = check(backend, ["floor", "sign"], timeout=timeout)
    assert (report.failures, report.passed) == (["floor f32"], ["sign f32"])
    assert f"FAILED floor f32 (matrix): {kind}: " in str(report) and "faulty_backends.py" in str(report)


def test_a_fault_that_needs_two_ops_in_one_module(tmp_path):
    report = check("ONLY_IN_COMPANY", SOME_OPS, reproducers=tmp_path)
    assert report.failures == ["ceil f32"]
    assert (tmp_path / "ops-ceil-f32.py").read_text().count("@main(%0: tensor<1x1xf32>)") == 2
    assert "not alone, but in one module of ceil f32, sign f32: KeyError" in str(report)


def test_a_fault_that_only_a_model_shows_is_shrunk(tmp_path):
    report = check("WRONG_FUSION", ["tanh", "training_step"], reproducers=tmp_path)
    assert (report.failures, report.passed) == (["training_step f32"], ["tanh f32"])
    script = (tmp_path / "models-training_step-f32.py").read_text()
    assert script.count('"stablehlo.') == 2 and "stablehlo.tanh" in script


@pytest.mark.parametrize(
    ("backend", "part", "script", "message"),
    [
        ("SHORT_COPY", "copy_to_device", "memory-copy_to_device.py", "copy_to_device(257)"),
        ("WRONG_ROUNDING", "convert", "ops-convert-f32.py", "1 of 1 elements differ"),
    ],
)
def test_a_reproducer_fails_by_itself_until_the_fault_is_fixed(
    tmp_path, monkeypatch, backend, part, script, message
):
    check(backend, [part], ["f32", "bf16"], reproducers=tmp_path)
    monkeypatch.chdir(tmp_path)
    (path,) = tmp_path.iterdir()
    broken = run_python(path)
    assert (path.name, broken.returncode) == (script, 1) and message in broken.stdout, broken.stderr
    assert len(path.read_text()) < 2000
    path.write_text(path.read_text().replace(f"tests.support.faulty_backends:{backend}", "interpreter"))
    fixed = run_python(path)
    assert (fixed.returncode, fixed.stdout) == (0, "passed\n")


@pytest.mark.parametrize(
    ("backend", "passes"), [("ROUGH", 0), ("ROUGHER_THAN_DECLARED", 0), ("DECLARED_ROUGH", 1)]
)
def test_stated_tolerances_are_allowed_and_no_more(backend, passes):
    report = check(backend, ["dot_general", "exponential", "multiply", "sign"] + ["attention"] * passes)
    names = ["dot_general f32", "exponential f32", "multiply f32", "sign f32"]
    assert (report.passed if passes else report.failures) == names + ["attention f32"] * passes, report


def test_a_real_device_that_flushes_subnormals():
    """Its remainders of tiny normal numbers must not be lost on the way through subnormal ones."""
    require_opencl()
    only = ["multiply", "remainder", "sign"]
    report = xb.check("tests.support.flushing_opencl:BACKEND", only=only, types=["f32"], jobs=1)
    assert report.passed == [f"{opcode} f32" for opcode in only], report


def test_declared_gaps_show_in_the_table_and_are_no_failure(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    platform = "tests.support.faulty_backends:FEW_OPS"
    assert main(["check", platform, "--only", "add", "dot_general", "sine", "--types", "f32", "s32"]) == 0
    output = capsys.readouterr()
    table = ["s32 f32", "ops", "add         -   .", "dot_general -   ~", "sine            -"]
    assert [line.strip() for line in output.out.splitlines()[:5]] == table
    assert output.err.splitlines()[-1].startswith("ops: ") and not list(tmp_path.iterdir())


def test_the_command_fails_and_leaves_a_reproducer(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["check", "tests.support.faulty_backends:NO_WAIT", "--only", "wait_for"]) == 1
    (path,) = tmp_path.glob("check-*/*")
    assert f"reproducer: {path.relative_to(tmp_path)}" in capsys.readouterr().out


def test_a_device_that_opens_in_one_process_only(tmp_path, monkeypatch):
    monkeypatch.setenv("DEVICE_LOCK", str(tmp_path / "lock"))
    report = check("EXCLUSIVE", ["abs", "add"], types=[], jobs=2)
    assert not report.failures and len(report.passed) == 53


def test_the_cpu_backend_passes_every_part():
    report = xb.check("cpu", types=["f32"], jobs=1)
    assert not report.failures and not report.unsupported, report


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"platform": "nowhere"}, "unknown platform 'nowhere'"),
        ({"only": ["sum"]}, "'sum' is no part, op or model"),
        ({"only": "add"}, "must be a list of names"),
        ({"types": ["float"]}, "'float' is no type"),
        ({"only": ["xor"], "types": ["f32"]}, "nothing among xor"),
        ({"jobs": 0}, "jobs must be"),
        ({"timeout": float("nan")}, "timeout must be"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(xb.Error, match=message):
        xb.check(**{"platform": "interpreter", "only": ["abs"]} | options)


@pytest.mark.parametrize(
    "fields", [{"ulps": 3}, {"ulps": {"exp": 3}}, {"ulps": {"add": -1}}, {"product_bits": 32}]
)
def test_bad_tolerances(fields):
    with pytest.raises(xb.InvalidArgumentError, match=next(iter(fields))):
        xb.Tolerances(**fields)
