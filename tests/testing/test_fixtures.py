import subprocess
import sys

import psutil

USERS_TEST = """
pytest_plugins = ["tidings.testing.fixtures"]

def test_journals(tidings_broker):
    clicks = tidings_broker.create("clicks", partitions=2, replication=3)
    tidings_broker.publish(clicks, [{"n": 1}])
    tidings_broker.flush(clicks)
    assert list(tidings_broker.read(clicks)) == [{"n": 1}]
"""


def test_a_users_tests_get_brokers_and_leave_nothing_running(tmp_path):
    (tmp_path / "test_mine.py").write_text(USERS_TEST)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-pno:asyncio",
        f"--basetemp={tmp_path / 'temp'}",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=150)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert "1 passed in" in done.stdout
    lines = (" ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"]))
    assert [line for line in lines if str(tmp_path) in line] == []
