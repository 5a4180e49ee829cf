"""The benchmark of the interfaces runs, and notices when its two sides do different work."""

import pytest
from support import words

from megasp.errors import MegaspError
from tools.benchmark_interfaces.__main__ import run

pytestmark = pytest.mark.system


def test_the_interfaces_agree_with_their_peers(tmp_path, capsys):
    run(words("--sizes small --rounds 1 --cases train trainer generate convert preprocess plan --scratch", tmp_path))
    names = {line.split()[0].rstrip(",") for line in capsys.readouterr().out.splitlines()[1:]}
    assert names == {
        *["train", "Trainer.step", "Trainer.evaluate", "save", "resume", "generate", "convert", "preprocess", "plan"]
    }
    assert not any(tmp_path.iterdir())


def test_a_peer_that_does_other_work_stops_the_benchmark(tmp_path, monkeypatch):
    monkeypatch.setattr("tools.benchmark_interfaces.peers.generate", lambda *_: ["Another text."])
    with pytest.raises(MegaspError, match="did different work"):
        run(words("--sizes small --rounds 1 --cases generate --scratch", tmp_path))
