"""Python imports this when it starts. It watches a child that runs the watched script again, and no other."""

import contextlib
import importlib
import os
import sys

if __name__ == "sitecustomize":
    sys.path.remove(os.path.dirname(__file__))
    this_module = sys.modules.pop(__name__)
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module(__name__)  # the one that this has hidden
    sys.modules.setdefault(__name__, this_module)

    if {os.environ.get("TRAINKIT_WATCHED"), "--multiprocessing-fork"} & set(sys.orig_argv):
        from trainkit import world

        world.watch()
        if "TRAINKIT_CHECKED" in os.environ:
            from trainkit.cli import check

            check.check_a_child()
