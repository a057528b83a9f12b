from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
FORMAT_1_DIRECTORY = REPOSITORY_ROOT / "tests/data/format1"
