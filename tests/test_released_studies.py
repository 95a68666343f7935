"""Study files that an earlier release wrote still open, whole."""

import json
import zipfile
from pathlib import Path

import pyro
import pytest
from released_studies import OBJECTIVE, PROBLEMS, contents

import bayesmeta as bm

ARCHIVE = Path(__file__).parent / "fixtures" / "studies_format_1.zip"


@pytest.mark.parametrize("name", PROBLEMS)
def test_a_released_study_opens_whole(name, tmp_path):
    with zipfile.ZipFile(ARCHIVE) as archive:
        path, stored = archive.extract(f"{name}.db", tmp_path), json.loads(archive.read(f"{name}.json"))
    assert stored["results"] and stored["pending"]
    with pyro.get_param_store().scope():
        assert contents(bm.Study(PROBLEMS[name](), OBJECTIVE, path=path)) == stored
