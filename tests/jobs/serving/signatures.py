"""Installs each adapter on the signatures in its module's source, since some modules cannot be imported without a GPU.

signatures.py PACKAGES
"""

import ast
import json
import sys
import types
from pathlib import Path
from unittest.mock import MagicMock

from commtrace._patches import Patches
from commtrace._servers import ADAPTERS


def outline(body):
    """The functions and classes, without their bodies, bases, decorators and annotations."""
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield f"class {node.name}:\n pass"
            yield from (f" {line}" for line in outline(it for it in node.body if isinstance(it, ast.FunctionDef)))
        elif isinstance(node, ast.FunctionDef):
            for part in ast.walk(node.args):
                part.annotation = None
            node.args.defaults = [ast.Constant(None) for _ in node.args.defaults]
            node.args.kw_defaults = [it and ast.Constant(None) for it in node.args.kw_defaults]
            yield f"def {node.name}({ast.unparse(node.args)}): pass"


found = {"absent": set(), "failed": [], "wrapped_nothing": [], "fitted": 0}
for adapter in ADAPTERS:
    path = Path(sys.argv[1], *adapter.module.split(".")).with_suffix(".py")
    if not path.exists():
        found["absent"].add(adapter.module)
        continue
    module, patches = types.ModuleType(adapter.module), Patches()
    exec("\n".join(outline(ast.parse(path.read_text()).body)), vars(module))
    patches._set = MagicMock()
    try:
        adapter.install(patches, module, MagicMock())
    except Exception as error:
        found["failed"].append(f"{adapter.without}: {error!r}")
    found["fitted"] += patches._set.called
    found["wrapped_nothing"] += [] if patches._set.called else [adapter.without]
print(json.dumps(found | {"absent": sorted(found["absent"])}))
