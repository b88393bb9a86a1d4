"""One framework shares, and another process opens it in another. Neither needs torch.

python frameworks.py cupy jax     # on a GPU
python frameworks.py numpy jax    # on the CPU
"""

import importlib
import subprocess
import sys
from typing import Any

import cudashare


def produce(ours: str, theirs: str) -> None:
    library = importlib.import_module("jax.numpy" if ours == "jax" else ours)
    token = cudashare.share({"x": library.arange(6, dtype="float32").reshape(2, 3), "step": 7})
    subprocess.run([sys.executable, __file__, token, theirs], check=True)


def consume(token: str, framework: Any) -> None:
    value = cudashare.open(token, framework=framework)
    print(f"{framework} opened step {value['step']}: {value['x'].tolist()}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    (consume if sys.argv[1].startswith("cudashare:") else produce)(*sys.argv[1:])
