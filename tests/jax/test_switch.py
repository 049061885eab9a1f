"""The switch holds for a whole process, so each of these starts one."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest


def python(*arguments, **variables):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=600)


def test_programs_under_the_switch():
    cases = Path(__file__).with_name("switch_cases.py")
    done = python(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", cases, JAX_PLATFORMS="hloom", JAX_NUM_CPU_DEVICES="4"
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]


def test_the_plugin_imports_nothing_unless_asked_and_install_takes_over_later(tmp_path):
    code = """if True:
        import os, sys, jax
        double = jax.jit(lambda x: 2 * x)
        assert double(2) == 4 and "hloom_plugin" in sys.modules and "hloom" not in sys.modules
        import hloom
        hloom.install()
        hloom.install()
        assert double(3) == 6 and os.listdir(os.environ["HLOOM_CACHE_DIR"])
    """
    done = python("-c", code, JAX_PLATFORMS="cpu", HLOOM_CACHE_DIR=str(tmp_path))
    assert (done.returncode, done.stderr) == (0, "")


def test_a_second_run_imports_no_reader_and_scipy_stays_whole(tmp_path):
    program = """
import sys, hloom, jax.numpy as jnp, numpy as np
hloom.install()
assert np.allclose(jnp.linalg.eigvalsh(np.diag(np.arange(40.0))), np.arange(40))
print(*sorted({"hloom.formats.stablehlo.reader", "hloom.passes"} & set(sys.modules)))
from hloom.runtime.calls.lapack.library import routine_address
import scipy.linalg.cython_lapack
assert scipy.linalg.cython_lapack.__pyx_capi__ and routine_address("sgetrf")
"""
    runs = [python("-c", program, HLOOM_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert [run.returncode for run in runs] == [0, 0], runs
    assert [len(run.stdout.split()) for run in runs] == [2, 0]


def test_a_library_that_sets_the_platform_does_not_undo_the_variable(tmp_path):
    code = """if True:
        import jax
        jax.config.update("jax_platforms", "cpu")
        traces = []
        traced = lambda x: traces.append(x) or x
        assert jax.jit(traced)(1) == jax.jit(traced)(1) == len(traces)
        compiled = jax.jit(lambda x: x + 1).lower(1).compile()
        assert compiled(1) == 2 and compiled.runtime_executable().hlo_modules()[0].name == "hloom_stub"
    """
    done = python("-c", code, JAX_PLATFORMS="hloom", HLOOM_CACHE="0", HLOOM_CACHE_DIR=str(tmp_path))
    assert (done.returncode, done.stderr) == (0, "")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (
            "import jax; del jax._src.compiler.compile_or_get_cached; jax.devices()",
            "is tested with jax 0.10.2 to",
        ),
        ("import sys; sys.modules['jax'] = None; import hloom; hloom.install()", "pip install 'hloom[jax]'"),
    ],
)
def test_a_jax_that_does_not_fit_gets_one_message(code, words):
    done = python("-c", code, JAX_PLATFORMS="hloom")
    assert done.returncode == 1 and words in done.stderr, done.stderr
    assert "plugin configuration" not in done.stderr


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have other habits")
def test_large_results_do_not_lie_on_fresh_pages():
    code = """if True:
        import resource, jax.numpy as jnp
        def faults():
            for size in range(1 << 18, 1 << 19, 1 << 16):
                sum([jnp.ones(size) for _ in range(8)]).block_until_ready()
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        *_, before, after = (faults() for _ in range(4))
        print(after - before)
    """
    done = python("-c", code, JAX_PLATFORMS="hloom")
    assert int(done.stdout) < 2000, done.stderr
