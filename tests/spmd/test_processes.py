"""Multi-process JAX, with two processes on this host."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest
from collective_programs import MPIEXEC

CASES = sys.executable, Path(__file__).with_name("process_cases.py")


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def launched(case, port):
    command = [MPIEXEC, "-n", "2", *CASES, case, port]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120)


def test_under_mpiexec_jit_and_the_switch_use_mpi(port):
    done = launched("under_mpiexec", port)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("case", ["failing_first", "failing_later"])
def test_an_exception_in_one_process_ends_the_job(case, port):
    done = launched(case, port)
    assert done.returncode != 0 and "AssertionError: this one alone fails" in done.stderr


def test_started_otherwise_the_call_is_refused_with_the_remedy(port):
    processes = [subprocess.Popen([*CASES, "started_otherwise", port, number]) for number in "01"]
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
