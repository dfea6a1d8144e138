import pytest
from helpers import ROOT, run

COMMANDS = [file for file in sorted(ROOT.glob("benchmarks/*.py")) if '__name__ == "__main__"' in file.read_text()]


@pytest.mark.parametrize("file", COMMANDS, ids=lambda file: file.stem)
def test_each_benchmark_answers_help_without_starting(file, tmp_path):
    script = tmp_path / "as_module.py"
    start = f"runpy.run_module('benchmarks.{file.stem}', run_name='__main__')"
    script.write_text(f"import runpy, sys; sys.path[0] = {str(ROOT)!r}; {start}")
    assert " ".join(run(script, "--help").stdout.split()).count(" ".join(file.read_text()[3:].split()[:5])) == 1
