"""Adapters for other frameworks. Each subpackage imports its framework; this package does not."""

import sys

from fastattn.integrations import _unnumbered_pickles

for _name in _unnumbered_pickles.MODULES:
    sys.modules[f"{__name__}.{_name}"] = _unnumbered_pickles
