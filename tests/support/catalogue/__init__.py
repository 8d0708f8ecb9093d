"""Every CPU kernel, with problems that reach it. Each module here, but `entry`, defines a list of `ENTRIES`.

An entry is run against protected pages under each instruction set, compiled for the other architecture, and
run under emulation on Windows and Arm.
"""

import importlib
import pkgutil

CATALOGUE = [
    entry
    for module in pkgutil.iter_modules(__path__)
    if module.name != "entry"
    for entry in importlib.import_module(f"{__name__}.{module.name}").ENTRIES
]
