"""A container's limits, in the files of both versions of cgroups."""

import pytest

from latentgate_models import cgroup

MB = 1 << 20
LAYOUTS = {
    "version 2, limited by the pod above the container": {
        "self": "0::/pod/container",
        "pod/cpu.max": "350000 100000",
        "pod/memory.max": 100 * MB,
        "pod/memory.current": 90 * MB,
        "pod/memory.stat": f"anon {60 * MB}\nactive_file {10 * MB}\ninactive_file {20 * MB}",
        "pod/container/cpu.max": "max 100000",
        "pod/container/memory.max": "max",
        "pod/container/memory.current": 90 * MB,
        "pod/container/memory.events": "oom 3\noom_kill 2",
    },
    "version 1, with only the container's group mounted": {
        "self": "4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f\n0::/",
        "cpu/cpu.cfs_quota_us": 350000,
        "cpu/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": 100 * MB,
        "memory/memory.usage_in_bytes": 90 * MB,
        "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {30 * MB}",
        "memory/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 2",
    },
}


@pytest.fixture(autouse=True)
def host_of_64_cores(monkeypatch, tmp_path):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(cgroup, "MOUNT", tmp_path)
    monkeypatch.setattr(cgroup, "MEMBERSHIP", tmp_path / "self")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_containers_limits_are_followed(layout, tmp_path):
    for name, text in LAYOUTS[layout].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert (cgroup.usable_cores(), cgroup.available_memory(), cgroup.oom_kills()) == (3, 40 * MB, 2)


def test_with_no_cgroups_the_hosts_hold():
    assert (cgroup.usable_cores(), cgroup.oom_kills()) == (64, 0)
    assert cgroup.available_memory() > 100 * MB
