"""Paths, disks, processes and clusters as other systems have them."""

import os
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
from examples import coins
from pandas.testing import assert_frame_equal
from study_problems import first

import bayesmeta as bm
from bayesmeta.study import storage, workers


@pytest.mark.parametrize(
    ("path", "uri"),
    [
        (PureWindowsPath(r"\\server\share\a b.db"), "file:////server/share/a%20b.db"),
        (PureWindowsPath(r"C:\50% #1\é.db"), "file:///C:/50%25%20%231/%C3%A9.db"),
        (PureWindowsPath(r"\\?\C:\long\a.db"), "file:////%3F/C:/long/a.db"),
        (PureWindowsPath(r"\\?\UNC\server\share\a.db"), "file:////%3F/UNC/server/share/a.db"),
        (PurePosixPath("/data/a?mode=ro"), "file:///data/a%3Fmode%3Dro"),
    ],
)
def test_a_uri_has_no_authority_and_no_query(path, uri):
    assert storage._uri(path) == uri


@pytest.mark.skipif(os.name != "posix", reason="Windows forbids some of these names")
@pytest.mark.parametrize("name", ["a?mode=memory&b", "a#b", "100%41", "%00", "é 研究", "a\\b", ":memory:", "file:a"])
def test_a_study_is_kept_under_exactly_its_name(tmp_path, name):
    (folder := tmp_path / name).mkdir()
    bm.Study(coins(), bm.Budget(2), path=folder / name).tell(0, 1)
    # Two leading slashes, as a UNC path has.
    assert bm.Study(coins(), bm.Budget(2), path=f"/{folder / name}").history == [(0, 1)]
    assert list(tmp_path.rglob("*")) == [folder, folder / name]


def test_every_commit_is_flushed_through_the_drive(tmp_path, monkeypatch):
    connect, settings = sqlite3.connect, []

    class Watched(sqlite3.Connection):
        def execute(self, statement, *values):
            if statement == "COMMIT":
                settings.append([self.execute(f"PRAGMA {name}").fetchone()[0] for name in ("synchronous", "fullfsync")])
            return super().execute(statement, *values)

    # From Python 3.15, only the file can be given by position.
    monkeypatch.setattr(sqlite3, "connect", lambda file, **options: connect(file, factory=Watched, **options))
    bm.Study(coins(), bm.Budget(2), path=tmp_path / "study.db").tell(0, 1)
    assert settings == [[3, 1]] * 2


def worker(process):
    return f"{workers.current().split(':')[0]}:{process}:1"


@pytest.mark.skipif(os.name != "posix", reason="only POSIX has zombies")
def test_the_step_of_a_zombie_is_taken_over(monkeypatch):
    study = bm.Study(coins(), bm.Budget(1), first)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        with monkeypatch.context() as patch:
            patch.setattr(workers, "current", Mock(return_value=worker(child.pid)))
            study.ask()
        assert workers.is_elsewhere(worker(child.pid))
        child.kill()
        while psutil.Process(child.pid).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
        assert not workers.is_elsewhere(worker(child.pid))
        study.run(lambda coin: 1)
    assert study.history == [(0, 1)] and not workers.is_elsewhere(worker(child.pid))


@pytest.mark.parametrize(
    ("system", "answer", "signalled", "alive"),
    [
        ("nt", psutil.STATUS_RUNNING, None, True),
        ("nt", psutil.AccessDenied(), None, True),
        ("nt", psutil.NoSuchProcess(7), None, False),
        ("posix", psutil.STATUS_STOPPED, None, True),
        ("posix", psutil.NoSuchProcess(7), PermissionError, True),  # another user's, hidden from this one
        ("posix", psutil.NoSuchProcess(7), ProcessLookupError, False),
    ],
)
def test_whether_a_process_lives(monkeypatch, system, answer, signalled, alive):
    kill = Mock(side_effect=signalled)
    monkeypatch.setattr(workers, "os", SimpleNamespace(name=system, getpid=lambda: 1, kill=kill))
    monkeypatch.setattr(psutil, "Process", lambda _: Mock(status=Mock(side_effect=[answer])))
    assert (workers.is_elsewhere(worker(7)), kill.called) == (alive, signalled is not None)


def episodes(executor):
    policies = {"myopic": bm.policies.Myopic(), ("coin", 1): lambda belief, objective: {0: 0.5, 1: 0.5}}
    return bm.evaluate(coins(), policies, bm.Budget(2), episodes=40, seed=0, executor=executor).episodes


def test_a_dask_client_is_an_executor():
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster:
        with distributed.Client(cluster) as client:
            assert_frame_equal(episodes(client), episodes(None))
            assert client.submit(abs, -1).result() == 1
        for unusable in (client, cluster, distributed.Client):
            with pytest.raises(bm.ArgumentError, match="Dask Client"):
                episodes(unusable)


@pytest.mark.parametrize("executor", [4, False, "dask", map, ThreadPoolExecutor, SimpleNamespace(submit=print)])
def test_anything_else_is_no_executor(executor):
    with pytest.raises(bm.ArgumentError, match="executor must be"):
        episodes(executor)
