"""The default thread count, on simulated cgroup v1 and v2 hierarchies."""

import numba
import pytest

from nq.cpu import cpu_quota

V2_MOUNT = "46 36 0:42 {root} {mount_point} rw,relatime shared:4 - cgroup2 cgroup2 rw"
V1_MOUNT = "37 36 0:33 {root} {mount_point} rw,relatime - cgroup cgroup rw,cpu,cpuacct"


def make_v1_files(directory, quota):
    return {f"{directory}/cpu.cfs_quota_us": quota, f"{directory}/cpu.cfs_period_us": "100000\n"}


@pytest.fixture
def create_cgroups(tmp_path, monkeypatch):
    """Simulate a host with 64 cores and the given contents of /proc/self and of a cgroup mount."""
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 64)
    monkeypatch.setattr(numba.config, "NUMBA_DEFAULT_NUM_THREADS", 64)
    monkeypatch.setattr(cpu_quota, "PROCESS_DIRECTORY", tmp_path)

    def create_files(cgroup, mount, root, files):
        mount_point = tmp_path / "control groups"
        escaped = str(mount_point).replace("\\", "\\134").replace(" ", "\\040")
        (tmp_path / "cgroup").write_text(f"3:cpuset:/other\n{cgroup}\n", newline="")
        mounts = "22 1 8:1 / / rw - ext4 /dev/root rw", mount.format(root=root, mount_point=escaped)
        (tmp_path / "mountinfo").write_text("\n".join(mounts), newline="")
        for name, text in files.items():
            (mount_point / name).parent.mkdir(parents=True, exist_ok=True)
            (mount_point / name).write_text(text)

    return create_files


@pytest.mark.parametrize(
    ("cgroup", "mount", "root", "files", "expected"),
    [
        ("0::/", V2_MOUNT, "/", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/", V2_MOUNT, "/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", V2_MOUNT, "/", {"cpu.max": "1000 100000\n"}, 1),
        ("0::/", V2_MOUNT, "/", {"cpu.max": "9900000 100000\n"}, 64),
        ("0::/", V2_MOUNT, "/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/", V2_MOUNT, "/", {"cpu.max": "100000 0\n"}, 64),
        ("0::/", V2_MOUNT, "/", {}, 64),
        ("0::/a/b/c", V2_MOUNT, "/", {"a/cpu.max": "4 1", "a/b/c/cpu.max": "8 1"}, 4),
        ("0::/a/b", V2_MOUNT, "/", {"a/b/cpu.max": "5 1", "a/sibling/cpu.max": "1 1"}, 5),
        ("2:cpu,cpuacct:/job", V1_MOUNT, "/", make_v1_files("job", "600000\n"), 6),
        ("2:cpuacct,cpu:/docker/1f", V1_MOUNT, "/docker/1f", make_v1_files(".", "300000\n"), 3),
        ("2:cpu:/job", V1_MOUNT, "/", make_v1_files("job", "-1\n"), 64),
        ("2:cpu:/job", V1_MOUNT, "/", make_v1_files("other", "100000\n"), 64),
    ],
)
def test_default_thread_count_respects_the_quota(
    create_cgroups, cgroup, mount, root, files, expected
):
    create_cgroups(cgroup, mount, root, files)
    assert cpu_quota.get_default_thread_count() == expected


def test_explicit_thread_count_overrides_the_quota(create_cgroups, monkeypatch):
    create_cgroups("0::/", V2_MOUNT, "/", {"cpu.max": "200000 100000\n"})
    monkeypatch.setenv("NUMBA_NUM_THREADS", "64")
    assert cpu_quota.get_default_thread_count() == 64


@pytest.mark.usefixtures("create_cgroups")
def test_system_without_cgroups_uses_every_core():
    assert cpu_quota.get_default_thread_count() == 64
