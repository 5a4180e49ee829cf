"""Write docs/reference/flags.md from the declarations of the training flags: `python -m tools.flag_reference`."""

import sys
from pathlib import Path

from megasp.config.parsing.flags import Parser
from megasp.config.parsing.train_flags import make_parser, topics_of
from megasp.config.parsing.train_help import reference_page

if __name__ == "__main__":
    Parser("flag reference", __doc__).given(sys.argv[1:])
    page = Path(__file__).parents[1] / "docs/reference/flags.md"
    page.write_text(reference_page(topics_of(make_parser())), "utf-8")
    print(f"wrote {page}")
