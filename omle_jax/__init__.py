"""Learn a tabular POMDP from experience and act well in it.

The public names are listed in `__init__.pyi`. They load on first use, so importing the package
does not wait for JAX.
"""

import lazy_loader

__version__ = "0.3.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
