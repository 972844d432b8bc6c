"""Hundreds of the tests' processes import torch, and a third of that time would go to collecting no garbage."""

import gc
import importlib.util
import sys


class TorchFinder:
    def find_spec(self, name, *_):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        if (spec := importlib.util.find_spec(name)) is None:
            return None
        run = spec.loader.exec_module

        def run_without_collecting(module):
            enabled = gc.isenabled()
            gc.disable()
            try:
                run(module)
            finally:
                gc.freeze()
                if enabled:
                    gc.enable()

        spec.loader.exec_module = run_without_collecting
        return spec


sys.meta_path.insert(0, TorchFinder())
