"""Where the checkout keeps what the tests read."""

from pathlib import Path

SUPPORT = Path(__file__).resolve().parent
FIXTURES = SUPPORT.parent / "fixtures"
ROOT = SUPPORT.parents[1]
DOCS = ROOT / "docs"
EXAMPLES = ROOT / "examples"
