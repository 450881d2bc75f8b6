import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tokenloom.text.sandbox import OverBudgetError, Sandbox, separate_budget


def service():
    return lambda function, *arguments: function(*arguments)


def test_a_worker_is_reused_and_is_replaced_once_it_has_crashed_or_been_killed():
    sandbox = Sandbox("tests.text.test_sandbox:service")
    first = sandbox.call(os.getpid)
    assert first == sandbox.call(os.getpid) != os.getpid()
    with pytest.raises(OverBudgetError):
        sandbox.call(os.abort)
    worker = psutil.Process(sandbox.call(os.getpid))
    processes = [worker.parent(), worker]
    for process in processes:
        process.kill()
    psutil.wait_procs(processes, timeout=2)  # a job that is sent to a dying process fails
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda number: sandbox.call(abs, -number), range(100))) == list(range(100))
    child = psutil.Process(sandbox.call(os.getppid))
    sandbox.close()
    assert not child.is_running()


def test_the_children_end_when_their_parent_is_killed():
    script = (
        "import os; from tokenloom.text.sandbox import Sandbox; box = Sandbox('tests.text.test_sandbox:service');"
        "print(box.call(os.getpid), flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        children = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(children) == 2
    _, alive = psutil.wait_procs(children, timeout=2)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)


def burn(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass


def burn_apart_then_own(apart, own):
    with separate_budget(5):
        burn(apart)
    burn(own)


def test_work_on_a_separate_budget_leaves_the_jobs_own_as_it_was():
    sandbox = Sandbox("tests.text.test_sandbox:service")
    sandbox.call(burn_apart_then_own, 0.4, 0, seconds=0.2)
    with pytest.raises(OverBudgetError):
        sandbox.call(burn_apart_then_own, 0, 0.4, seconds=0.2)
    sandbox.close()
