"""What `import torch` finds under `scripts/test.sh --quick`. It has the test that led to the import skipped."""

import os
import sys

if "pytest" in sys.modules:
    sys.modules["pytest"].skip("needs torch", allow_module_level=True)
with open(os.environ["TESTS_TORCH_WANTED"], "w") as wanted:
    wanted.write("torch")
raise ImportError("there is no torch in the quick tests")
