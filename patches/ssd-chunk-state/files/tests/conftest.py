import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))  # For kernel_testing, whichever import mode pytest is set to
