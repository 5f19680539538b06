from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from lightning_nanguard.runtime import memory

GB = 10**9
JOB = "slurm/uid_7/job_42"
VERSIONS = {
    1: (f"5:cpu,cpuacct:/\n4:memory:/{JOB}/step_0\n0::/", "memory/", "limit_in_bytes", "usage_in_bytes", "total_"),
    2: (f"0::/{JOB}/step_0", "", "max", "current", ""),
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    """A host with 500 GB free, and a process that takes 1 GB."""
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500 * GB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: SimpleNamespace(rss=GB))

    def write(name, text):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(("version", "cache", "unlimited"), [(1, "cache", 2**63 - 4096), (2, "file", "max")])
def test_the_limit_of_a_cgroup_above_the_processs_own(write, version, cache, unlimited):
    membership, root, limit, usage, prefix = VERSIONS[version]
    write("membership", membership)
    write(f"{root}{JOB}/step_0/memory.{limit}", unlimited)
    write(f"{root}{JOB}/memory.{limit}", 16 * GB)
    write(f"{root}{JOB}/memory.{usage}", 10 * GB)
    write(f"{root}{JOB}/memory.stat", f"anon 1\n{prefix}{cache} {6 * GB}")
    assert memory.available() == 12 * GB


def test_a_container_that_sees_only_its_own_cgroup(write):
    write("membership", "0::/docker/abc")
    write("memory.max", 4 * GB)
    assert memory.available() == 3 * GB


def test_without_cgroups_it_is_the_hosts_figure(write):
    assert memory.available() == 500 * GB
