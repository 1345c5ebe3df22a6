"""Installs hotops and one extra into .venv, on top of the torch that this Python already has, if any.

`oldest` and `newest` make .venv-oldest and .venv-newest instead, for the tests, with that end of the supported range of
torch and nothing of this Python's.

Usage: python3 scripts/environment.py bench|test|lint|measure|oldest|newest
"""

import fcntl
import re
import site
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OLDEST = ["torch==2.11.0", "torchvision==0.26.0"]
USUAL = ["torch==2.14.*"]
NEWEST = ["torch==2.15.*"]
EXTRAS = {"test": "test,frameworks"}
"""In .venv. The other environments leave the frameworks out."""


def installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def release(version: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version or "0")[:2]))


class Environment:
    def __init__(self, name: str, share_packages: bool) -> None:
        self.folder, self.python = ROOT / name, ROOT / name / "bin" / "python"
        if self.python.exists():
            return
        venv.create(self.folder, symlinks=True, with_pip=not (share_packages and installed("pip")))
        if share_packages:
            # Unlike --system-site-packages, this also reaches into another virtual environment.
            folders = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()
            target = Path(str(self.ask("import site; print(site.getsitepackages()[0])")))
            (target / "outer.pth").write_text("".join(f"import site; site.addsitedir({each!r})\n" for each in folders))

    def ask(self, code: str) -> str | None:
        """What `code` prints there, or None if it fails."""
        run = subprocess.run([self.python, "-c", code], capture_output=True, text=True)
        return None if run.returncode else run.stdout.strip()

    def install(self, *args: str) -> None:
        # Compiling every module would take longer than the rest, and few of them are ever imported.
        if subprocess.run([self.python, "-m", "pip", "install", "--quiet", "--no-compile", *args], cwd=ROOT).returncode:
            sys.exit("hotops: pip could not install the requirements; see its message above")


def keeping(torch: str, constraints: Path) -> list[str]:
    """pip's options for leaving that torch in place."""
    constraints.write_text(f"torch=={torch}\n")
    options = ["--constraint", str(constraints)]
    build = re.search(r"\+(cpu|cu\d+|rocm\d+\.\d+)", torch)
    if build and not installed("torchvision"):  # PyPI's torchvision only works with PyPI's torch
        options += ["--extra-index-url", f"https://download.pytorch.org/whl/{build[1]}", "--retries", "1"]
    if release(installed("setuptools")) >= (70, 1):  # then a complete machine needs no network
        options.append("--no-build-isolation")
    return options


def set_up(name: str, extra: str, torch: str | None, otherwise: list[str]) -> None:
    """Builds on the installed `torch`, or else downloads the packages in `otherwise`."""
    if torch and release(torch) < release(OLDEST[0]):
        sys.exit(f"hotops: needs torch 2.11 or later, and will not replace the {torch} that {sys.executable} has")
    base = f"on the installed torch {torch}" if torch else f"with {otherwise[0]} (a large download)"
    print(f"Setting up {name} {base}", flush=True)
    environment = Environment(name, share_packages=torch is not None)
    options = keeping(torch, environment.folder / "constraints.txt") if torch else otherwise
    if not torch:
        environment.install(*otherwise)
    with open(ROOT / "pyproject.toml") as project:
        fcntl.flock(project, fcntl.LOCK_EX)  # environments may be set up side by side, and each writes src/*.egg-info
        environment.install(*options, "--editable", f".[{extra}]")

    if extra != "lint" and environment.ask("import torchvision") is None:
        sys.exit("hotops: torchvision does not load with this torch; install it from where that torch came")
    if extra.startswith("test") and environment.ask("import triton") is None:
        environment.install("triton")  # a CPU build of torch has none, and the tests need its interpreter


if __name__ == "__main__":
    if pins := {"oldest": OLDEST, "newest": NEWEST}.get(sys.argv[1]):
        set_up(f".venv-{sys.argv[1]}", "test", None, pins)
    else:
        set_up(".venv", EXTRAS.get(sys.argv[1], sys.argv[1]), installed("torch"), USUAL)
