"""The progress output."""

import logging
import re
import sys
from types import SimpleNamespace

from tensorkiln.driver.display import Display
from tensorkiln.train.messages import Status


def test_in_a_notebook_a_warning_does_not_continue_the_bars_line(monkeypatch, capsys):
    shell = SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    display = Display(verbose=True)
    display.show(Status(0, 1, 4, 10.0, {"{odd}": 1.0}))
    assert "| 10 rows/s  {odd} 1" in capsys.readouterr().out
    logging.getLogger("tensorkiln").warning("Restart")
    assert re.fullmatch(r"\r +\r", capsys.readouterr().out)
    display.close()
