import pytest

from hotops.cli.main import main


@pytest.fixture
def hotops(capsys):
    """Runs the command, and gives its exit status, output and errors."""

    def run(*args):
        try:
            main(list(map(str, args)))
        except SystemExit as stop:
            return stop.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run
