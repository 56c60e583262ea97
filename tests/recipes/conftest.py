import sys
from pathlib import Path

# As each speech recipe's train.py does, for recipes/speech.
sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "recipes"))
