"""Free memory within a process's own control group, on made-up /proc and /sys trees."""

from types import SimpleNamespace

import psutil
import pytest

from saliq.core.host_memory import free_by_pool, free_host_memory

MACHINE = 10_000
TASK = "slurm/job_7/step_0/task_0"
UNLIMITED = 9223372036854771712


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=MACHINE))


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(f"{text}\n")


def version_2(root, own, groups, top="/", at="sys/fs/cgroup"):
    """`groups` maps folders to their limit, their usage and the cached files within that."""
    point = at.replace(" ", r"\040")
    mounts = f"1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:2 {top} /{point} rw shared:9 - cgroup2 x rw"
    write(root / "proc/self", {"cgroup": f"0::{own}", "mountinfo": mounts})
    for name, (limit, used, cached) in groups.items():
        stat = f"file {used}\nactive_file {cached // 2}\ninactive_file {cached // 2}"
        files = {"memory.max": limit, "memory.high": "max", "memory.current": used}
        write(root / at / name, files | {"memory.stat": stat})
    return root


def version_1(root, own, groups, top="/", above=UNLIMITED):
    mounts = (
        "2 1 0:2 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n"
        f"3 1 0:3 {top} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
        "4 1 0:4 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"
    )
    write(root / "proc/self", {"cgroup": f"4:memory:{own}\n1:cpu:/\n0::/", "mountinfo": mounts})
    for name, (limit, used, cached) in groups.items():
        stat = f"hierarchical_memory_limit {above}\ninactive_file 1\ntotal_inactive_file {cached}"
        limit = UNLIMITED if limit == "max" else limit
        files = {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used}
        write(root / "sys/fs/cgroup/memory" / name, files | {"memory.stat": stat})
    return root


@pytest.mark.parametrize("tree", [version_1, version_2])
@pytest.mark.parametrize(
    ("own", "top", "groups", "free"),
    [
        ("/", "/", {"": (900, 500, 200)}, 600),  # a container with a namespace
        ("/docker/a1", "/docker/a1", {"": (900, 500, 200)}, 600),  # and one without
        ("/docker/a1/b:c", "/docker/a1", {"": (900, 500, 0), "b:c": (100, 30, 0)}, 70),
        (f"/{TASK}", "/", {"slurm/job_7": (800, 700, 100), TASK: ("max", 50, 0)}, 200),
        (f"/{TASK}", "/", {"slurm/job_7": (800, 790, 0), TASK: (400, 50, 0)}, 10),
        (f"/{TASK}", "/", {"slurm/job_8": (5, 0, 0), TASK: ("max", 50, 0)}, MACHINE),
        ("/", "/", {"": (5 * MACHINE, 0, 0)}, MACHINE),
        ("/", "/", {"": (100, 120, 0)}, 0),
        ("/elsewhere", "/docker/a1", {"": (5, 0, 0)}, MACHINE),
    ],
)
def test_the_tightest_of_its_own_groups_counts(tmp_path, tree, own, top, groups, free):
    assert free_host_memory(tree(tmp_path, own, groups, top)) == free


def test_a_limit_above_what_is_mounted(tmp_path):
    version_1(tmp_path, "/pod/a1", {"": ("max", 100, 0)}, "/pod/a1", above=700)
    assert free_host_memory(tmp_path) == 600


def test_a_throttling_limit_at_an_unusual_mount_point(tmp_path):
    version_2(tmp_path, "/a", {"a": (900, 100, 0)}, at="my groups")
    write(tmp_path / "my groups/a", {"memory.high": 400})
    assert free_host_memory(tmp_path) == 300


def test_without_proc(tmp_path):
    assert free_host_memory(tmp_path) == MACHINE


def test_tasks_of_a_job_share_its_pool_but_not_their_own(tmp_path):
    groups = {"job": (900, 0, 0), "job/a": (300, 0, 0), "job/b": (400, 0, 0)}
    first, second = (free_by_pool(version_2(tmp_path, f"/job/{task}", groups)) for task in "ab")
    assert sorted(first[pool] for pool in first.keys() & second.keys()) == [900, MACHINE]
    assert [first[pool] for pool in first.keys() - second.keys()] == [300]
