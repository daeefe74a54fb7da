import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SWEEP = ["gs://b/sweep/", "learning_rate", "1", "2", "3", "--", "--run_name=it's a $run"]


def run(script, *arguments):
    return subprocess.run([ROOT / "tools" / script, *arguments], capture_output=True, text=True)


def test_shellcheck():
    scripts = [*ROOT.glob("tools/**/*.sh"), *ROOT.glob("tests/**/*.sh")]
    shellcheck = Path(sys.executable).with_name("shellcheck")
    result = subprocess.run([shellcheck, *scripts], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


class TestInstall:
    @pytest.fixture(autouse=True)
    def venv(self, tmp_path, monkeypatch):
        monkeypatch.setenv("TPUKIT_VENV", str(tmp_path / "a venv"))
        monkeypatch.delenv("PYTHON", raising=False)

    def test_installs_the_checkout_with_libtpus_index_and_can_be_repeated(self, cloud):
        cloud.script("pip", "", "pwd")
        assert str(ROOT) in run("install_tpu.sh").stdout.splitlines()
        assert run("install_tpu.sh", "tfds").returncode == 0

        _, first, _, second = cloud.arguments("pip")
        assert (first[-1], second[-1]) == (".[tpu]", ".[tpu,tfds]")
        assert "libtpu-tf-releases" in first[first.index("--find-links") + 1]
        assert len(cloud.arguments("python-venv")) == 1

    def test_jax_has_its_own_extra_and_environment(self, cloud, monkeypatch, tmp_path):
        monkeypatch.delenv("TPUKIT_VENV")
        monkeypatch.setenv("HOME", str(tmp_path))
        assert run("install_tpu.sh", "tfds", "jax").returncode == 0
        assert cloud.arguments("pip")[-1] == ["install", "--quiet", ".[jax-tpu,tfds]"]
        assert cloud.arguments("python-venv")[0][-1] == str(tmp_path / "tpukit-jax-venv")
        assert "(3, 13)" in cloud.arguments("version")[0][-1]
        assert run("install_tpu.sh", "--where").stdout == f"{tmp_path}/tpukit-venv\n"

    @pytest.mark.parametrize(("route", "build"), [(["jax"], "tpu"), ([], "cpu")])
    def test_the_other_routes_tensorflow_is_not_overwritten(self, cloud, tmp_path, route, build):
        packages = tmp_path / "a venv/lib/python3.10/site-packages"
        (packages / f"tensorflow_{build}-2.19.1.dist-info").mkdir(parents=True)
        result = run("install_tpu.sh", *route)
        assert (result.returncode, cloud.arguments("pip")) == (2, [])
        assert f"has tensorflow-{build}" in result.stderr

    def test_does_without_the_venv_module(self, cloud):
        cloud.script("python-venv", "exit 1")
        assert run("install_tpu.sh").returncode == 0
        assert cloud.arguments("python-virtualenv")

    def test_says_what_to_do_if_no_python_will(self, cloud):
        cloud.script("version", "exit 1")
        result = run("install_tpu.sh")
        assert (result.returncode, cloud.arguments("pip")) == (2, [])
        assert "Python 3.10 to 3.12" in result.stderr
        assert "uv python install 3.12" in result.stderr
        assert "install_tpu.sh jax" in result.stderr

    def test_finds_a_python_that_will_do_even_if_it_has_no_venv_and_no_pip(self, cloud):
        cloud.add_stand_ins("python3.10")
        for step in ("version", "python-venv", "python-pip"):
            cloud.script(step, "exit 1")
        assert run("install_tpu.sh").returncode == 0

        assert [call[0] for call in cloud.arguments("version")] == ["python3", "python3.10"]
        (call,) = cloud.arguments("python-virtualenv")
        assert (call[0], Path(call[call.index("--python") + 1]).name) == ("python3", "python3.10")

    def test_a_python_that_was_chosen_is_not_replaced(self, cloud, monkeypatch):
        cloud.add_stand_ins("python3.13")
        cloud.script("version", "exit 1")
        monkeypatch.setenv("PYTHON", "python3.13")
        assert (run("install_tpu.sh").returncode, cloud.arguments("pip")) == (2, [])


class TestSweep:
    def test_each_value_has_its_own_folder(self, cloud):
        assert run("sweep.sh", *SWEEP).returncode == 0
        assert cloud.arguments("train") == [
            [SWEEP[-1], f"--learning_rate={n}", f"--output_dir=gs://b/sweep/learning_rate-{n}"]
            for n in "123"
        ]

    @pytest.mark.parametrize(("status", "runs"), [(3, 3), (4, 3), (2, 1), (143, 1)])
    def test_goes_on_only_where_the_next_value_may_work(self, cloud, status, runs):
        cloud.script("train", f"exit {status}")
        assert run("sweep.sh", *SWEEP).returncode == status
        assert len(cloud.arguments("train")) == runs

    def test_needs_values(self, cloud):
        assert run("sweep.sh", "out", "seed", "--", "--model=m").returncode == 2
