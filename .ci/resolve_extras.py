"""Whether every extra has wheels on each platform. pip reads markers for its own platform, so we do that."""

import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

PLATFORMS = {
    ("linux", "x86_64"): [f"manylinux_2_{minor}_x86_64" for minor in (17, 24, 27, 28)],
    ("linux", "aarch64"): [f"manylinux_2_{minor}_aarch64" for minor in (17, 24, 27, 28)],
    ("darwin", "arm64"): ["macosx_14_0_arm64"],
    ("win32", "AMD64"): ["win_amd64"],
}
project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
extras = [
    each for name, listed in project["optional-dependencies"].items() if name != "dev" for each in listed
]

for (system, machine), tags in PLATFORMS.items():
    wanted = []
    for requirement in map(Requirement, project["dependencies"] + extras):
        marker, requirement.marker = requirement.marker, None
        if not marker or marker.evaluate({"sys_platform": system, "platform_machine": machine}):
            wanted.append(str(requirement))
    large = [each for each in wanted if each.startswith(("torch", "triton"))]  # their CUDA takes gigabytes
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"]
        command += ["--only-binary=:all:", f"--dest={folder}", *(f"--platform={tag}" for tag in tags)]
        subprocess.run([*command, *(each for each in wanted if each not in large)], check=True)
        if large:
            subprocess.run([*command, "--no-deps", *large], check=True)
    print(f"{system} on {machine}: {len(wanted)} requirements have wheels", flush=True)
