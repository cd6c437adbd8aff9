"""Public data, which stays outside the project."""

import os
from pathlib import Path

import pytest

from tests.support.programs import ROOT

CORPUS = Path(os.environ.get("REACH_CORPUS", ROOT.parent / "shared/corpus"))


def corpus(name):
    if not (CORPUS / name).exists():
        pytest.skip(f"the corpus has no {name}/: see REACH_CORPUS")
    return CORPUS / name
