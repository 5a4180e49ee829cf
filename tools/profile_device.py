"""Measure a device for the planner. The same as `megasp profile`."""

from megasp.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main("profile"))
