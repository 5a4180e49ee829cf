"""A Megatron-style training engine in which the layout is only a choice about speed.

The public names are those in an `__all__`. Modules that start with an underscore are internal.
"""

from megasp.config.base import ConfigError

__version__ = "0.1.0"
__all__ = ["ConfigError"]
