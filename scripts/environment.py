"""Installs hotops and one extra into .venv, on top of the torch that this Python already has, if any.

Usage: python3 scripts/environment.py bench|test|lint
"""

import re
import site
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"


def installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def release(version: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version or "0")[:2]))


def ask(code: str) -> str | None:
    """What `code` prints in the new environment, or None if it fails."""
    run = subprocess.run([PYTHON, "-c", code], capture_output=True, text=True)
    return None if run.returncode else run.stdout.strip()


def pip_install(*args: str) -> None:
    if subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", *args], cwd=ROOT).returncode:
        sys.exit("hotops: pip could not install the requirements; see its message above")


def create(share_packages: bool) -> None:
    venv.create(VENV, symlinks=True, with_pip=not (share_packages and installed("pip")))
    if share_packages:
        # Unlike --system-site-packages, this also reaches into another virtual environment.
        folders = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()
        target = Path(str(ask("import site; print(site.getsitepackages()[0])")))
        (target / "outer.pth").write_text("".join(f"import site; site.addsitedir({each!r})\n" for each in folders))


def keeping(torch: str) -> list[str]:
    """pip's options for leaving that torch in place."""
    if release(torch) < (2, 11):
        sys.exit(f"hotops: needs torch 2.11 or later, and will not replace the {torch} that {sys.executable} has")
    (VENV / "constraints.txt").write_text(f"torch=={torch}\n")
    options = ["--constraint", str(VENV / "constraints.txt")]
    build = re.search(r"\+(cpu|cu\d+|rocm\d+\.\d+)", torch)
    if build and not installed("torchvision"):  # PyPI's torchvision only works with PyPI's torch
        options += ["--extra-index-url", f"https://download.pytorch.org/whl/{build[1]}", "--retries", "1"]
    if release(installed("setuptools")) >= (70, 1):  # then a complete machine needs no network
        options.append("--no-build-isolation")
    return options


def main(extra: str) -> None:
    torch = installed("torch")
    print(
        f"Setting up {VENV.name} " + (f"on the installed torch {torch}" if torch else "with torch (a large download)")
    )
    if not PYTHON.exists():
        create(share_packages=torch is not None)
    pip_install(*(keeping(torch) if torch else []), "--editable", f".[{extra}]")

    if extra != "lint" and ask("import torchvision") is None:
        sys.exit(f"hotops: torchvision does not load with torch {torch}; install it from where that torch came")
    if extra == "test" and ask("import torch; print(torch.cuda.is_available())") == "False":
        triton = ask("import triton; print(triton.__version__)")
        if triton is None:  # a CPU build of torch has none, and the tests need its interpreter
            pip_install("triton")
        elif release(triton) < (3, 7):
            pip_install("numpy<2.4")  # that interpreter's loops fail on later releases


if __name__ == "__main__":
    main(sys.argv[1])
