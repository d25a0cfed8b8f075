"""Processors that the JIT could find itself on. Any machine can compile for them."""

from codegen.targets.host import describe_cpu

_X86 = "x86_64-unknown-linux-gnu"
_AVX2 = "+avx2,+fma,+f16c,+sse4.1"
HOSTS = {
    "aarch64": describe_cpu("aarch64-unknown-linux-gnu", "generic", "+neon"),
    "x86-64": describe_cpu(_X86, "x86-64", ""),
    "avx2": describe_cpu(_X86, "haswell", _AVX2),
    "avx512": describe_cpu(_X86, "x86-64", f"+avx512f,+avx512bw,+avx512dq,+avx512vl,{_AVX2}"),
}
